"""Slots sorted by expert. Slot `t * K + k` is choice `k` of token `t`; its place in that order is its row."""

from __future__ import annotations

import torch
from torch import Tensor

from ._precision import wide_dtype


def row_map(
    expert_ids: Tensor, expert_weights: Tensor | None, experts: int, rows: int | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A stable sort of the T * K slots of `expert_ids` [T, K]; an id outside [0, experts) is skipped.

    Returns `offsets` (int32 [E + 1]), `row_tokens` (int32 [R]), `row_weights` (float32 [R]; float64 from
    float64) and `slot_rows` (int32 [T, K], -1 where skipped). Spare rows have token 0 and weight 0.
    Without `expert_weights`, `row_weights` is empty. R is T * K, or `rows`, which must hold all that is not skipped.
    """
    ids = expert_ids.flatten().long()
    kept = (ids >= 0) & (ids < experts)
    sorted_ids, row_slots = torch.where(kept, ids, experts).sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device), out_int32=True)
    slot_rows = torch.where(kept, row_slots.argsort(), -1).int().view(expert_ids.shape)
    if rows is not None and rows < len(ids):
        if ids.is_cuda:
            torch._assert_async(offsets[-1] <= rows, "max_rows: expected at least the slots that are not skipped")
        elif offsets[-1] > rows:
            raise ValueError(f"max_rows: expected at least the {offsets[-1]} slots that are not skipped, got {rows}")
        sorted_ids, row_slots = sorted_ids[:rows], row_slots[:rows]
    used = sorted_ids < experts
    row_tokens = torch.where(used, row_slots // max(expert_ids.shape[1], 1), 0).int()
    if expert_weights is None:
        row_weights = ids.new_empty(0, dtype=torch.float32)
    else:
        row_weights = torch.where(used, expert_weights.flatten()[row_slots], 0).to(wide_dtype(expert_weights.dtype))
    return offsets, row_tokens, row_weights, slot_rows


def new_row_map(
    expert_ids: Tensor, expert_weights: Tensor | None, experts: int, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`row_map`'s results, uninitialised."""
    offsets = expert_ids.new_empty(experts + 1, dtype=torch.int32)
    if expert_weights is None:
        row_weights = offsets.new_empty(0, dtype=torch.float32)
    else:
        row_weights = offsets.new_empty(rows, dtype=wide_dtype(expert_weights.dtype))
    return offsets, offsets.new_empty(rows), row_weights, offsets.new_empty(expert_ids.shape)


def clear_spare_rows(rows: Tensor, offsets: Tensor) -> None:
    """Zeroes `rows` [R, N] from row `offsets[-1]` on."""
    rows.masked_fill_((torch.arange(len(rows), device=rows.device) >= offsets[-1])[:, None], 0)
