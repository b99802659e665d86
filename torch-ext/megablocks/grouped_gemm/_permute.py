"""`permute` and `unpermute` over our gather and scatter. `row_id_map` is `slot_rows` [T, K], transposed and flat."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor, checked_integers
from .._transforms import is_eager
from ..backend._permute_ops import MAX_ROWS, gather_rows, scatter_rows


def permute(
    input_act: Tensor, indices: Tensor, num_out_tokens: int | None = None, max_token_num: int = 0
) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts, and sorts the copies stably by expert. Differentiable.

    Args:
        input_act: [T, H].
        indices: [T, K] or [T], of any integer dtype.
        num_out_tokens: if positive, only so many rows are kept. To drop a slot, give it an id that sorts last.
        max_token_num: the package sizes a workspace by it. There is none here.

    Returns:
        The rows [R, H], and the int32 `row_id_map` [K * T]: at `k * T + t` that slot's row, or -1 if it was dropped.
    """
    check_tensor("input_act", input_act, shape=("T", "H"), dtypes=COMPUTE_DTYPES)
    check_tensor("indices", indices)
    indices = indices[:, None] if indices.dim() == 1 else indices
    indices = checked_integers("indices", indices, shape=(input_act.shape[0], "K"), device=input_act.device)
    slots = indices.numel()
    if slots > MAX_ROWS:
        raise ValueError(f"indices: expected at most {MAX_ROWS} entries, got {slots}")
    if num_out_tokens is not None:
        check_int("num_out_tokens", num_out_tokens, -1, slots)
    check_int("max_token_num", max_token_num, -1)
    rows = slots if num_out_tokens is None or num_out_tokens <= 0 else num_out_tokens
    row_slots = indices.flatten().argsort(stable=True)[:rows].int()
    slot_rows = _inverse(row_slots, slots).view(indices.shape)
    return gather_rows(input_act, None, slot_rows, row_slots, rows), slot_rows.T.flatten()


def unpermute(input_act: Tensor, row_id_map: Tensor, probs: Tensor | None = None) -> Tensor:
    """Each token's sum of its rows, times `probs`. Differentiable in both.

    Args:
        input_act: [R, H].
        row_id_map: [K * T], from `permute`.
        probs: [T, K], of any float dtype. Without it K is taken to be 1, and nothing is summed.

    Returns:
        [T, H].
    """
    check_tensor("input_act", input_act, shape=("R", "H"), dtypes=COMPUTE_DTYPES)
    rows, device = input_act.shape[0], input_act.device
    if probs is not None:
        check_tensor("probs", probs, shape=("T", "K"), dtypes=COMPUTE_DTYPES, device=device)
    shape = ("T",) if probs is None else (probs.numel(),)
    check_tensor("row_id_map", row_id_map, shape=shape, dtypes=(torch.int32,), device=device)
    if row_id_map.is_cpu and is_eager([row_id_map]) and ((row_id_map < -1) | (row_id_map >= rows)).any():
        raise ValueError(f"row_id_map: expected -1 or rows below {rows}, got {row_id_map}")  # a GPU's scatter asserts
    slot_rows = row_id_map[:, None] if probs is None else row_id_map.reshape(probs.T.shape).T.contiguous()
    return scatter_rows(input_act, probs, slot_rows, _inverse(slot_rows.flatten(), rows))


def _inverse(places: Tensor, size: int) -> Tensor:
    """int32 [size]: where in `places` each number stands, or -1. Entries of -1 land in a first place, then cut off."""
    positions = torch.arange(places.shape[0], dtype=torch.int32, device=places.device)
    return positions.new_full((size + 1,), -1).scatter(0, places.long() + 1, positions)[1:].clone()
