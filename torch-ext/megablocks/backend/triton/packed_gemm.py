"""The products with MXFP4 weights, on any GPU and in any dtype: a few experts at a time are expanded into scratch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import dispatch
from ..mxfp4 import MXFP4Weight

_SCRATCH_BYTES = 2**28  # or one expert, where that is larger
_BLOCKS_PER_PROGRAM = 128


def matmul(
    x: Tensor, weights: Sequence[MXFP4Weight], offsets: Tensor, *outs: Any, bias: Tensor | None, **options: Any
) -> None:
    for values, bounds, biases in _few_experts(x, weights, offsets, bias):
        dispatch.implementation("grouped_gemm", x.device).matmul(x, values, bounds, *outs, bias=biases, **options)


def activated_matmul(
    x: Tensor, weights: Sequence[MXFP4Weight], offsets: Tensor, *outs: Any, bias: Tensor | None, **options: Any
) -> None:
    products = dispatch.implementation("grouped_gemm", x.device)
    for values, bounds, biases in _few_experts(x, weights, offsets, bias):
        products.activated_matmul(x, values, bounds, *outs, bias=biases, **options)


def _few_experts(
    x: Tensor, weights: Sequence[MXFP4Weight], offsets: Tensor, bias: Tensor | None
) -> Iterator[tuple[list[Tensor], Tensor, Tensor | None]]:
    """The weights in `x`'s dtype, the offsets and the bias of one run of experts after another."""
    experts, outputs, inputs = weights[0].shape
    expert_bytes = len(weights) * outputs * inputs * x.element_size()
    run = max(1, min(experts, _SCRATCH_BYTES // max(expert_bytes, 1)))
    scratch = x.new_empty(len(weights), run, outputs, inputs)
    for first in range(0, experts, run):
        end = min(first + run, experts)
        values, bounds = list(scratch[:, : end - first]), offsets[first : end + 1]
        for weight, part in zip(weights, values):
            blocks = weight.scales[0].numel()
            grid = (triton.cdiv(blocks, _BLOCKS_PER_PROGRAM), end - first)
            with torch.cuda.device_of(x):
                _expand[grid](weight.blocks[first], weight.scales[first], bounds, part, blocks, _BLOCKS_PER_PROGRAM)
        yield values, bounds, None if bias is None else bias[first:end]


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["scales", "offsets"])
def _expand(
    codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, out: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """Some of the `blocks` blocks of one expert, unless it has no rows."""
    expert = tl.program_id(1)
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        return
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    real = block < blocks
    block += expert.to(tl.int64) * blocks
    pairs = tl.load(codes + 16 * block + tl.arange(0, 16), real).to(tl.int32)
    code = tl.interleave(pairs & 15, pairs >> 4)
    # As the float16 `s 000ee m000000000`, a code is its value times 2^-14.
    value = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    scale = tl.load(scales + block, real).to(tl.int32)
    # Both ends of the range need the top bit of the fraction: 2^-127 is subnormal, and 255 is NaN.
    factor = (scale << 23 | tl.where((scale == 0) | (scale == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    tl.store(out + 32 * block + tl.arange(0, 32), value * factor, real)
