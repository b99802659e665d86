"""Compiles the Triton grouped GEMM for each architecture in its table of tiles, with no GPU.

Fails when a kernel needs more shared memory than such a card has or spills registers, and on NVIDIA's cards when a
main loop waits for a tile that it has just asked for, or for each wgmma.

    python -m scripts.check_triton [sm_80 ...]
"""

from __future__ import annotations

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
from megablocks.backend.triton import _plans, grouped_gemm

# The target, and the KB of shared memory that a program may have.
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_89": (GPUTarget("cuda", 89, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "sm_100": (GPUTarget("cuda", 100, 32), 227),
    "sm_120": (GPUTarget("cuda", 120, 32), 99),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
}


def launches(dtype: torch.dtype = torch.bfloat16, gate: Gate = Gate.CONCATENATED) -> dict[str, Callable[[], Any]]:
    """The products of a training step, which between them use each entry of an architecture."""
    rows, weight = torch.empty(16, 1024, dtype=dtype), torch.empty(2, 1024, 1024, dtype=dtype)
    half, narrow = rows[:, :512], weight[:, :, :512]
    offsets, gather, row_weights = torch.empty(3, dtype=torch.int32), torch.empty(16, dtype=torch.int32), torch.empty(16)
    fused: dict[str, Any] = {"gather": gather, "activation": Activation(Function.SILU.value, gate.value)}
    gemm = grouped_gemm
    return {
        "activated": partial(gemm.activated_matmul, rows, [weight], offsets, rows, half, bias=None, **fused),
        "short_matmul": partial(gemm.matmul, half, [narrow], offsets, rows),
        "activation_grad": partial(gemm.activation_grad_matmul, rows, narrow.mT, offsets, rows, row_weights, **fused),
        "matmul": partial(gemm.matmul, rows, [weight.mT], offsets, rows),
        "weight_grad": partial(gemm.weight_grad_matmul, rows, rows, offsets, [weight.mT], gather=gather),
    }


def compile_launch(architecture: str, launch: Callable[[], Any]) -> Any:
    """The kernel that `launch` would run on that card."""
    run, kernels = triton.JITFunction.run, []
    card = SimpleNamespace(
        get_current_target=lambda: CARDS[architecture][0],
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        with mock.patch.object(_plans, "architecture", lambda device: architecture):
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


def stalls(ttgir: str) -> Iterator[str]:
    loop = next(body for _, body in re.findall(r"\n( +)[^\n]*scf\.for(.*?)\n\1}", ttgir, re.S) if re.search("dot|mma", body))
    if re.search(r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<b?f16>", loop) or "ttg.local_alloc" in loop:
        yield "a load is not pipelined"
    if re.search(r"warp_group_dot_wait.*pendings = 0", loop):
        yield "wgmma is synchronous"


def check(job: tuple[str, str]) -> tuple[str, bool]:
    """A line of the report, and whether it has a fault."""
    architecture, product = job
    kernel = compile_launch(architecture, launches()[product])
    (registers, stack), kilobytes = registers_and_spills(kernel), kernel.metadata.shared / 1024
    faults = [] if "amdgcn" in kernel.asm else list(stalls(kernel.asm["ttgir"]))
    if kilobytes > CARDS[architecture][1]:
        faults.append("too much shared memory")
    if stack:
        faults.append(f"{stack} bytes spilled")
    return f"{architecture:7} {product:24} {kilobytes:4.0f} KB {registers:4} registers  {', '.join(faults)}", bool(faults)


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
