"""The load-balancing loss of several layers, each with its `counts` [E] and `scores` [T, E]."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._precision import wide_dtype


def balancing_loss(counts: Sequence[Tensor], scores: Sequence[Tensor], factor: float, dtype: torch.dtype) -> Tensor:
    """`factor` times the sum of every score times its expert's count, in float32 or wider and then rounded."""
    wide = wide_dtype(scores[0].dtype)
    totals = torch.stack([layer.sum(0, dtype=wide) for layer in scores])
    return (totals * (torch.stack(list(counts)).to(wide) * factor)).sum().to(dtype)


def balancing_gradient(counts: Sequence[Tensor], factor: float, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """[layers, E]: the gradient of any one token's scores."""
    return (torch.stack(list(counts)).to(wide_dtype(dtype)) * factor * grad).to(dtype)
