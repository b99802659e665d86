"""The balancing loss in one launch each way, by csrc/routing/balance.cu. What it declines goes to the reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._custom_op import without_autograd
from ..._ops import ops
from ..reference import balance as reference

_PARTIALS = 1024
_loss, _gradient = map(without_autograd, (ops.cuda_balancing_loss.default, ops.cuda_balancing_gradient.default))


def balancing_loss(counts: Sequence[Tensor], scores: Sequence[Tensor], factor: float, dtype: torch.dtype) -> Tensor:
    loss = scores[0].new_empty((), dtype=dtype)
    if _loss(counts, scores, factor, loss.new_empty(_PARTIALS, dtype=torch.float32), loss):
        return loss
    return reference.balancing_loss(counts, scores, factor, dtype)


def balancing_gradient(counts: Sequence[Tensor], factor: float, grad: Tensor, dtype: torch.dtype) -> Tensor:
    rows = grad.new_empty(len(counts), counts[0].shape[0], dtype=dtype)
    return rows if _gradient(counts, factor, grad, rows) else reference.balancing_gradient(counts, factor, grad, dtype)
