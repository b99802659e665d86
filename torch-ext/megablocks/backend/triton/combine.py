"""From rows back to tokens; reference/combine.py defines it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.combine import combine_into, slot_sums
from ._precision import wide
from ._tiles import strided, tile, vector_length, whole_vectors

__all__ = ["combine", "combine_into", "slot_sums"]

_TOKENS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)  # of one program


@triton.jit(do_not_specialize=["tokens", "top_k", "hidden"])
def _combine(
    rows: tl.tuple,
    slot_rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tuple,
    tokens: tl.tensor,
    top_k: tl.tensor,
    hidden: tl.tensor,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    hidden = whole_vectors(hidden, VECTOR)
    parts = tl.cdiv(hidden, _COLUMNS)
    token = tl.program_id(0) // parts * _TOKENS + tl.arange(0, _TOKENS)
    column = tl.program_id(0) % parts * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_TOKENS, _COLUMNS], WIDE)
    for k in range(top_k):
        row = tl.load(slot_rows + token * top_k + k, token < tokens, other=-1)
        term = tl.load(tile(rows, row, column, VECTOR), (row >= 0)[:, None] & (column < hidden)[None, :], other=0)
        if weights is not None:
            term = term.to(WIDE) * tl.load(weights + token * top_k + k, row >= 0, other=0).to(WIDE)[:, None]
        total += term.to(WIDE)
    tl.store(tile(out, token, column, VECTOR), total, (token < tokens)[:, None] & (column < hidden)[None, :])


def combine(rows: Tensor, slot_rows: Tensor, weights: Tensor | None) -> Tensor:
    (tokens, top_k), hidden = slot_rows.shape, rows.shape[1]
    out = rows.new_empty(tokens, hidden)
    with torch.cuda.device_of(rows):
        _combine[(triton.cdiv(tokens, _TOKENS.value) * triton.cdiv(hidden, _COLUMNS.value),)](
            *(strided(rows), slot_rows.contiguous(), None if weights is None else weights.contiguous(), strided(out)),
            *(tokens, top_k, hidden),
            VECTOR=vector_length(rows, out),
            WIDE=wide(rows.dtype),
        )
    return out
