"""The row map on its own: for counting each expert's slots, and for dropping those past its capacity."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import readable
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..backend.reference.row_map import new_row_map


@custom_op(add_op_namespace_prefix("row_map"), mutates_args=())
def row_map(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (offsets, row_tokens, row_weights, slot_rows), as backend/reference/row_map.py defines them."""
    return dispatch.implementation("row_map", expert_ids.device).row_map(expert_ids, expert_weights, experts)


@row_map.register_fake
def _(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return new_row_map(expert_ids, expert_weights, experts, expert_ids.numel())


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
