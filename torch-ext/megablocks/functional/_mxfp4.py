"""Expert weights to and from MXFP4. Both directions go an expert at a time, to bound their float32 temporaries."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_tensor
from ..backend.mxfp4 import BLOCK, MXFP4Weight
from ..backend.reference._mxfp4 import quantize


def quantize_mxfp4(weight: Tensor) -> MXFP4Weight:
    """Rounds `weight` [E, out, in] to MXFP4, in blocks of 32 along `in`.

    A block gets the smallest scale that clips none of its values, and they round to nearest, ties to even.
    A block with an infinity or a NaN becomes NaN.
    """
    check_tensor("weight", weight, shape=("E", "out", "in"), dtypes=COMPUTE_DTYPES)
    experts, outputs, inputs = weight.shape
    if inputs % BLOCK:
        raise ValueError(f"weight: expected a last dimension that is a multiple of {BLOCK}, got {inputs}")
    scales = weight.new_empty(experts, outputs, inputs // BLOCK, dtype=torch.uint8)
    blocks = scales.new_empty(*scales.shape, BLOCK // 2)
    for expert, matrix in enumerate(weight.detach()):
        blocks[expert], scales[expert] = quantize(matrix)
    return MXFP4Weight(blocks, scales)


def dequantize_mxfp4(weight: MXFP4Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `weight`, [E, out, in]. bfloat16 holds them exactly."""
    if not isinstance(weight, MXFP4Weight):
        raise TypeError(f"weight: expected an MXFP4Weight, got {type(weight).__name__}")
    if dtype not in COMPUTE_DTYPES:
        raise ValueError(f"dtype: expected {' or '.join(map(str, COMPUTE_DTYPES))}, got {dtype}")
    out = weight.blocks.new_empty(weight.shape, dtype=dtype)
    for expert in range(len(out)):
        out[expert] = weight.dequantize(expert)
    return out
