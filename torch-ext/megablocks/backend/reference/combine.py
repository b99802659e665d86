"""From rows back to tokens. `slot_rows` is int32 [T, K], and -1 marks a skipped slot, which is never read."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ._precision import wide_dtype, widen


def combine(rows: Tensor, slot_rows: Tensor, weights: Tensor | None) -> Tensor:
    """[T, H]: the sum over k of `weights[t, k] * rows[slot_rows[t, k]]`, in ascending k, rounded once."""
    out = rows.new_empty(len(slot_rows), rows.shape[1])
    combine_into(rows, slot_rows, weights, None, None, out)
    return out


def combine_into(
    rows: Tensor,
    slot_rows: Tensor | None,
    weights: Tensor | None,
    row_scales: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
) -> None:
    """`combine` with a float32 factor for each row and one for the result. Float8 results saturate.

    Without `slot_rows`, `rows` is [T, K, H] and has no factors. A slot past the last row is skipped too.
    """
    total = out.new_zeros(out.shape, dtype=wide_dtype(rows.dtype))
    if slot_rows is None:
        for term in rows.unbind(1):
            total += term
    elif len(rows):
        for k, chosen in enumerate(slot_rows.unbind(1)):
            kept = (chosen >= 0) & (chosen < len(rows))
            term = widen(rows.index_select(0, chosen * kept))
            if row_scales is not None:
                term *= row_scales[chosen * kept, None]
            total += torch.where(kept[:, None], term if weights is None else term * weights[:, k, None], 0)
    if out_scale is not None:
        total *= out_scale
    if out.dtype == torch.float8_e4m3fn:
        total.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
    out.copy_(total)


def slot_sums(
    partials: Tensor, slot_rows: Tensor, dtype: torch.dtype, addends: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """[T, K]: the sum of each slot's row of `partials` (float32 [R, P]); zero for a skipped slot.

    With `addends`, (by_expert [T, E], expert_ids [T, K]), a slot also gets its token's entry for its expert.
    """
    sums, kept = F.pad(partials.sum(1), (0, 1))[slot_rows], slot_rows >= 0  # -1 is an index even without rows
    if addends is not None:
        by_expert, expert_ids = addends
        sums += by_expert.gather(1, expert_ids.long() * kept)
    return torch.where(kept, sums, 0).to(dtype)
