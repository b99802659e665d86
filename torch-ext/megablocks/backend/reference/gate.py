"""The top-k gate: from logits [T, E] to each token's experts and their weights."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .. import settings
from ..router import NORM_EPSILON, Counting, Losses, RankBy, Scoring, Selection, Weighting
from ._precision import widen
from .primitives import histogram


def gate(
    logits: Tensor,
    bias: Tensor | None,
    selection: Selection,
    weighting: Weighting,
    dtype: torch.dtype,
    keep_scores: bool,
    fixed: tuple[Tensor, Tensor] | None = None,
    mask: Tensor | None = None,
    counting: Counting | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns weights [T, K] in `dtype`, int64 ids [T, K], and where asked for, scores [T, E] in `dtype` and counts.

    `fixed` is a mask [T] and the ids [T, K] that its tokens take instead. One out of range becomes -1, with weight 0.
    `mask` has T elements, and is False at padding. That gets ids of -1, and zeros as its weights and scores.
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
    if mask is not None:
        real = mask.reshape(-1, 1)
        ids, chosen, rounded = ids.where(real, -1), chosen.where(real, 0), rounded.where(real, 0)
    counts = None if counting is None else _count(ids, logits.shape[1], counting)
    return weigh(chosen, weighting).to(dtype), ids, rounded if keep_scores else None, counts


def _count(ids: Tensor, experts: int, counting: Counting) -> Tensor:
    sequences, interleaved = counting
    if sequences == 0:
        return histogram(ids.view(1, ids.numel()), experts)
    sizes = sequences, len(ids) // sequences
    by_sequence = ids.unflatten(0, sizes[::-1]).transpose(0, 1) if interleaved else ids.unflatten(0, sizes)
    counts = histogram(by_sequence.flatten(1), experts)
    return torch.cat([counts.sum(0, keepdim=True, dtype=torch.int32), counts])


def gate_backward(
    grad_weights: Tensor | None,
    grad_scores: Tensor | None,
    logits: Tensor,
    ids: Tensor,
    counts: Tensor | None,
    weighting: Weighting,
    interleaved: bool,
    losses: Losses,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of the logits, [T, E] in `dtype`. With `counts`, that of the `losses` is added."""
    x, real, ids = widen(logits), ids[:, :1] >= 0, ids.clamp(min=0)
    scores = score(x, weighting.scoring)
    grad = x.new_zeros(x.shape)
    if grad_weights is not None:
        grad.scatter_(1, ids, _weigh_backward(grad_weights.to(x.dtype), scores.gather(1, ids), weighting))
    if grad_scores is not None:
        grad += grad_scores
    if counts is not None:
        per_token = ids.shape[1] / counts[0].sum().to(x.dtype)
        grad += _balancing_backward(scores, counts, interleaved, losses) * per_token
    if weighting.scoring == Scoring.SOFTMAX:
        grad = scores * (grad - (grad * scores).sum(1, keepdim=True))
    elif weighting.scoring == Scoring.SIGMOID:
        grad = grad * scores * torch.sigmoid(-x)
    elif weighting.scoring == Scoring.SQRT_SOFTPLUS:
        grad = grad * torch.where(scores == 0, 0, x.sigmoid() / (2 * scores))
    if counts is not None and losses.z:
        grad += 2 * losses.z * per_token * x.logsumexp(1, keepdim=True) * x.softmax(1)
    return grad.where(real, 0).to(dtype).contiguous()


def _balancing_backward(scores: Tensor, counts: Tensor, interleaved: bool, losses: Losses) -> Tensor:
    """The gradient in the scores, times the number of real tokens."""
    (tokens, experts), sequences = scores.shape, len(counts) - 1
    shares = counts.to(scores.dtype) / counts.sum(1, keepdim=True)
    pulls = losses.batch * shares[0]
    if sequences:
        own, length = pulls + losses.sequence * shares[1:], tokens // sequences
        pulls = own.repeat(length, 1) if interleaved else own.repeat_interleave(length, 0)
    total = scores.sum(1, keepdim=True) + NORM_EPSILON
    return (pulls - (pulls * scores).sum(1, keepdim=True) / total) * (experts / total)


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
