"""What keeps the experts' load even: three losses and a selection bias. Nothing here keeps any state.

In the losses, f is an expert's share of the slots, and P its mean share of a token's scores. An even load gives 1.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_tensor, checked_integers, checked_mask
from .._transforms import refuse_transforms
from ..backend.reference._precision import widen
from ..backend.reference.primitives import histogram
from ..backend.router import NORM_EPSILON
from ._route import check_logits, check_number


def balancing_loss(scores: Tensor, expert_ids: Tensor, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """E times the sum over experts of f * P, over all tokens. A scalar in float32 or wider.

    Args:
        scores: [..., E], not negative. Each token's are divided by their sum.
        expert_ids: [..., K]. A token whose ids are all outside [0, E) is padding: it may hold NaN, and does not count.
        group: f is taken over the tokens of all its ranks, which must all call this. P is of this rank's.
    """
    shares, counts, tokens = _totals(scores, expert_ids, by_sequence=False)
    return (_agreement(shares, _summed(counts, group)) / tokens.clamp(min=1)).sum()


def sequence_balancing_loss(scores: Tensor, expert_ids: Tensor) -> Tensor:
    """The mean `balancing_loss` of the sequences in `scores` [..., S, E] and `expert_ids` [..., S, K].

    Each sequence counts by its number of real tokens.
    """
    shares, counts, tokens = _totals(scores, expert_ids, by_sequence=True)
    return _agreement(shares, counts).sum() / tokens.sum().clamp(min=1)


def z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean over tokens of `logsumexp(logits)` squared. A scalar in float32 or wider.

    Args:
        logits: [..., E].
        mask: [...], True or 1 at real tokens. Padding may hold NaN.
    """
    experts = check_logits(logits)
    if mask is None:
        return widen(logits).logsumexp(-1).square().sum() / max(logits.numel() // experts, 1)
    mask = checked_mask(mask, "logits", logits)
    terms = widen(logits).where(mask[..., None], 0).logsumexp(-1).square()
    return terms.where(mask, 0).sum() / mask.sum().clamp(min=1)


def attach_loss(tensor: Tensor, loss: Tensor) -> Tensor:
    """A copy of `tensor`. A backward pass through it also runs through the scalar `loss`, with a gradient of 1."""
    check_tensor("tensor", tensor)
    check_tensor("loss", loss, shape=(), device=tensor.device)
    if not tensor.is_floating_point():
        raise ValueError(f"tensor: expected a floating-point dtype, which can have a gradient, got {tensor.dtype}")
    refuse_transforms("attach_loss", tensor, loss)
    return _Attach.apply(tensor, loss)


@torch.no_grad()
def update_selection_bias(bias: Tensor, counts: Tensor, rate: float, *, group: dist.ProcessGroup | None = None) -> None:
    """DeepSeek-V3's step, in place: down by `rate` for an expert above the mean load, and up for one below.

    Args:
        bias: [..., E], float32 or float64. In 16 bits, a step of 0.001 would be lost to rounding.
        counts: each expert's slots since the last update, in `bias`'s shape.
        group: the counts are summed over its ranks, which must all call this.
    """
    check_tensor("bias", bias, dtypes=(torch.float32, torch.float64))
    experts = check_logits(bias, "bias")
    check_number("rate", rate)
    counts = _summed(checked_integers("counts", counts, shape=bias.shape, device=bias.device).long(), group)
    bias.add_((counts.sum(-1, keepdim=True) - experts * counts).sign(), alpha=rate)


def real_tokens(expert_ids: Tensor, experts: int) -> Tensor:
    """bool [..., 1]: whether any of a token's slots is not skipped."""
    ids = expert_ids.long()
    return ((ids >= 0) & (ids < experts)).any(-1, keepdim=True)


def normalized(scores: Tensor) -> Tensor:
    """Each token's scores over their sum, in float32 or wider. Zeros stay zeros."""
    scores = widen(scores)
    totals = scores.sum(-1, keepdim=True)
    return scores / (totals + NORM_EPSILON).where(totals != 0, 1)


def _totals(scores: Tensor, ids: Tensor, by_sequence: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each of B sequences: the sum of its normalised scores [B, E], its counts [B, E] and its real tokens [B]."""
    experts = check_logits(scores, "scores")
    ids = checked_integers("expert_ids", ids, shape=(*scores.shape[:-1], "K"), device=scores.device)
    if by_sequence and scores.dim() < 2:
        raise ValueError(f"scores: expected shape [..., S, E], got {list(scores.shape)}")
    scores, ids = (t[None].flatten(0, -3) if by_sequence else t[None].flatten(0, -2)[None] for t in (scores, ids))
    real = real_tokens(ids, experts)
    return normalized(scores.where(real, 0)).sum(1), histogram(ids.flatten(1), experts), real.sum((1, 2))


def _agreement(shares: Tensor, counts: Tensor) -> Tensor:
    """[B]: each sequence's loss, times its real tokens."""
    return (shares * counts).sum(1) * shares.shape[1] / counts.sum(1).clamp(min=1)


def _summed(counts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return counts
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group: expected None or a process group that holds this rank, got {group!r}")
    total = counts.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        ctx.like = {"dtype": loss.dtype, "device": loss.device}
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ones((), **ctx.like)
