"""The top-k gate, by csrc/routing/gate.cu. What does not fit a warp's float32 registers goes to the reference."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._custom_op import without_autograd
from ..._ops import ops
from ..reference import gate as reference
from ..router import Counting, Losses, Selection, Weighting

_WARP_SIZE = 32
_MAX_EXPERTS = 1024
if hasattr(ops, "cuda_gate"):
    _gate, _gate_backward = map(without_autograd, (ops.cuda_gate.default, ops.cuda_gate_backward.default))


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
    if not _fits(logits, selection.top_k, selection.groups):
        return reference.gate(logits, bias, selection, weighting, dtype, keep_scores, fixed, mask, counting)
    (tokens, experts), counts, interleaved = logits.shape, None, False
    ids = logits.new_empty((tokens, selection.top_k), dtype=torch.int64)
    weights = logits.new_empty((tokens, selection.top_k), dtype=dtype)
    scores = logits.new_empty((tokens, experts), dtype=dtype) if keep_scores else None
    if counting is not None:
        counts, interleaved = ids.new_empty((1 + counting.sequences, experts), dtype=torch.int32), counting.interleaved
    mask_and_ids = (None, None) if fixed is None else (fixed[0].view(torch.uint8), fixed[1])
    mask = None if mask is None else mask.contiguous()
    _gate(logits, mask, bias, *mask_and_ids, *selection, *weighting, ids, None, weights, scores, counts, interleaved)
    return weights, ids, scores, counts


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
    if not _fits(logits, ids.shape[1], 1):
        settings = (weighting, interleaved, losses, dtype)
        return reference.gate_backward(grad_weights, grad_scores, logits, ids, counts, *settings)
    grad, counts = logits.new_empty(logits.shape, dtype=dtype), None if counts is None else counts.contiguous()
    _gate_backward(grad_weights, grad_scores, logits, ids.contiguous(), counts, *weighting, interleaved, *losses, grad)
    return grad


def select(keys: Tensor, selection: Selection) -> Tensor:
    if not _fits(keys, selection.top_k, selection.groups):
        return reference.select(keys, selection)
    ids = keys.new_empty(keys.shape[0], selection.top_k, dtype=torch.int64)
    _gate(keys, None, None, None, None, *selection, *Weighting(), ids, None, None, None, None, False)
    return ids


def select_groups(keys: Tensor, selection: Selection) -> Tensor:
    if not _fits(keys, selection.top_k, selection.groups):
        return reference.select_groups(keys, selection)
    groups = keys.new_empty(keys.shape[0], selection.top_groups, dtype=torch.int64)
    _gate(keys, None, None, None, None, 0, *selection[1:], *Weighting(), None, groups, None, None, None, False)
    return groups


def _fits(logits: Tensor, top_k: int, groups: int) -> bool:
    in_lanes = top_k <= _WARP_SIZE and groups <= _WARP_SIZE
    return in_lanes and logits.shape[1] <= _MAX_EXPERTS and logits.dtype != torch.float64
