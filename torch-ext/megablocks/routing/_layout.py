"""The expert-major layout: P positions that hold each expert's slots in turn, padded to an alignment."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import check_int, check_local, check_tensor, checked_integers
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from .._transforms import refuse_tangents
from ..backend import dispatch
from ..functional._expert_checks import MAX_EXPERTS, MAX_SLOTS
from ..ops._limits import check_count
from ._arguments import checked_positions

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def get_fused_mapping(
    topk_idx: Tensor, num_experts: int, num_expanded_tokens: int, alignment: int, force_no_sync: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, list[int]]:
    """Lays the slots of `topk_idx` [T, K] out by expert, in ascending slot. An id outside [0, E) is skipped.

    P is `num_expanded_tokens` if that is positive; slots that then find no room are skipped. If it is 0, the call
    waits for the device and P is just enough, or with `force_no_sync` it is enough for any routing.

    Returns:
        In int32: `pos_to_expert`, `pos_to_token` and `pos_to_token_topk` ([P], -1 at padding), `token_topk_to_pos`
        ([T, K], -1 where skipped), `expert_start`, `expert_end` and `num_tokens_per_expert` ([E], padding included).
        Last, those counts as a list, which is empty unless the call waited.
    """
    topk_idx = checked_integers("topk_idx", topk_idx, shape=("T", "K"))
    check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    check_int("num_expanded_tokens", num_expanded_tokens, 0, MAX_SLOTS)
    check_int("alignment", alignment, 1, MAX_SLOTS)
    bound = topk_idx.numel() + (alignment - 1) * num_experts
    check_count("topk_idx", "slots, with the padding that alignment may add", bound, MAX_SLOTS)
    offsets, slot_rows, starts, ends, sizes = _sort_and_pad(topk_idx, num_experts, alignment)
    counts: list[int] = []
    if num_expanded_tokens > 0:
        rows = num_expanded_tokens
    elif force_no_sync:
        rows = bound // alignment * alignment
    else:
        counts = sizes.tolist()
        rows = sum(counts)
    row_experts, row_tokens, row_slots, slot_rows = _pad_row_map(offsets, starts, ends, slot_rows, rows)
    return row_experts, row_tokens, row_slots, slot_rows, starts, ends, sizes, counts


def expand_to_fused(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> Tensor:
    """[P, H]: row t of `x` [T, H] at each of its positions, and zeros at padding. `x` may have any dtype."""
    slot_rows = _checked_expansion("x", x, token_topk_to_pos, pos_to_expert)
    return _expand(x, slot_rows, x.new_empty(pos_to_expert.shape[0], x.shape[1]))


def expand_to_fused_with_sf(
    x: tuple[Tensor, Tensor],
    num_per_channels: int,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
) -> tuple[Tensor, Tensor]:
    """`expand_to_fused` of quantised data [T, H] and of its scale factors, one for `num_per_channels` (32 or 128).

    The factors are float32, or packed four to an int32, which needs the flag. With the flag they come back
    column-major, with strides (1, P rounded up to 4).
    """
    if not isinstance(x, (tuple, list)) or len(x) != 2:
        raise TypeError(f"x: expected a pair (data, scale factors), got {type(x).__name__}")
    data, factors = x
    slot_rows = _checked_expansion("x[0]", data, token_topk_to_pos, pos_to_expert)
    check_int("num_per_channels", num_per_channels, 0)
    if num_per_channels not in (32, 128):
        raise ValueError(f"num_per_channels: expected 32 or 128, got {num_per_channels}")
    check_tensor("x[1]", factors, dtypes=(torch.float32, torch.int32), device=data.device)
    packed = factors.dtype == torch.int32
    if packed and not use_tma_aligned_col_major_sf:
        raise ValueError("use_tma_aligned_col_major_sf: expected True for packed (int32) scale factors, got False")
    (tokens, hidden), rows = data.shape, pos_to_expert.shape[0]
    columns = -(-hidden // (num_per_channels * (4 if packed else 1)))
    check_tensor("x[1]", factors, shape=(tokens, columns))
    if use_tma_aligned_col_major_sf:
        out_factors = factors.new_empty(columns, -(-rows // 4) * 4).T[:rows]
    else:
        out_factors = factors.new_empty(rows, columns)
    return _expand(data, slot_rows, data.new_empty(rows, hidden)), _expand(factors, slot_rows, out_factors)


def _checked_expansion(name: str, x: Tensor, positions: Tensor, pos_to_expert: Tensor) -> Tensor:
    check_tensor(name, x, shape=("T", "H"))
    check_local(name, x)
    if x.is_complex():
        raise ValueError(f"{name}: expected a real dtype, got {x.dtype}")
    checked_integers("pos_to_expert", pos_to_expert, shape=("P",), device=x.device)
    check_count("pos_to_expert", "positions", pos_to_expert.shape[0], MAX_SLOTS)
    return checked_positions(positions, x.shape[0], x.device)


def _expand(x: Tensor, slot_rows: Tensor, out: Tensor) -> Tensor:
    refuse_tangents("expand_to_fused", x)
    _expand_rows(x.detach(), slot_rows, out)
    return out


@custom_op(add_op_namespace_prefix("sort_and_pad"), mutates_args=())
def _sort_and_pad(ids: Tensor, experts: int, alignment: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The row map's offsets and slot rows, then the starts, ends and sizes of the padded groups."""
    offsets, _, _, slot_rows = dispatch.implementation("row_map", ids.device).row_map(ids, None, experts)
    return (offsets, slot_rows, *dispatch.implementation("padded_rows", ids.device).pad_groups(offsets, alignment))


@_sort_and_pad.register_fake
def _(ids: Tensor, experts: int, alignment: int) -> tuple[Tensor, ...]:
    shapes = (experts + 1, ids.shape, experts, experts, experts)
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@custom_op(add_op_namespace_prefix("pad_row_map"), mutates_args=())
def _pad_row_map(
    offsets: Tensor, starts: Tensor, ends: Tensor, slot_rows: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return dispatch.implementation("padded_rows", offsets.device).pad_row_map(offsets, starts, ends, slot_rows, rows)


@_pad_row_map.register_fake
def _(offsets: Tensor, starts: Tensor, ends: Tensor, slot_rows: Tensor, rows: int) -> tuple[Tensor, ...]:
    return tuple(offsets.new_empty(shape) for shape in (rows, rows, rows, slot_rows.shape))


@custom_op(add_op_namespace_prefix("expand_rows"), mutates_args=("out",))
def _expand_rows(x: Tensor, slot_rows: Tensor, out: Tensor) -> None:
    bits = _INTEGERS_BY_SIZE[x.element_size()]
    dispatch.implementation("padded_rows", x.device).expand_rows(x.view(bits), slot_rows, out.view(bits))
