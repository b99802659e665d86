"""Slots sorted by expert, by csrc/routing/row_map.cu."""

from __future__ import annotations

from torch import Tensor

from ..._ops import ops
from ..reference.row_map import new_row_map


def row_map(
    expert_ids: Tensor, expert_weights: Tensor | None, experts: int, rows: int | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = new_row_map(expert_ids, expert_weights, experts, expert_ids.numel() if rows is None else rows)
    ops.cuda_row_map.default(expert_ids, expert_weights, results[0].new_empty(256 * (experts + 2)), *results)
    return results


def clear_spare_rows(rows: Tensor, offsets: Tensor) -> None:
    ops.cuda_clear_spare_rows.default(rows, offsets)
