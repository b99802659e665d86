"""The balancing loss in one launch each way, by csrc/routing/balance.cu. What it declines goes to the reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._custom_op import without_autograd
from ..._ops import ops
from ..reference import balance as reference

_SCRATCH = 128 + 2 * 1024  # as in balance.h
if hasattr(ops, "cuda_balancing_loss"):
    _loss, _gradient = map(without_autograd, (ops.cuda_balancing_loss.default, ops.cuda_balancing_gradient.default))


def balancing_loss(
    counts: Sequence[Tensor], scores: Sequence[Tensor], factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    results = scores[0].new_empty((), dtype=dtype), scores[0].new_empty(_SCRATCH, dtype=torch.float32)
    if _loss(counts, scores, factor, results[1], results[0]):
        return results
    return reference.balancing_loss(counts, scores, factor, dtype)


def balancing_gradient(counts: Sequence[Tensor], factors: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    rows = grad.new_empty((len(counts), 1, counts[0].shape[0]), dtype=dtype)
    if _gradient(counts, factors, grad, rows):
        return rows
    return reference.balancing_gradient(counts, factors, grad, dtype)
