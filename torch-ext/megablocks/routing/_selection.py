"""Choosing experts and groups of experts, all through the gate that `functional.route` uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor, checked_integers
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from .._transforms import refuse_tangents
from ..backend import dispatch
from ..backend.router import RankBy, RankShare, Replicas, Scoring, Selection, Weighting
from ..functional._expert_checks import MAX_EXPERTS
from ..functional._route import check_number, checked_scoring
from ..ops._limits import KEY_DTYPES
from ._arguments import check_writable, checked_share


def topk_gate(scores: Tensor, num_topk: int) -> Tensor:
    """int64 [T, num_topk]: the indices of each row's largest `scores` [T, E], best first and always distinct."""
    check_tensor("scores", scores, shape=("T", "E"), dtypes=COMPUTE_DTYPES)
    check_int("num_topk", num_topk, 1, scores.shape[1])
    return _top_experts(scores.detach(), num_topk)


def topk_sum_and_topk_group_idx(scores: Tensor, num_topk_sum: int, num_topk_groups: int) -> Tensor:
    """int64 [T, num_topk_groups]: the best groups of `scores` [T, G, E / G], best first.

    A group is as good as the sum of its `num_topk_sum` (1 or 2) largest scores.
    """
    check_tensor("scores", scores, shape=("T", "G", "E / G"), dtypes=COMPUTE_DTYPES)
    check_int("num_topk_sum", num_topk_sum, 1, min(2, scores.shape[2]))
    check_int("num_topk_groups", num_topk_groups, 1, scores.shape[1])
    return _top_groups(scores.detach().flatten(1), scores.shape[1], num_topk_groups, num_topk_sum)


def top2_sum_gate(
    logits: Tensor,
    bias: Tensor,
    num_topk: int,
    num_topk_groups: int,
    num_groups: int,
    use_shared_as_routed: bool,
    num_shared_experts: int,
    routed_scaling_factor: float,
    ep_rank: int,
    num_ep_ranks: int,
    tp_rank: int,
    num_tp_ranks: int,
    scoring_func: str,
    mask: Tensor | None = None,
    fix_routing_mask: Tensor | None = None,
    to_physical_map: Tensor | None = None,
    logical_count: Tensor | None = None,
    unmapped_topk_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A group-limited router, with the steps that place its choices on this rank's experts.

    Args:
        logits: [T, E].
        bias: [E]. Added to the scores (for softmax, to the logits) to choose experts, but not to weigh them.
        num_topk: K.
        num_topk_groups: experts come from this many groups, those with the largest sum of their two best keys.
        num_groups: equal, consecutive groups of experts. Equal to `num_topk_groups`, 0 included, means no groups.
        use_shared_as_routed: appends the S = `num_shared_experts` ids from E on, with weight 1. Otherwise S is 0.
        routed_scaling_factor: what each token's routed weights add up to.
        ep_rank, num_ep_ranks, tp_rank, num_tp_ranks: the ids pass through `mask_indices_by_tp` last, with
            `n = E + X`. The weights of those that it removes stay.
        scoring_func: "sigmoid", "sqrtsoftplus" or "softmax", in any case.
        mask: bool [T]. Where false, a token gets ids -1 and weights 0.
        fix_routing_mask: bool [T]. Where true, a token takes its ids from `unmapped_topk_idx`.
        to_physical_map: [E + S, X + 1], for X redundant experts (0 without it). Token t's expert e becomes
            `to_physical_map[e, (ep_rank + 23333 * t) % logical_count[e]]`.
        logical_count: [E + S], given together with `to_physical_map`.
        unmapped_topk_idx: [T, K]. Receives the routed ids as they were chosen.

    Returns:
        int64 ids and float32 weights, both [T, K + S].
    """
    check_tensor("logits", logits, shape=("T", "E"), dtypes=COMPUTE_DTYPES)
    (tokens, experts), device = logits.shape, logits.device
    check_int("logits (its experts)", experts, 1, MAX_EXPERTS)
    check_tensor("bias", bias, shape=(experts,), dtypes=COMPUTE_DTYPES, device=device)
    scoring = checked_scoring("scoring_func", scoring_func.lower() if isinstance(scoring_func, str) else scoring_func)
    selection = _checked_selection(experts, num_topk, num_topk_groups, num_groups, scoring)
    check_number("routed_scaling_factor", routed_scaling_factor)
    check_int("num_shared_experts", num_shared_experts, 0, MAX_EXPERTS)
    shared = num_shared_experts if use_shared_as_routed else 0
    table, counts = _checked_replicas(to_physical_map, logical_count, experts, shared, device)
    redundant = 0 if table is None else table.shape[1] - 1
    share = checked_share(experts + redundant, num_ep_ranks, tp_rank, num_tp_ranks)
    check_int("ep_rank", ep_rank, 0, num_ep_ranks - 1)
    for name, flags in (("mask", mask), ("fix_routing_mask", fix_routing_mask)):
        if flags is not None:
            check_tensor(name, flags, shape=(tokens,), dtypes=(torch.bool,), device=device)
    if unmapped_topk_idx is None and fix_routing_mask is None:
        chosen = logits.new_empty(tokens, num_topk, dtype=torch.int64)
    elif unmapped_topk_idx is None:
        raise ValueError("unmapped_topk_idx: expected the ids that fix_routing_mask refers to, got None")
    else:
        chosen = unmapped_topk_idx
        check_tensor("unmapped_topk_idx", chosen, shape=(tokens, num_topk), dtypes=KEY_DTYPES, device=device)
        check_writable("unmapped_topk_idx", chosen)
    refuse_tangents("top2_sum_gate", logits)
    tensors = (logits.detach(), bias.detach(), chosen, mask, fix_routing_mask, table, counts)
    return _gate_and_place(*tensors, selection, scoring, float(routed_scaling_factor), shared, ep_rank, list(share))


def _checked_selection(experts: int, top_k: int, top_groups: int, groups: int, scoring: int) -> list[int]:
    check_int("num_groups", groups, 0, experts)
    check_int("num_topk_groups", top_groups, min(groups, 1), groups)
    if groups and experts % groups:
        raise ValueError(f"num_groups: expected a divisor of the {experts} experts, got {groups}")
    if top_groups == groups:
        top_groups = groups = 1
    check_int("num_topk", top_k, 1, experts // groups * top_groups)
    rank_by = RankBy.LOGITS.value if scoring == Scoring.SOFTMAX.value else RankBy.SCORES.value
    return [top_k, rank_by, groups, top_groups, min(2, experts // groups)]


def _checked_replicas(
    table: Tensor | None, counts: Tensor | None, experts: int, shared: int, device: Any
) -> tuple[Tensor | None, Tensor | None]:
    if table is None and counts is None:
        return None, None
    if table is None or counts is None:
        raise ValueError("to_physical_map: expected it and logical_count together, got only one of them")
    table = checked_integers("to_physical_map", table, shape=(experts + shared, "X + 1"), device=device)
    counts = checked_integers("logical_count", counts, shape=(experts + shared,), device=device)
    check_int("to_physical_map (its columns)", table.shape[1], shared + 1)
    return table, counts


@custom_op(add_op_namespace_prefix("top_experts"), mutates_args=())
def _top_experts(keys: Tensor, top_k: int) -> Tensor:
    return dispatch.implementation("gate", keys.device).select(keys, Selection(top_k))


@_top_experts.register_fake
def _(keys: Tensor, top_k: int) -> Tensor:
    return keys.new_empty(keys.shape[0], top_k, dtype=torch.int64)


@custom_op(add_op_namespace_prefix("top_groups"), mutates_args=())
def _top_groups(keys: Tensor, groups: int, top_groups: int, group_top_k: int) -> Tensor:
    selection = Selection(0, groups=groups, top_groups=top_groups, group_top_k=group_top_k)
    return dispatch.implementation("gate", keys.device).select_groups(keys, selection)


@_top_groups.register_fake
def _(keys: Tensor, groups: int, top_groups: int, group_top_k: int) -> Tensor:
    return keys.new_empty(keys.shape[0], top_groups, dtype=torch.int64)


@custom_op(add_op_namespace_prefix("gate_and_place"), mutates_args=("chosen",))
def _gate_and_place(
    logits: Tensor,
    bias: Tensor,
    chosen: Tensor,
    mask: Tensor | None,
    fixed_mask: Tensor | None,
    replica_ids: Tensor | None,
    replica_counts: Tensor | None,
    selection: Sequence[int],
    scoring: int,
    scale: float,
    shared_experts: int,
    first_replica: int,
    share: Sequence[int],
) -> tuple[Tensor, Tensor]:
    fixed, replicas = None if fixed_mask is None else (fixed_mask, chosen), None
    if replica_ids is not None and replica_counts is not None:
        replicas = Replicas(replica_ids, replica_counts, first_replica)
    weights, ids, *_ = dispatch.implementation("gate", logits.device).gate(
        logits, bias, Selection(*selection), Weighting(scoring, 1.0, scale), torch.float32, False, fixed
    )
    return dispatch.implementation("choices", logits.device).place_choices(
        ids, weights, mask, logits.shape[1], shared_experts, replicas, RankShare(*share), chosen
    )


@_gate_and_place.register_fake
def _(logits: Tensor, bias: Tensor, chosen: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (chosen.shape[0], chosen.shape[1] + rest[-3])
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)
