"""From router logits to rows sorted by expert. Ids and offsets are int32. Only element counts have to fit."""

from __future__ import annotations

from torch import Tensor

from ..functional._expert_checks import MAX_EXPERTS
from ._arguments import FLOAT32, INT32, check_operand, check_sizes
from ._operator import backend, writes
from ._views import apart


@writes("expert_ids", "expert_scores")
def f32_topk(
    scores: Tensor,
    expert_ids: Tensor,
    expert_scores: Tensor,
    num_tokens: int,
    num_experts: int,
    num_active_experts: int,
) -> None:
    """Writes the K best experts of the logits `scores` [T, E], and the softmax over their logits, as [T, K].

    The best comes first, the lowest id wins a tie, and NaN counts as the largest.
    """
    check_sizes(0, num_tokens=num_tokens)
    check_sizes(1, MAX_EXPERTS, num_experts=num_experts)
    check_sizes(1, num_experts, num_active_experts=num_active_experts)
    check_operand("scores", scores, FLOAT32, elements=num_tokens * num_experts)
    if not scores.dim() or scores.shape[0] != num_tokens:
        raise RuntimeError(f"scores: expected shape [{num_tokens}, {num_experts}], got {list(scores.shape)}")
    slots = num_tokens * num_active_experts
    check_operand("expert_ids", expert_ids, INT32, elements=slots)
    check_operand("expert_scores", expert_scores, FLOAT32, elements=slots)
    if num_tokens:
        logits = apart(scores, expert_ids, expert_scores).view(num_tokens, -1)
        backend(logits).top_k_softmax(logits, expert_ids.view(num_tokens, -1), expert_scores.view(num_tokens, -1))


@writes("expert_offsets", "intra_expert_offsets")
def expert_routing_metadata(
    expert_ids: Tensor,
    expert_scores: Tensor,
    expert_offsets: Tensor,
    intra_expert_offsets: Tensor,
    num_tokens: int,
    num_experts: int,
) -> None:
    """Writes each expert's first row [E + 1], and each slot's rank among its expert's slots, in ascending order.

    `num_tokens` is the number of slots, T * K. A slot whose id is outside [0, E) is not counted and has rank -1.
    """
    check_sizes(0, num_tokens=num_tokens)
    check_sizes(1, MAX_EXPERTS, num_experts=num_experts)
    _check_slots(expert_ids, expert_scores, num_tokens)
    check_operand("expert_offsets", expert_offsets, INT32, elements=num_experts + 1)
    check_operand("intra_expert_offsets", intra_expert_offsets, INT32, elements=num_tokens)
    if num_tokens:
        ids = apart(expert_ids, expert_offsets, intra_expert_offsets).view(-1)
        backend(ids).rank_slots(ids, expert_offsets.view(-1), intra_expert_offsets.view(-1))
    else:
        expert_offsets.zero_()


@writes("output")
def f32_scatter(
    input: Tensor,
    expert_ids: Tensor,
    expert_scores: Tensor,
    expert_offsets: Tensor,
    intra_expert_offsets: Tensor,
    output: Tensor,
    num_channels: int,
    num_tokens: int,
    num_active_experts: int,
) -> Tensor:
    """`output[expert_offsets[expert_ids[s]] + intra_expert_offsets[s]] = input[s // K]` for each slot s, unweighted.

    `num_tokens` is the number of slots, T * K. A slot with a negative rank, or with no row in `output`, is skipped.
    """
    check_sizes(0, num_channels=num_channels, num_tokens=num_tokens)
    check_sizes(1, num_active_experts=num_active_experts)
    if num_tokens % num_active_experts:
        raise RuntimeError(f"num_tokens: expected the number of slots, T * {num_active_experts}, got {num_tokens}")
    _check_slots(expert_ids, expert_scores, num_tokens)
    check_operand("input", input, FLOAT32, elements=num_tokens // num_active_experts * num_channels)
    check_operand("expert_offsets", expert_offsets, INT32)
    if not expert_offsets.numel():
        raise RuntimeError("expert_offsets: expected an element for each expert, got none")
    check_operand("intra_expert_offsets", intra_expert_offsets, INT32, elements=num_tokens)
    check_operand("output", output, FLOAT32, elements=num_tokens * num_channels)
    if output.numel():
        routing = (apart(tensor, output).view(-1) for tensor in (expert_ids, expert_offsets, intra_expert_offsets))
        tokens, rows = apart(input, output).view(-1, num_channels), output.view(-1, num_channels)
        backend(output).scatter_tokens(tokens, *routing, rows)
    return output


def _check_slots(expert_ids: Tensor, expert_scores: Tensor, slots: int) -> None:
    check_operand("expert_ids", expert_ids, INT32, elements=slots)
    check_operand("expert_scores", expert_scores, FLOAT32, elements=slots)
