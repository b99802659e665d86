"""MXFP4 to and from floats, one matrix at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

BLOCK = 32  # values that share a scale
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; bit 3 is the sign
_SCALE_BIAS = 127
_NAN_SCALE = 255
_SCALES = (*(2.0 ** (scale - _SCALE_BIAS) for scale in range(_NAN_SCALE)), math.nan)


def dequantize(blocks: Tensor, scales: Tensor) -> Tensor:
    """float32 [..., in] from `blocks` [..., in / 32, 16] and `scales` [..., in / 32]. Exact."""
    magnitudes = blocks.new_tensor(_MAGNITUDES, dtype=torch.float32)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)  # of each byte
    return (torch.embedding(pairs, blocks.int()).flatten(-2) * _scale_values(scales)[..., None]).flatten(-2)


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """(blocks, scales) for `matrix` [..., in]: the smallest scales that clip nothing, and the nearest codes."""
    values = matrix.float().unflatten(-1, (matrix.shape[-1] // BLOCK, BLOCK))
    largest = values.abs().amax(-1)
    # A scale is biased as float32's exponent is. 6, the largest code, is 1.5 * 2^2: a mantissa above 1.5 carries.
    scales = (((largest.view(torch.int32) + (2**22 - 1)) >> 23) - 2).clamp(min=0)
    scales = scales.masked_fill(~largest.isfinite(), _NAN_SCALE).to(torch.uint8)

    scaled = values.abs() / _scale_values(scales)[..., None]
    codes = 8 * values.signbit().to(torch.uint8)
    for code in range(1, len(_MAGNITUDES)):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += scaled > midpoint if code % 2 else scaled >= midpoint  # a tie goes to the even code
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def _scale_values(scales: Tensor) -> Tensor:
    return scales.new_tensor(_SCALES, dtype=torch.float32)[scales.int()]
