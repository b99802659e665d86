"""The products of `grouped_gemm` that read a weight, under `precision="fp8"`: both operands are rounded to E4M3.

Rows have a scale for each 128 columns. Dense weights get one for each block of 128 x 128, which is the same block in
the forward product and in the backward one. A scale is its block's largest magnitude over 448.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..casts import master
from ..fp8 import FP8Weight
from ..operands import Layer
from . import packed_gemm
from ._scaled import FP8_BLOCK, cast_blocks, dequantize_fp8


def serves(layer: Layer, dtype: torch.dtype) -> bool:
    """Any other layer is multiplied exactly. experts/choose.h has the same rule, and adds those of the kernels."""
    up, down, _, fp8 = layer
    if not fp8 or up.adapter or down.adapter or up.weight is None or down.weight is None:
        return False
    return dtype != torch.float64 and isinstance(master(up.weight), (FP8Weight, Tensor))


def matmul(x: Tensor, weights: Sequence[Any], *operands: Any, **options: Any) -> None:
    packed_gemm.matmul(rounded(x, 1), _in_fp8(weights), *operands, **options)


def activated_matmul(
    x: Tensor, weights: Sequence[Any], offsets: Tensor, preact: Tensor | None, activated: Tensor, **options: Any
) -> None:
    if preact is None:
        preact = x.new_empty(len(activated), sum(weight.shape[1] for weight in weights))
    packed_gemm.activated_matmul(rounded(x, 1), _in_fp8(weights), offsets, preact, activated, **options)


def activation_grad_matmul(grad: Tensor, weight: Any, *operands: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return packed_gemm.activation_grad_matmul(rounded(grad, 1), *_in_fp8([weight]), *operands, **options)


def rounded(matrix: Tensor, height: int) -> Tensor:
    """In float32, after a round trip through E4M3 in blocks of `height` x 128. One that is not finite becomes NaN."""
    return dequantize_fp8(*cast_blocks(matrix, height), (height, FP8_BLOCK))


class _Cast:
    """Any weight in FP8, as much of a `PackedWeight` as `packed_gemm` uses."""

    def __init__(self, weight: Any) -> None:
        self.weight, self.shape = weight, weight.shape

    def dequantize(self, expert: int) -> Tensor:
        """Always contiguous: BLAS may sum in another order for another layout, and a kept cast must change no bit."""
        weight = self.weight
        matrix = rounded(weight[expert], FP8_BLOCK) if isinstance(weight, Tensor) else weight.dequantize(expert)
        return matrix.contiguous()


def _in_fp8(weights: Sequence[Any]) -> list[Any]:
    return [_Cast(weight) for weight in weights]
