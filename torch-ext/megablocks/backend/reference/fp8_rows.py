"""Tokens as they travel between ranks under `precision="fp8"`. A message is one row of bytes:

    128 E4M3 codes for each block of 128 channels | a float32 scale for each block | zeros, to a multiple of 16 bytes

It is the cast that the first product makes of its rows, so casting an unpacked message again gives the same codes.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._scaled import FP8_BLOCK, cast_blocks, dequantize_fp8


def count_blocks(hidden: int) -> int:
    return (hidden + FP8_BLOCK - 1) // FP8_BLOCK


def message_bytes(hidden: int) -> int:
    return count_blocks(hidden) * FP8_BLOCK + (count_blocks(hidden) + 3) // 4 * 16


def pack_rows(x: Tensor) -> Tensor:
    """uint8 [T, message_bytes(H)] from `x` [T, H]."""
    (tokens, hidden), blocks = x.shape, count_blocks(x.shape[1])
    messages = x.new_zeros(tokens, message_bytes(hidden), dtype=torch.uint8)
    if x.numel():
        codes, scales = cast_blocks(x, 1)
        messages[:, :hidden] = codes.view(torch.uint8)
        messages.view(torch.float32)[:, blocks * FP8_BLOCK // 4 :] = F.pad(scales, (0, -blocks % 4))
    return messages


def unpack_rows(messages: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    """[T, hidden] from dense `messages`. A block that was not finite is NaN."""
    rows, blocks = messages.new_empty(len(messages), hidden, dtype=dtype), count_blocks(hidden)
    if rows.numel():
        scales = messages.view(torch.float32).narrow(1, blocks * FP8_BLOCK // 4, blocks)
        rows.copy_(dequantize_fp8(messages[:, :hidden].view(torch.float8_e4m3fn), scales, (1, FP8_BLOCK)))
    return rows
