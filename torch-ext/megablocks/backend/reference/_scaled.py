"""FP8 and INT4 to and from floats, one matrix at a time. In both a weight is a code times the scale of its block."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_BLOCK = 128
INT4_WORD = 8  # codes in an int32
_FP8_LARGEST = 448.0
_INT4_LARGEST = 7.5  # the code 7 is still within half a step of it
_INT4_BIAS = 8
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def dequantize_fp8(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    return values.float() * _spread(scales, block, values.shape)


def quantize_fp8(matrix: Tensor, block: tuple[int, int], scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes, scales = _scale_down(matrix, block, _FP8_LARGEST, scale_dtype)
    return codes.to(torch.float8_e4m3fn), scales


def cast_blocks(matrix: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """The cast of `precision="fp8"`, in blocks of `height` x 128. A block that is not finite then reads as NaN."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % FP8_BLOCK, 0, -rows % height))
    blocks = padded.reshape(padded.shape[0] // height, height, padded.shape[1] // FP8_BLOCK, FP8_BLOCK)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / _FP8_LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales).clamp(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn)
    return codes.reshape(padded.shape)[:rows, :columns], scales[:, 0, :, 0]


def dequantize_int4(packed: Tensor, scales: Tensor, group_size: int) -> Tensor:
    codes = (packed[..., None] >> _shifts(packed) & 15).flatten(-2) - _INT4_BIAS
    return codes * _spread(scales, (1, group_size), codes.shape)


def quantize_int4(matrix: Tensor, group_size: int, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes, scales = _scale_down(matrix, (1, group_size), _INT4_LARGEST, scale_dtype)
    nibbles = codes.round().clamp(max=7).int() + _INT4_BIAS
    words = nibbles.unflatten(1, (matrix.shape[1] // INT4_WORD, INT4_WORD)) << _shifts(matrix)
    return words.sum(-1, dtype=torch.int32), scales


def _scale_down(matrix: Tensor, block: tuple[int, int], largest: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes before their rounding, and the smallest scales in `dtype` that keep them within `largest`."""
    matrix, (height, width) = matrix.float(), block
    down, across = -(-matrix.shape[0] // height), -(-matrix.shape[1] // width)
    padded = F.pad(matrix.abs(), (0, across * width - matrix.shape[1], 0, down * height - matrix.shape[0]))
    least = padded.reshape(down, height, across, width).amax((1, 3)) / largest
    least = least.masked_fill(least == 0, 1).nan_to_num(math.nan, math.nan)
    nearest = least.to(dtype)
    scales = (nearest.view(_BITS[dtype.itemsize]) + (nearest.float() < least)).view(dtype)  # the next one up
    return (matrix / _spread(scales, block, matrix.shape)).nan_to_num(0).clamp(-largest, largest), scales


def _spread(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """Each value's scale, in float32."""
    return scales.float().repeat_interleave(block[0], 0)[: shape[0]].repeat_interleave(block[1], 1)[:, : shape[1]]


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)
