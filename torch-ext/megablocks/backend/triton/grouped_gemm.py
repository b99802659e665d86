"""The grouped GEMMs for any GPU, float dtype, size and strides. reference/grouped_gemm.py has the contract.

There are two kernels, with one program for each tile of the result. They gather as they load, and leave the
activation to _activation.py, so that they compile once for all functions and gate forms.
`offsets` may also be a slice, for some of the experts: no row outside their groups is written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation
from ._activation import activate, activate_backward
from ._precision import dot_precision, wide
from ._tiles import expert_matrix, source_rows, strided, tile, transposed, vector_length, whole_vectors
from .group_sums import group_sums

_BAND = tl.constexpr(16)


@triton.jit
def _banded(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Tile `index` of a result that is swept in bands of rows, so that programs running together share the L2 cache."""
    first_row = index // (_BAND * column_tiles) * _BAND
    place, height = index - first_row * column_tiles, tl.minimum(row_tiles - first_row, _BAND)
    return first_row + place % height, place // height


@triton.jit
def _row_tile(offsets: tl.tensor, experts: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The expert of row tile `index`, the tile's first row, and the end of the expert's rows.

    Expert e's tiles are numbered from `offsets[e] // TILE + e`. That leaves room for a partial last tile, with no
    sum over the experts before it. Where it needs none, the tile begins at or past the end.
    """
    index += tl.load(offsets) // TILE
    low, high = 0, experts
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(offsets + middle) // TILE + middle <= index
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start = tl.load(offsets + low)
    return low, start + (index - low - start // TILE) * TILE, tl.load(offsets + low + 1)


@triton.jit(do_not_specialize=["experts", "row_tiles", "inner", "outer"], do_not_specialize_on_alignment=["offsets"])
def _matmul(
    x: tl.tuple,
    gather: tl.tensor,
    weights: tl.tuple,
    bias: tl.tuple,
    row_weights: tl.tensor,
    offsets: tl.tensor,
    out: tl.tuple,
    experts: tl.tensor,
    row_tiles: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    inner, outer = whole_vectors(inner, VECTOR), whole_vectors(outer, VECTOR)
    row_tile, column_tile = _banded(tl.program_id(0), row_tiles, tl.cdiv(outer, TILE))
    expert, start, end = _row_tile(offsets, experts, row_tile, TILE)
    if start >= end:
        return
    m, n = start + tl.arange(0, TILE), column_tile * TILE + tl.arange(0, TILE)
    rows = source_rows(gather, m, end)

    total = tl.zeros([TILE, TILE], WIDE)
    for part in tl.static_range(len(weights)):
        weight = transposed(expert_matrix(weights[part], expert, VECTOR))
        for first in range(0, inner, STEP):
            k = first + tl.arange(0, STEP)
            a = tl.load(tile(x, rows, part * inner + k, VECTOR), (m < end)[:, None] & (k < inner)[None, :], other=0)
            b = tl.load(tile(weight, k, n, VECTOR), (k < inner)[:, None] & (n < outer)[None, :], other=0)
            total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=WIDE)
    if bias is not None:
        total += tl.load(tile(bias, expert[None], n, 1), (n < outer)[None, :]).to(WIDE)
    if row_weights is not None:
        total *= tl.load(row_weights + m, m < end)[:, None]
    tl.store(tile(out, m, n, VECTOR), total, (m < end)[:, None] & (n < outer)[None, :])


@triton.jit(do_not_specialize=["x_columns", "y_columns"])
def _weight_grad(
    x: tl.tuple,
    gather: tl.tensor,
    y: tl.tuple,
    offsets: tl.tensor,
    out: tl.tuple,
    x_columns: tl.tensor,
    y_columns: tl.tensor,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    x_columns, y_columns = whole_vectors(x_columns, VECTOR), whole_vectors(y_columns, VECTOR)
    row_tiles, column_tiles = tl.cdiv(x_columns, TILE), tl.cdiv(y_columns, TILE)
    expert = tl.program_id(0) // (row_tiles * column_tiles)
    row_tile, column_tile = _banded(tl.program_id(0) % (row_tiles * column_tiles), row_tiles, column_tiles)
    m, n = row_tile * TILE + tl.arange(0, TILE), column_tile * TILE + tl.arange(0, TILE)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    rows = source_rows(gather, start + tl.arange(0, STEP), end)

    total = tl.zeros([TILE, TILE], WIDE)
    for first in range(start, end, STEP):
        k = first + tl.arange(0, STEP)
        a = tl.load(tile(transposed(x), m, rows, VECTOR), (m < x_columns)[:, None] & (k < end)[None, :], other=0)
        b = tl.load(tile(y, k, n, VECTOR), (k < end)[:, None] & (n < y_columns)[None, :], other=0)
        # Read a step ahead. Tiles that depend on a load of the same step would get half the pipeline's stages.
        rows = source_rows(gather, k + STEP, end)
        total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=WIDE)
    inside = (m < x_columns)[:, None] & (n < y_columns)[None, :]
    pointers = tile(expert_matrix(out, expert, VECTOR), m, n, VECTOR)
    if ADD:
        total += tl.load(pointers, inside).to(WIDE)
    tl.store(pointers, total, inside)


def matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> None:
    (experts, outer, inner), config = weights[0].shape, _config(x, out, *weights)
    row_tiles = len(out) // config["TILE"] + experts
    with torch.cuda.device_of(x):
        _matmul[(row_tiles * triton.cdiv(outer, config["TILE"]),)](
            *(strided(x), gather, tuple(map(strided, weights)), strided(bias), row_weights, offsets, strided(out)),
            *(experts, row_tiles, inner, outer),
            **config,
        )


def activated_matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    preact: Tensor | None,
    activated: Tensor | None,
    *,
    gather: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
) -> None:
    if preact is None:
        preact = x.new_empty(len(x if gather is None else gather), len(weights) * weights[0].shape[1])
    biases = [None] * len(weights) if bias is None else bias.tensor_split(len(weights), 1)
    for weight, part, part_bias in zip(weights, preact.tensor_split(len(weights), 1), biases):
        matmul(x, [weight], offsets, part, gather=gather, bias=part_bias)
    if activated is not None:
        activate(preact, offsets, activated, activation)


def activation_grad_matmul(
    grad: Tensor,
    weight: Tensor,
    offsets: Tensor,
    preact: Tensor,
    row_weights: Tensor | None,
    *,
    gather: Tensor | None,
    activation: Activation,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_activated = preact.new_empty(len(preact), weight.shape[1])
    matmul(grad, [weight], offsets, grad_activated, gather=gather)
    return activate_backward(grad_activated, preact, offsets, row_weights, activation)


def weight_grad_matmul(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    outs: Sequence[Tensor],
    *,
    gather: Tensor | None = None,
    add: bool = False,
    sum_of: Literal["x", "y"] | None = None,
    row_weights: Tensor | None = None,
) -> Tensor | None:
    for out, part in zip(outs, y.tensor_split(len(outs), 1)):
        (experts, *sides), config = out.shape, _config(x, part, out)
        row_tiles, column_tiles = (triton.cdiv(side, config["TILE"]) for side in sides)
        with torch.cuda.device_of(x):
            _weight_grad[(experts * row_tiles * column_tiles,)](
                strided(x), gather, strided(part), offsets, strided(out), *sides, ADD=add, **config
            )
    if sum_of == "x":
        return group_sums(x, offsets, gather=gather, row_weights=row_weights)
    return group_sums(y, offsets, row_weights=row_weights) if sum_of else None


def _config(*operands: Tensor) -> dict[str, Any]:
    """Three stages of the largest tiles take 96 KB, which every card from Ampere on has, and an H100 twice.

    Loads of single elements, and products without tensor cores, need more registers and so get smaller tiles.
    """
    dtype, vector = operands[0].dtype, vector_length(*operands)
    precision = dot_precision(dtype)
    large = vector > 1 and (dtype.itemsize == 2 or precision == "tf32")
    return {
        "TILE": 128 if large else 64,
        "STEP": 8 * vector if large else 32 if dtype.itemsize == 2 else 16,
        "VECTOR": vector,
        "WIDE": wide(dtype),
        "PRECISION": precision,
        "num_warps": 4,
        "num_stages": 3,
    }
