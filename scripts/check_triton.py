"""Compiles the Triton grouped GEMM for each architecture in its table of tiles, with no GPU.

Fails when a kernel needs more shared memory than such a card has, or spills more than a few registers. On NVIDIA's
cards it also fails when a main loop on aligned 16-bit rows waits for a tile that it has just asked for, or each wgmma.

    python -m scripts.check_triton [sm_80 ...]
"""

from __future__ import annotations

import functools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from megablocks.backend.activation import Activation, Function, Gate
from megablocks.backend.triton import _plans
from megablocks.backend.triton import grouped_gemm as gemm
from megablocks.functional import quantize_fp8, quantize_int4, quantize_mxfp4

# The target, and the KB of shared memory that a program may have.
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "sm_120": (GPUTarget("cuda", 120, 32), 99),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}
STACK_BYTES = 16  # ptxas may spill a register or two by choice, to fit one more program on an SM
SWIGLU = Activation(Function.SILU.value, Gate.CONCATENATED.value)
FORMATS = {"mxfp4": quantize_mxfp4, "fp8": quantize_fp8, "int4": quantize_int4}


def step(weight: Any, dtype: torch.dtype, count: int = 1024, rank: int = 0) -> dict[str, Callable[[], Any]]:
    """The products that read `weight` [2, 1024, 1024] in a training step on `count` rows, with an adapter of `rank`."""
    rows, preact = torch.empty(count, 1024, dtype=dtype), torch.empty(count, 2048, dtype=dtype)
    offsets, gather = torch.empty(3, dtype=torch.int32), torch.empty(count, dtype=torch.int32)
    extra = (rows.new_empty(count, rank), rows.new_empty(2, 1024, rank)) if rank else None
    fused: dict[str, Any] = {"gather": gather, "activation": SWIGLU, "extra": extra}
    return {
        "up": partial(gemm.activated_matmul, rows, [weight], offsets, rows, rows[:, :512], bias=None, **fused),
        "down": partial(gemm.matmul, rows, [weight], offsets, rows, extra=extra),
        "grad preact": partial(gemm.activation_grad_matmul, rows, weight.mT, offsets, preact, gather.float(), **fused),
        "grad x": partial(gemm.matmul, rows, [weight.mT], offsets, rows, extra=extra),
    }


@functools.cache
def launches() -> dict[str, Callable[[], Any]]:
    """Products that between them use each tile of an architecture, each format and each direction of unpacking."""
    dtype = torch.bfloat16
    rows, weight = torch.empty(1024, 1024, dtype=dtype), torch.zeros(2, 1024, 1024, dtype=dtype)
    offsets, gather = torch.empty(3, dtype=torch.int32), torch.empty(1024, dtype=torch.int32)

    def weight_grad(columns: int, gather: torch.Tensor | None, add: bool = False) -> Callable[[], Any]:
        out = (weight.float() if add else weight)[:, :columns].mT
        return partial(gemm.weight_grad_matmul, rows, rows[:, :columns], offsets, [out], gather=gather, add=add)

    def with_tf32(launch: Callable[[], Any]) -> None:
        with mock.patch.object(gemm, "dot_precision", lambda dtype: "tf32"):
            launch()

    adapted, wide = step(weight, dtype, rank=16), step(weight.float(), torch.float32)
    unaligned = step(weight.new_empty(2, 1024, 1025)[:, :, 1:], dtype)
    found = {
        **step(weight, dtype),
        "grad weight": weight_grad(1024, gather),
        "grad weight, added": weight_grad(1024, gather, add=True),
        "grad weight, small": weight_grad(128, gather),
        "grad weight, narrow": weight_grad(16, None),
        "down, small": partial(gemm.matmul, rows[:, :256], [weight[:, :, :256]], offsets, rows),
        "down, narrow": partial(gemm.matmul, rows, [weight[:, :16]], offsets, rows[:, :16], gather=gather),
    }
    for name in ("up", "grad preact"):  # whose epilogues need the most registers
        found[f"{name}, adapter"], found[f"{name}, unaligned"] = adapted[name], unaligned[name]
        found[f"{name}, tf32"], found[f"{name}, float32"] = partial(with_tf32, wide[name]), wide[name]
    packed = {format: quantize(weight) for format, quantize in FORMATS.items()}
    for format in packed:
        products = step(packed[format], dtype)
        found.update({f"{name}, packed {format}": products[name] for name in ("up", "grad preact")})
    found["up, packed mxfp4, few rows"] = step(packed["mxfp4"], dtype, count=8)["up"]
    found["grad x, packed fp8, few rows"] = step(packed["fp8"], dtype, count=8)["grad x"]
    found["down, packed int4, float64"] = step(packed["int4"], torch.float64)["down"]
    return found


def compile_launch(architecture: str, launch: Callable[[], Any], target: GPUTarget | None = None) -> Any:
    """The kernel that `launch` would run on that card. Triton can launch nothing in this process afterwards."""
    run, kernels = triton.JITFunction.run, []
    card = SimpleNamespace(
        get_current_target=lambda: target or CARDS[architecture][0],
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    on_that_card = mock.patch.object(_plans, "architecture", lambda device: architecture)
    with on_that_card, mock.patch.object(triton.JITFunction, "run", compile_only):
        launch()
    return kernels[0]


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack."""
    if "amdgcn" in kernel.asm:
        report, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = (r"REG:(\d+)", r"STACK:(\d+)")
    registers, stack = (int(re.findall(pattern, report)[0]) for pattern in patterns)
    return registers, stack


def stalls(ttgir: str, unpacks: bool) -> Iterator[str]:
    """An unpacked tile goes from registers to shared memory, and Triton then waits for its wgmma."""
    bodies = [body for _, body in re.findall(r"\n( +)[^\n]*scf\.for(.*?)\n\1}", ttgir, re.S)]
    loops = "".join(body for body in bodies if re.search(r"\.dot |_dot |gen5_mma", body))
    if not loops:
        yield "no main loop was found"
    # A row of scales is shorter than 16, and is read a step ahead without the pipeline.
    if re.search(r"tt\.load .*tensor<\d+x\d\d+x!tt\.ptr", loops) or ("ttg.local_alloc" in loops and not unpacks):
        yield "a load is not pipelined"
    if re.search(r"warp_group_dot_wait.*pendings = 0", loops) and not unpacks:
        yield "wgmma is synchronous"


def check(job: tuple[str, str]) -> tuple[str, bool]:
    """A line of the report, and whether it has a fault."""
    architecture, product = job
    kernel = compile_launch(architecture, launches()[product])
    (registers, stack), kilobytes = registers_and_spills(kernel), kernel.metadata.shared / 1024
    pipelined = "amdgcn" not in kernel.asm and not re.search("unaligned|32|64", product)
    faults = list(stalls(kernel.asm["ttgir"], "packed" in product)) if pipelined else []
    if kilobytes > CARDS[architecture][1]:
        faults.append("too much shared memory")
    if stack > STACK_BYTES:
        faults.append("too many spills")
    line = f"{architecture:7} {product:30} {kilobytes:4.0f} KB {registers:4} registers {stack:4} B of stack"
    return "  ".join([line, *faults]), bool(faults)


def main() -> None:
    architectures = sys.argv[1:] or list(_plans.TILES)
    if unknown := set(architectures) - set(CARDS):
        raise SystemExit(f"expected some of {', '.join(CARDS)}, got {', '.join(unknown)}")
    failed = False
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for line, faulty in pool.map(check, [(name, product) for name in architectures for product in launches()]):
            print(line, flush=True)
            failed |= faulty
    sys.exit(failed)


if __name__ == "__main__":
    main()
