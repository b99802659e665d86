"""The products of `grouped_gemm` that read a weight, with packed ones. Only the experts that have rows are expanded.

The backward products get a weight's `mT`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..formats import PackedWeight, Transposed
from . import grouped_gemm


def matmul(x: Tensor, weights: Sequence[PackedWeight | Transposed], *operands: Any, **options: Any) -> None:
    grouped_gemm.matmul(x, _expanding(weights), *operands, **options)


def activated_matmul(x: Tensor, weights: Sequence[PackedWeight], *operands: Any, **options: Any) -> None:
    grouped_gemm.activated_matmul(x, _expanding(weights), *operands, **options)


def activation_grad_matmul(
    grad: Tensor, weight: Transposed, *operands: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return grouped_gemm.activation_grad_matmul(grad, *_expanding([weight]), *operands, **options)


class _Expanding:
    """As much of a tensor [E, out, in] as `grouped_gemm` uses."""

    def __init__(self, weight: PackedWeight | Transposed) -> None:
        self.weight, self.shape = weight, weight.shape

    def __getitem__(self, expert: int) -> Tensor:
        return self.weight.dequantize(expert)


def _expanding(weights: Sequence[PackedWeight | Transposed]) -> list[Any]:
    return [_Expanding(weight) for weight in weights]
