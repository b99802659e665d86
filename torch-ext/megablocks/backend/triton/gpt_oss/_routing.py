"""Routing, on the gate and the row map that `route` and `moe_experts` use."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import dispatch
from ...router import Scoring, Selection, Weighting
from ._rows import row_launch

_SOFTMAX_OF_CHOSEN = Weighting(Scoring.SOFTMAX.value, norm=1.0)
_BLOCK_SLOTS = 1024


def top_k_softmax(logits: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    gate = dispatch.implementation("gate", logits.device).gate
    weights, ids, *_ = gate(logits, None, Selection(expert_ids.shape[1]), _SOFTMAX_OF_CHOSEN, torch.float32, False)
    expert_ids.copy_(ids)
    expert_weights.copy_(weights)


def rank_slots(expert_ids: Tensor, offsets: Tensor, ranks: Tensor) -> None:
    slots, ids = len(expert_ids), expert_ids[:, None]
    starts, _, _, rows = dispatch.implementation("row_map", ids.device).row_map(ids, None, len(offsets) - 1)
    offsets.copy_(starts)
    _ranks[(triton.cdiv(slots, _BLOCK_SLOTS),)](expert_ids, starts, rows, ranks, slots, _BLOCK_SLOTS)


def scatter_tokens(input: Tensor, expert_ids: Tensor, offsets: Tensor, ranks: Tensor, output: Tensor) -> None:
    tokens, hidden = input.shape
    sizes = len(output) // tokens, len(offsets), hidden
    _scatter_tokens[(tokens,)](input, expert_ids, offsets, ranks, output, *sizes, **row_launch(hidden))


@triton.jit(do_not_specialize=["slots"])
def _ranks(
    expert_ids: tl.tensor, offsets: tl.tensor, rows: tl.tensor, ranks: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + slot, slot < slots, -1)
    first_row = tl.load(offsets + tl.load(expert_ids + slot, row >= 0, 0), row >= 0, 0)
    tl.store(ranks + slot, row - first_row, slot < slots)


@triton.jit(do_not_specialize=["top_k", "offset_count"])
def _scatter_tokens(
    input: tl.tensor,
    expert_ids: tl.tensor,
    offsets: tl.tensor,
    ranks: tl.tensor,
    output: tl.tensor,
    top_k: tl.tensor,
    offset_count: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program reads one token once, and writes it to each of its rows."""
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, HIDDEN, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(input + token * HIDDEN + column, column < HIDDEN)
        for k in range(top_k):
            expert, rank = tl.load(expert_ids + token * top_k + k), tl.load(ranks + token * top_k + k)
            routed = (expert >= 0) & (expert < offset_count) & (rank >= 0)
            row = tl.load(offsets + expert, routed, 0).to(tl.int64) + rank
            placed = routed & (row >= 0) & (row < tl.num_programs(0) * top_k)
            tl.store(output + row * HIDDEN + column, values, placed & (column < HIDDEN))
