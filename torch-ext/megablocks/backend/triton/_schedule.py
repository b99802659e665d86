"""Which tile of a grouped GEMM a program computes."""

from __future__ import annotations

import triton
import triton.language as tl

_BAND = tl.constexpr(24)  # the most row tiles in one
_EXPERTS = tl.constexpr(256)  # that a program looks through at a time


@triton.jit
def banded(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Tile `index` of a matrix that is swept in even bands of rows, so that programs running together share the L2."""
    band = tl.cdiv(row_tiles, tl.cdiv(row_tiles, _BAND))
    first_row = index // (band * column_tiles) * band
    place, height = index - first_row * column_tiles, tl.minimum(row_tiles - first_row, band)
    return first_row + place % height, place // height


@triton.jit
def row_tile(offsets: tl.tensor, experts: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's expert, its first row, the end of the expert's rows, and its column tile.

    Expert e's row tiles are numbered from `offsets[e] // ROWS + e`. That leaves room for a partial last tile, with no
    sum over the experts before it. A program that is left over gets no rows.
    """
    number, expert = tl.program_id(0) // column_tiles, -1
    for first in range(0, experts, _EXPERTS):
        e = first + tl.arange(0, _EXPERTS)
        reached = tl.load(offsets + e, e < experts, other=0) // ROWS + e <= number
        expert += tl.sum((reached & (e < experts)).to(tl.int32))
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    index, row_tiles = tl.program_id(0) - (start // ROWS + expert) * column_tiles, tl.cdiv(end - start, ROWS)
    row, column = banded(index % tl.maximum(row_tiles * column_tiles, 1), tl.maximum(row_tiles, 1), column_tiles)
    return expert, tl.where(index < row_tiles * column_tiles, start + row * ROWS, end), end, column
