"""Sums over each token's K rows, through the combine that `moe_experts` uses."""

from __future__ import annotations

import torch
from torch import Tensor

from .._aliasing import may_overlap
from .._checks import COMPUTE_DTYPES, check_tensor
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..functional._expert_checks import MAX_SLOTS
from ..ops._limits import check_count
from ._arguments import check_writable, checked_positions

_FLOAT8 = torch.float8_e4m3fn


def moe_sum(input: Tensor, output: Tensor) -> None:
    """Overwrites `output` [T, H] with the sum of `input` [T, K, H] over K: in float32, in order, rounded once."""
    check_tensor("input", input, shape=("T", "K", "H"), dtypes=COMPUTE_DTYPES)
    tokens, top_k, hidden = input.shape
    check_count("input", "rows a token", top_k, MAX_SLOTS)
    check_tensor("output", output, shape=(tokens, hidden), dtypes=COMPUTE_DTYPES, device=input.device)
    check_writable("output", output)
    _combine_into(input, None, None, None, None, output)


def reduce_fused(
    x: Tensor | tuple[Tensor, Tensor],
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str = "",
    sf: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """[T, H]: the weighted sum of each token's rows of `x`: in float32, in ascending k, rounded once.

    Args:
        x: [P, H], or a pair of that and a factor for each row, [P].
        topk_weights: [T, K], or None for ones.
        token_topk_to_pos: [T, K]. A position outside [0, P) is skipped, whatever its weight.
        fp8_format: "e4m3" for a result in float8, which saturates at 448, or "" for one in `x`'s dtype.
        sf: [1], multiplies a float8 result before it is rounded.
        out: is overwritten and returned.
    """
    rows, row_scales = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
    check_tensor("x", rows, shape=("P", "H"), dtypes=(*COMPUTE_DTYPES, _FLOAT8))
    check_count("x", "rows", rows.shape[0], MAX_SLOTS)
    device = rows.device
    slot_rows = checked_positions(token_topk_to_pos, "T", device)
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, shape=slot_rows.shape, dtypes=COMPUTE_DTYPES, device=device)
    if row_scales is not None:
        check_tensor("x[1]", row_scales, shape=rows.shape[:1], dtypes=(torch.float32,), device=device)
    if fp8_format not in ("", "e4m3"):
        raise ValueError(f"fp8_format: expected '' or 'e4m3', got {fp8_format!r}")
    if sf is not None:
        if not fp8_format:
            raise ValueError("sf: expected None unless fp8_format is 'e4m3', got a value")
        check_tensor("sf", sf, shape=(1,), dtypes=(torch.float32,), device=device)
    shape, dtype = (slot_rows.shape[0], rows.shape[1]), _FLOAT8 if fp8_format else rows.dtype
    if out is None:
        out = rows.new_empty(shape, dtype=dtype)
    else:
        check_tensor("out", out, shape=shape, dtypes=(dtype,), device=device)
        check_writable("out", out)
    _combine_into(rows, slot_rows, topk_weights, row_scales, sf, out)
    return out


@custom_op(add_op_namespace_prefix("combine_into"), mutates_args=("out",))
def _combine_into(
    rows: Tensor,
    slot_rows: Tensor | None,
    weights: Tensor | None,
    row_scales: Tensor | None,
    out_scale: Tensor | None,
    out: Tensor,
) -> None:
    target = torch.empty_like(out) if may_overlap(rows, out) else out
    dispatch.implementation("combine", out.device).combine_into(rows, slot_rows, weights, row_scales, out_scale, target)
    if target is not out:
        out.copy_(target)
