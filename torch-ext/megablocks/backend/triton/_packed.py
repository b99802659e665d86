"""How the grouped GEMMs load a tile of a packed weight: its bytes and its scales, multiplied and rounded once.

Tiles here are as the weight is stored, [outputs, inputs], whichever of the two a product sums over. In every format
a run of 32 inputs has one scale, so the formats differ only in their codes and in where that scale lies.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..formats import PackedWeight
from ..fp8 import FP8Weight
from ..int4 import INT4Weight
from ..mxfp4 import MXFP4Weight
from ..reference._mxfp4 import BLOCK

FORMAT_NAMES = {MXFP4Weight.format: "MXFP4", FP8Weight.format: "FP8", INT4Weight.format: "INT4"}
_RUN = tl.constexpr(32)


def packed_operand(weight: PackedWeight) -> tuple[Any, ...]:
    """The bytes with their sizes, the scales with their strides, and the shifts from a row and column to a scale's."""
    values, scales = weight.values.view(torch.uint8), weight.scales
    if isinstance(weight, FP8Weight):
        block = weight.block
    else:
        block = 1, weight.group_size if isinstance(weight, INT4Weight) else BLOCK
    shifts = (31 if count <= 1 else size.bit_length() - 1 for count, size in zip(scales.shape[1:], block))
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return values, values.shape[1], values.shape[2:].numel(), scales, scales.stride(0), scales.shape[2], *shifts


@triton.jit
def load_scales(
    weight: tl.tuple,
    expert: tl.tensor,
    corner: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Those of the tile at `corner`, as they are stored: one for each row and run."""
    _, outputs, row_bytes, scales, expert_stride, row_stride, row_shift, column_shift = weight
    inputs = row_bytes if FORMAT == "FP8" else 2 * row_bytes
    # The tensors come first: in Triton's interpreter, a constant plus a tensor is a constant.
    o, i = tl.arange(0, OUTPUTS) + corner[0], tl.arange(0, (INPUTS + _RUN - 1) // _RUN) * _RUN + corner[1]
    rows = scales + expert.to(tl.int64) * expert_stride + (o >> row_shift).to(tl.int64) * row_stride
    return tl.load(rows[:, None] + (i >> column_shift)[None, :], (o < outputs)[:, None] & (i < inputs)[None, :], 0)


@triton.jit
def load_packed(
    weight: tl.tuple,
    scales: tl.tensor,
    expert: tl.tensor,
    corner: tl.tuple,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The tile at `corner`, in the rows' dtype. What lies outside the weight is finite, but need not be zero."""
    FORMAT: tl.constexpr = PLAN.format
    data, outputs, row_bytes = weight[:3]
    CODES: tl.constexpr = 1 if FORMAT == "FP8" else 2  # in a byte
    o = corner[0] + tl.arange(0, OUTPUTS)
    b = tl.multiple_of(corner[1] // CODES, INPUTS // CODES) + tl.arange(0, INPUTS // CODES)
    rows = data + (expert.to(tl.int64) * outputs + o) * row_bytes
    stored = tl.load(rows[:, None] + b[None, :], (o < outputs)[:, None] & (b < row_bytes)[None, :], other=0)
    if FORMAT == "FP8":
        codes = _e4m3(stored)
    elif FORMAT == "MXFP4":
        codes = tl.interleave(_e2m1(stored.to(tl.int32) << 28), _e2m1(stored.to(tl.int32) << 24))
    else:
        codes = tl.interleave(_int4(stored.to(tl.int32) & 15), _int4(stored.to(tl.int32) >> 4))
    factors = _e8m0(scales) if scales.dtype == tl.uint8 else scales.to(tl.float32)
    spread = factors[:, :, None].broadcast_to(OUTPUTS, scales.shape[1], INPUTS // scales.shape[1])
    values = (codes * spread.reshape(OUTPUTS, INPUTS)).to(PLAN.dtype)
    if PLAN.dtype == tl.float64:
        # Triton lays out an operand by the width at which it was loaded, and its float64 product has no layout for
        # bytes. It does not look past a reduction.
        values = tl.sum(values[:, :, None], 2)
    return values


@triton.jit
def _e4m3(code: tl.tensor) -> tl.tensor:
    """Only NVIDIA's cards from sm_89 on convert it. As the float32 `s 0000eeee mmm`, it is its value times 2^-120."""
    if cuda_capability_geq(8, 9):
        value = code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = code.to(tl.int32) << 24 >> 4 & ~0x78000000
        bits = tl.where(bits & 0x07F00000 == 0x07F00000, 0x7FC00000, bits)  # all ones is NaN
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
    return value


@triton.jit
def _e2m1(top_bits: tl.tensor) -> tl.tensor:
    """As the float32 `s 000000ee m`, a code is its value times 2^-126."""
    return (top_bits >> 6 & ~0x7E3FFFFF).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _int4(code: tl.tensor) -> tl.tensor:
    """In the last bits of the float32 2^23, a code adds itself. That avoids the slow conversion from an integer."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)


@triton.jit
def _e8m0(code: tl.tensor) -> tl.tensor:
    """Both ends of the range need the top bit of the fraction: 2^-127 is subnormal, and 255 is NaN."""
    bits = code.to(tl.int32)
    return (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
