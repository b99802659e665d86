"""From rows back to tokens, by csrc/routing/combine.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._ops import ops


def combine(rows: Tensor, slot_rows: Tensor, weights: Tensor | None) -> Tensor:
    out = rows.new_empty(slot_rows.shape[0], rows.shape[1])
    ops.cuda_combine.default(rows, slot_rows.contiguous(), weights, None, None, out)
    return out


def combine_into(
    rows: Tensor,
    slot_rows: Tensor | None,
    weights: Tensor | None,
    row_scales: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
) -> None:
    rows, out = (each.view(torch.uint8) if each.dtype == torch.float8_e4m3fn else each for each in (rows, out))
    slot_rows, row_scales = (None if each is None else each.contiguous() for each in (slot_rows, row_scales))
    ops.cuda_combine.default(rows, slot_rows, weights, row_scales, out_scale, out)


def slot_sums(
    partials: Tensor, slot_rows: Tensor, dtype: torch.dtype, addends: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    out = partials.new_empty(slot_rows.shape, dtype=dtype)
    ops.cuda_slot_sums.default(partials, slot_rows.contiguous(), *(addends or (None, None)), out)
    return out
