"""Counting each expert's slots, and dropping those past its capacity."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import readable
from ._expert_ops import row_map


def count_slots(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> Tensor:
    """int32 [E]: how many slots of `expert_ids` [T, K] chose each expert."""
    return row_map(readable(expert_ids), expert_weights.detach(), experts)[0].diff()


def drop_overflow(expert_ids: Tensor, expert_weights: Tensor, experts: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Lets each expert keep its first `capacity` slots, or with 0 all.

    Returns ids with the rest skipped, and the counts before.
    """
    unlimited = 1 // (capacity + 1)  # 1 or 0. A comparison would bind a traced number of tokens
    capacity += unlimited * expert_ids.numel()
    offsets, _, _, slot_rows = row_map(readable(expert_ids), expert_weights.detach(), experts)
    ids = expert_ids.long()
    place_in_group = slot_rows - offsets[ids.clamp(0, experts - 1)]
    return torch.where(place_in_group.long() < capacity, ids, -1), offsets.diff()
