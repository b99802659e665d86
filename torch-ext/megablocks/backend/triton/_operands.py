"""How the grouped GEMMs load their operands: the argument that the host passes, beside the load of one tile.

An operand is `strided`, packed, or a tensor descriptor, which gives zeros outside the tensor. Descriptors are made on
the host, so they need no allocator, and each is an argument of its own, since Triton finds none in a tuple.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from ..formats import PackedWeight, Transposed
from ._packed import load_packed, load_scales, packed_operand
from ._plans import Tiles
from ._tiles import expert_matrix, strided, tile, transposed


def _describable(tensor: Tensor, tiles: Tiles) -> bool:
    """Only aligned operands get tiles with descriptors."""
    strides = tensor.stride()
    return tiles.descriptors and strides[-1] == 1 and min(strides[:-1]) > 1 and tensor.numel() > 0


def rows_operand(x: Tensor, gather: Tensor | None, parts: int, tiles: Tiles) -> Any:
    """For `load_rows`. A descriptor has a matrix for each weight, so that no step reads the other's columns."""
    if gather is not None or not _describable(x, tiles):
        return strided(x)
    inner = x.shape[1] // parts
    return TensorDescriptor(x, [parts, x.shape[0], inner], [inner, x.stride(0), 1], [1, tiles.rows, tiles.step])


@triton.jit
def load_rows(
    x: tl.tuple, rows: tl.tuple, PART: tl.constexpr, first: tl.tensor, inner: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """[rows, step], from column `first` of a part. Rows past the group's end hold anything, and are never stored."""
    start, sources, in_group = rows
    if isinstance(x, tl.tensor_descriptor):
        values = x.load([PART, start, first]).reshape(PLAN.rows, PLAN.step)
    else:
        k = tl.arange(0, PLAN.step)
        pointers = tile(x, sources, k, PLAN.vector) + _stepped(PART * inner + first, x[2], PLAN.vector)
        values = tl.load(pointers, in_group[:, None] & (k < inner - first)[None, :], other=0)
    return values


def weight_operands(weights: Sequence[Any], columns: int, tiles: Tiles) -> tuple[str, list[Any]]:
    """FORM and the arguments for `load_weights`, in tiles of `columns`."""
    if isinstance(weights[0], PackedWeight):
        return "PACKED", [packed_operand(weight) for weight in weights]
    if isinstance(weights[0], Transposed):
        return "PACKED_TRANSPOSED", [packed_operand(view.weight) for view in weights]
    if all(_describable(weight, tiles) for weight in weights):
        return "ROW_MAJOR", [TensorDescriptor.from_tensor(weight, [1, columns, tiles.step]) for weight in weights]
    if tiles.descriptors and all(_describable(weight.mT, tiles) for weight in weights):
        return "COLUMN_MAJOR", [TensorDescriptor.from_tensor(weight.mT, [1, tiles.step, columns]) for weight in weights]
    return "STRIDED", [strided(weight) for weight in weights]


def extra_operand(extra: tuple[Tensor, Tensor] | None) -> tuple[Any, ...] | None:
    """The thin rows, the thin weights and their rank, in one tuple: Triton loses a constant in a nested one."""
    return None if extra is None else (extra[0], *extra[0].stride(), extra[1], *extra[1].stride(), extra[0].shape[1])


@triton.jit
def weight_scales(
    weight: tl.tuple, expert: tl.tensor, corner: tl.tuple, COLUMNS: tl.constexpr, FORM: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """What `load_weights` needs beside a packed weight."""
    first, column = corner
    if FORM == "PACKED":
        scales = load_scales(weight, expert, (column, first), COLUMNS, PLAN.step, PLAN.format)
    elif FORM == "PACKED_TRANSPOSED":
        scales = load_scales(weight, expert, (first, column), PLAN.step, COLUMNS, PLAN.format)
    else:
        scales = tl.zeros([1], tl.float32)
    return scales


@triton.jit
def load_weights(
    weight: tl.tuple,
    scales: tl.tensor,
    expert: tl.tensor,
    corner: tl.tuple,
    ends: tl.tuple,
    COLUMNS: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """[step, COLUMNS] of `weight[expert].T`, from `corner`. It is finite outside the weight, which reaches `ends`."""
    first, column = corner
    if FORM == "ROW_MAJOR":
        values = weight.load([expert, column, first]).reshape(COLUMNS, PLAN.step).T
    elif FORM == "COLUMN_MAJOR":
        values = weight.load([expert, first, column]).reshape(PLAN.step, COLUMNS)
    elif FORM == "PACKED":
        values = load_packed(weight, scales, expert, (column, first), COLUMNS, PLAN.step, PLAN).T
    elif FORM == "PACKED_TRANSPOSED":
        values = load_packed(weight, scales, expert, (first, column), PLAN.step, COLUMNS, PLAN)
    else:
        matrix = transposed(expert_matrix(weight, expert, PLAN.vector))
        k, n = tl.arange(0, PLAN.step), column + tl.arange(0, COLUMNS)
        pointers = tile(matrix, k, n, PLAN.vector) + _stepped(first, matrix[1], PLAN.vector)
        values = tl.load(pointers, (k < ends[0] - first)[:, None] & (n < ends[1])[None, :], other=0)
    return values


def group_operand(x: Tensor, gather: Tensor | None, columns: int, tiles: Tiles) -> Any:
    """For `load_group`, in tiles of `columns`. A ragged descriptor takes a group's bounds with each load."""
    if gather is not None or not _describable(x, tiles) or x.shape[0] > 2**30:
        return strided(x)
    return create_ragged_descriptor(x, [tiles.step, columns])


@triton.jit
def load_group(
    x: tl.tuple,
    group: tl.tuple,
    first: tl.tensor,
    sources: tl.tensor,
    columns: tl.tuple,
    TRANSPOSED: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """A step's rows from row `first` of the group, or else the rows `sources`. Past the group's end it has zeros.

    The tile is [step, columns], or [rows, step] if TRANSPOSED.
    """
    start, size = group
    column, width = columns
    if isinstance(x, tl.tensor_descriptor):
        values = load_ragged(x, start, size, [first, column])
        if TRANSPOSED:
            values = values.T
    else:
        k, n = tl.arange(0, PLAN.step), column + tl.arange(0, PLAN.rows if TRANSPOSED else PLAN.columns)
        if sources is None:
            rows, offset = k, _stepped(start + first, x[1], PLAN.vector)
        else:
            rows, offset = sources, 0
        if TRANSPOSED:
            pointers, inside = tile(transposed(x), n, rows, PLAN.vector), (n < width)[:, None] & (k < size - first)
        else:
            pointers, inside = tile(x, rows, n, PLAN.vector), (k < size - first)[:, None] & (n < width)
        values = tl.load(pointers + offset, inside, other=0)
    return values


@triton.jit
def _stepped(count: tl.tensor, stride: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """What a step adds to a tile's pointers. As one number, it leaves their products outside the loop."""
    return tl.multiple_of(tl.cast(count, tl.int64) * stride, VECTOR)
