"""The top-k gate: from logits [T, E] to each token's experts and their weights."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .. import settings
from ..router import NORM_EPSILON, RankBy, Scoring, Selection, Weighting
from ._precision import widen


def gate(
    logits: Tensor,
    bias: Tensor | None,
    selection: Selection,
    weighting: Weighting,
    dtype: torch.dtype,
    keep_scores: bool,
    fixed: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns weights [T, K] and scores [T, E] (no rows unless kept) in `dtype`, and between them int64 ids [T, K].

    `fixed` is a mask [T] and the ids [T, K] that its tokens take instead. One out of range becomes -1, with weight 0.
    """
    logits = widen(logits).contiguous()
    scores = score(logits, weighting.scoring)
    rounded = scores.to(dtype, copy=True)
    keys = {RankBy.LOGITS: logits, RankBy.SCORES: scores, RankBy.ROUNDED_SCORES: rounded}[RankBy(selection.rank_by)]
    ids = select(keys if bias is None else keys.to(logits.dtype) + bias.to(logits.dtype), selection)
    chosen = scores.gather(1, ids)
    if fixed is not None:
        ids = torch.where(fixed[0][:, None], fixed[1], ids).contiguous()
        valid = (ids >= 0) & (ids < logits.shape[1])
        ids, chosen = torch.where(valid, ids, -1), torch.where(valid, scores.gather(1, ids * valid), 0)
    return weigh(chosen, weighting).to(dtype), ids, rounded if keep_scores else rounded[:0].clone()


def gate_backward(
    grad_weights: Tensor | None, grad_scores: Tensor | None, logits: Tensor, ids: Tensor, weighting: Weighting
) -> Tensor:
    """The gradient of the logits, [T, E] in their dtype."""
    x = widen(logits)
    scores = score(x, weighting.scoring)
    grad = x.new_zeros(x.shape)
    if grad_weights is not None:
        grad.scatter_(1, ids, _weigh_backward(grad_weights.to(x.dtype), scores.gather(1, ids), weighting))
    if grad_scores is not None:
        grad += grad_scores
    if weighting.scoring == Scoring.SOFTMAX:
        grad = scores * (grad - (grad * scores).sum(1, keepdim=True))
    elif weighting.scoring == Scoring.SIGMOID:
        grad = grad * scores * torch.sigmoid(-x)
    elif weighting.scoring == Scoring.SQRT_SOFTPLUS:
        grad = grad * torch.where(scores == 0, 0, x.sigmoid() / (2 * scores))
    return grad.to(logits.dtype).contiguous()


def score(logits: Tensor, scoring: int) -> Tensor:
    if scoring == Scoring.SOFTMAX:
        return logits.softmax(1)
    if scoring == Scoring.SIGMOID:
        return logits.sigmoid()
    return softplus(logits).sqrt() if scoring == Scoring.SQRT_SOFTPLUS else logits


def top_indices(keys: Tensor, count: int) -> Tensor:
    """The `count` largest of each row, best first. NaN is the largest, and the lowest index wins a tie."""
    keys = keys.masked_fill(keys.isnan(), torch.nan)  # on CUDA, a NaN with its sign bit set would sort last
    order = keys.argsort(dim=1, descending=True, stable=True)
    return order[:, :count].clone(memory_format=torch.contiguous_format)


def select_groups(keys: Tensor, selection: Selection) -> Tensor:
    """int64 [T, top_groups]: the best groups of `keys` [T, E], best first."""
    grouped = widen(keys).unflatten(1, (selection.groups, keys.shape[1] // selection.groups))
    return top_indices(grouped.topk(selection.group_top_k).values.sum(2), selection.top_groups)


def select(keys: Tensor, selection: Selection) -> Tensor:
    """int64 [T, K]: the best of `keys` [T, E], best first."""
    if selection.top_groups == selection.groups:
        return top_indices(keys, selection.top_k)
    size, kept = keys.shape[1] // selection.groups, select_groups(keys, selection)
    candidates = (kept.sort().values[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)
    return candidates.gather(1, top_indices(keys.gather(1, candidates), selection.top_k))


def weigh(chosen: Tensor, weighting: Weighting) -> Tensor:
    if weighting.norm:
        chosen = chosen / (_norm(chosen, weighting.norm)[0] + NORM_EPSILON)
    return chosen * weighting.scale


def _weigh_backward(grad: Tensor, chosen: Tensor, weighting: Weighting) -> Tensor:
    grad = grad * weighting.scale
    if not weighting.norm:
        return grad
    norm, slopes = _norm(chosen, weighting.norm)
    norm = norm + NORM_EPSILON
    return (grad - slopes * (grad * (chosen / norm)).sum(1, keepdim=True)) / norm


def _norm(chosen: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Each row's p-norm and its derivatives. Powers are taken relative to the largest score, so none underflows."""
    if p == 1:
        return _row_sums(chosen), torch.ones_like(chosen)
    largest = chosen.amax(1, keepdim=True)
    ratios = torch.where(largest == 0, 1, chosen / largest)
    total = _row_sums(ratios.pow(p))
    return largest * total.pow(1 / p), torch.where(ratios == 0, 0, ratios.pow(p - 1)) * total.pow(1 / p - 1)


def _row_sums(terms: Tensor) -> Tensor:
    """The order of torch's own sum depends on the number of rows."""
    return functools.reduce(torch.add, terms.split(1, 1)) if settings.batch_invariant else terms.sum(1, keepdim=True)
