"""The load-balancing loss of several layers, each with its `counts` [E] and `scores` [T, E]."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._precision import wide_dtype


def balancing_loss(
    counts: Sequence[Tensor], scores: Sequence[Tensor], factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The sum of every score times its expert's count and its layer's factor, and a vector that starts with those.

    A layer's factor is `factor` over the square of its number of real tokens: those whose scores are not all zero.
    """
    wide = wide_dtype(scores[0].dtype)
    factors = factor / torch.stack([layer.any(1).sum() for layer in scores]).clamp(min=1).to(wide).square()
    totals = torch.stack([layer.sum(0, dtype=wide) for layer in scores])
    return (totals * (torch.stack(list(counts)).to(wide) * factors[:, None])).sum().to(dtype), factors


def balancing_gradient(counts: Sequence[Tensor], factors: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """[layers, 1, E]: the gradient of any one token's scores."""
    return (torch.stack(list(counts)).to(wide_dtype(dtype)) * factors[: len(counts), None] * grad).to(dtype)[:, None]
