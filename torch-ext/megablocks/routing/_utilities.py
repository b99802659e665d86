"""Counting, masking and normalising a router's choices."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor, checked_integers
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from .._transforms import refuse_tangents
from ..backend import dispatch
from ..backend.reference._precision import wide_dtype
from ..backend.router import RankShare
from ..ops._limits import MAX_COUNT, check_count
from ..ops.histogram import _count_values
from ._arguments import SIGNED_DTYPES, check_writable, checked_share


def aux_fi(topk_idx: Tensor, num_experts: int, num_aux_topk: int) -> Tensor:
    """float32 [E]: each expert's count in `topk_idx` [T, K], times `E / (T * num_aux_topk)`."""
    topk_idx = checked_integers("topk_idx", topk_idx, shape=("T", "K"))
    check_count("topk_idx", "ids", topk_idx.numel())
    check_int("num_experts", num_experts, 0, MAX_COUNT)
    check_int("num_aux_topk", num_aux_topk, 1)
    return _expert_loads(topk_idx, num_experts, num_aux_topk)


def group_count(group_idx: Tensor, num_groups: int) -> Tensor:
    """int32 [num_groups]: how often each id occurs in `group_idx`, of any shape. Other ids are skipped."""
    group_idx = checked_integers("group_idx", group_idx)
    check_count("group_idx", "ids", group_idx.numel())
    check_int("num_groups", num_groups, 0, MAX_COUNT)
    return _count_values(group_idx.flatten(), num_groups)


def mask_indices_by_tp(indices: Tensor, n: int, num_ep_ranks: int, tp_rank: int, num_tp_ranks: int) -> Tensor:
    """Renumbers the ids that belong to `tp_rank` and makes the others -1, in a new tensor like `indices`.

    The `n` experts lie in runs of `n // num_ep_ranks`, which are dealt to the `num_tp_ranks` ranks in turn.
    """
    check_tensor("indices", indices, dtypes=SIGNED_DTYPES)
    check_int("n", n, 1)
    share = checked_share(n, num_ep_ranks, tp_rank, num_tp_ranks)
    if indices.dim() == 2:
        return _mask_by_rank(indices, *share)
    return _mask_by_rank(indices.reshape(-1, 1), *share).view(indices.shape)


def normalize_weight(topk_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The row sums [T] of `topk_weights` [T, K], starting from 1e-20, and the weights divided by them.

    Both are float32, or float64 from float64.
    """
    check_tensor("topk_weights", topk_weights, shape=("T", "K"), dtypes=COMPUTE_DTYPES)
    refuse_tangents("normalize_weight", topk_weights)
    return _normalize_weights(topk_weights.detach() if topk_weights.requires_grad else topk_weights)


def inplace_unique_group_indices(group_indices: Tensor, num_groups: int) -> None:
    """In each row of `group_indices` [T, K], replaces every repeat of an earlier id by -1."""
    check_tensor("group_indices", group_indices, shape=("T", "K"), dtypes=SIGNED_DTYPES)
    check_writable("group_indices", group_indices)
    check_int("num_groups", num_groups, 0)
    _drop_repeats(group_indices)


@custom_op(add_op_namespace_prefix("expert_loads"), mutates_args=())
def _expert_loads(ids: Tensor, experts: int, top_k: int) -> Tensor:
    scale = experts / (max(ids.shape[0], 1) * top_k)
    return dispatch.implementation("choices", ids.device).scaled_counts(ids, experts, scale)


@_expert_loads.register_fake
def _(ids: Tensor, experts: int, top_k: int) -> Tensor:
    return ids.new_empty(experts, dtype=torch.float32)


@custom_op(add_op_namespace_prefix("mask_by_rank"), mutates_args=())
def _mask_by_rank(ids: Tensor, run: int, rank: int, ranks: int) -> Tensor:
    return dispatch.implementation("choices", ids.device).mask_by_rank(ids, RankShare(run, rank, ranks))


@_mask_by_rank.register_fake
def _(ids: Tensor, run: int, rank: int, ranks: int) -> Tensor:
    return ids.new_empty(ids.shape)


@custom_op(add_op_namespace_prefix("normalize_weights"), mutates_args=())
def _normalize_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    return dispatch.implementation("choices", weights.device).normalize_weights(weights)


@_normalize_weights.register_fake
def _(weights: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide_dtype(weights.dtype)
    return weights.new_empty(weights.shape[0], dtype=dtype), weights.new_empty(weights.shape, dtype=dtype)


@custom_op(add_op_namespace_prefix("drop_repeats"), mutates_args=("ids",))
def _drop_repeats(ids: Tensor) -> None:
    dispatch.implementation("choices", ids.device).drop_repeats(ids)
