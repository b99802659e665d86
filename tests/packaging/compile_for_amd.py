"""Run by test_other_gpus.py with an AMD architecture: compiles Triton's products as a launch on that card would.

Prints each kernel's name, the precision that it was given and its bytes of shared memory.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from megablocks import blocksparse, gg_ops, stk
from megablocks.backend import dispatch

architecture = sys.argv[1]
torch.set_float32_matmul_precision("high")
torch.version.hip = "7.1"
torch.cuda.get_device_properties = lambda: SimpleNamespace(gcnArchName=f"{architecture}:sramecc+:xnack-")
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", architecture, 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
launch, compiled = triton.JITFunction.run, {}


def compile_products(kernel, *arguments, grid, warmup, **options):
    if precision := options["PLAN"].precision.value if "PLAN" in options else options.get("PRECISION"):
        binary = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        assert binary.asm["hsaco"]
        compiled[binary.name] = [precision, binary.metadata.shared]


triton.JITFunction.run = compile_products

x = torch.zeros(32, 32)
topology = stk.ops.to_sparse(x + 1, 16)
blocks, layout = torch.zeros(4, 16, 16), torch.ones(1, 2, 2, dtype=torch.bool)
with dispatch.force("triton"):
    gg_ops.gmm(x, x[None], torch.tensor([32]))
    stk.ops.sdd(x, x, topology)
    blocksparse.matmul(blocks, layout, blocks, layout, layout, 16)
print(json.dumps(compiled))
