"""reference/fp8_rows.py in one pass each way. E4M3 is converted with integers, which every GPU has."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.fp8_rows import count_blocks, message_bytes

_BLOCKS = 16  # of one token, for a program. A multiple of 4, so that the programs cover the message's last zeros


@triton.jit
def _pack(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    hidden: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    blocks: tl.tensor,
    pitch: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None].to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + token * row_stride + column * column_stride, column < hidden, other=0.0).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    # As integers, so that a NaN is the largest. It then counts as an infinity, and codes of zero times that are NaN.
    largest = tl.minimum(tl.max(bits & 0x7FFFFFFF, 1), 0x7F800000)
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), tl.full([BLOCKS], 448.0, tl.float32))
    scale = tl.maximum(scale.to(tl.int32, bitcast=True), 0x00800000).to(tl.float32, bitcast=True)  # a normal number
    size = tl.where(largest[:, None] < 0x7F800000, tl.abs(values), 0.0)
    size = tl.minimum(tl.div_rn(size, tl.broadcast_to(scale[:, None], [BLOCKS, 128])), 448.0)

    # To nearest, ties to even: by a carry into the three kept bits, or below 2^-6 by a sum whose last place is 2^-9.
    size_bits = size.to(tl.int32, bitcast=True)
    normal = ((size_bits + 0x7FFFF + ((size_bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(size < 0.015625, subnormal, normal) | ((bits >> 24) & 0x80)
    tl.store(codes + token * pitch + column, code.to(tl.uint8), block[:, None] < blocks)
    word = blocks * 32 + block
    tl.store(scales + token * (pitch // 4) + word, tl.where(block < blocks, scale, 0.0), word < pitch // 4)


@triton.jit
def _unpack(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    hidden: tl.tensor,
    blocks: tl.tensor,
    pitch: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    code = tl.load(codes + token * pitch + column, block[:, None] < blocks, other=0).to(tl.int32)
    scale = tl.load(scales + token * (pitch // 4) + blocks * 32 + block, block < blocks, other=0.0)
    # A code's bits are those of a float16 that is 256 times smaller.
    half = (((code & 0x80) << 8) | ((code & 0x7F) << 7)).to(tl.int16).to(tl.float16, bitcast=True)
    values = (half.to(tl.float32) * 256.0) * scale[:, None]
    tl.store(rows + token * hidden + column, values.to(rows.dtype.element_ty), column < hidden)


def pack_rows(x: Tensor) -> Tensor:
    (tokens, hidden), blocks, pitch = x.shape, count_blocks(x.shape[1]), message_bytes(x.shape[1])
    messages = x.new_empty(tokens, pitch, dtype=torch.uint8)
    if x.numel():
        with torch.cuda.device_of(x):
            _pack[tokens, triton.cdiv(blocks, _BLOCKS)](
                x, messages, messages.view(torch.float32), hidden, *x.stride(), blocks, pitch, _BLOCKS
            )
    return messages


def unpack_rows(messages: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    (tokens, pitch), blocks = messages.shape, count_blocks(hidden)
    rows = messages.new_empty(tokens, hidden, dtype=dtype)
    if rows.numel():
        with torch.cuda.device_of(rows):
            _unpack[tokens, triton.cdiv(blocks, _BLOCKS)](
                messages, messages.view(torch.float32), rows, hidden, blocks, pitch, _BLOCKS
            )
    return rows
