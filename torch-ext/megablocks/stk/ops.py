"""Products, elementwise operations and conversions. Any object with a `Matrix`'s fields serves as one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._autocast import autocast
from .._checks import COMPUTE_DTYPES, check_int, check_tensor, checked_integers
from . import _product_ops, _topology
from .matrix import Matrix, _as_matrix

__all__ = ["dds", "dsd", "mul", "ones_like", "row_indices", "sdd", "sum", "to_dense", "to_sparse"]


def sdd(a: Tensor, b: Tensor, topo: Matrix) -> Matrix:
    """`a @ b` at the blocks of `topo`, whose data is not read."""
    topo = _two_dimensional("topo", topo)
    if not topo.is_contiguous():
        raise ValueError("topo: expected a contiguous matrix, got a transposed one")
    rows, columns = topo.shape
    a = _dense("a", a, (rows, "K"), topo)
    b = _dense("b", b, (a.shape[1], columns), topo)
    check_tensor("b", b, dtypes=(a.dtype,))
    return topo._with_data(_product_ops.sdd(a, b, topo.blocking, *_indices(topo)))


def dsd(a: Matrix, b: Tensor) -> Tensor:
    """The dense product `a @ b`."""
    a = _two_dimensional("a", a)
    b = _dense("b", b, (a.shape[1], "N"), a)
    return _product_ops.dsd(_blocks("a", a, b), b, a.shape[0], not a.is_contiguous(), False, *_indices(a))


def dds(a: Tensor, b: Matrix) -> Tensor:
    """The dense product `a @ b`."""
    b = _two_dimensional("b", b)
    a = _dense("a", a, ("M", b.shape[0]), b)
    # The transpose of b.T @ a.T, which is written column by column so that the result is contiguous.
    return _product_ops.dsd(_blocks("b", b, a), a.T, b.shape[1], b.is_contiguous(), True, *_indices(b)).T


def mul(a: Matrix, b: Matrix) -> Matrix:
    """The elementwise product. Unless the two share their index tensors, the host waits to compare them."""
    a, b = _as_matrix("a", a), _as_matrix("b", b)
    if a.shape != b.shape or a.is_contiguous() != b.is_contiguous():
        raise ValueError(f"b: expected the size and orientation of a, {a}, got {b}")
    check_tensor("b.data", b.data, shape=a.data.shape, device=a.device)
    for ours, theirs in ((a.row_indices, b.row_indices), (a.column_indices, b.column_indices)):
        if ours is not theirs and (ours != theirs).any():
            raise ValueError("b: expected the topology of a, got blocks in other places")
    return a._with_data(a.data * b.data)


def sum(x: Matrix) -> Tensor:
    """The sum of all elements."""
    return _as_matrix("x", x).data.sum()


def ones_like(x: Matrix) -> Matrix:
    """Ones at the blocks of `x`."""
    x = _as_matrix("x", x)
    return x._with_data(torch.ones_like(x.data, device=x.offsets.device))


def to_dense(x: Matrix) -> Tensor:
    """Zero outside the blocks. Differentiable."""
    x = _as_matrix("x", x)
    check_tensor("x.data", x.data, device=x.offsets.device)
    (block_rows, block_columns), rows, columns = x._grid(), x.row_indices.long(), x.column_indices.long()
    data, side = x.data, x.blocking
    if not x.is_contiguous():
        block_rows, block_columns, rows, columns, data = block_columns, block_rows, columns, rows, data.mT
    out = data.new_zeros(block_rows, side, block_columns, side)
    out.transpose(1, 2)[rows, columns] = data
    return out.view(x.shape)


def to_sparse(x: Tensor, blocking: int = 1) -> Matrix:
    """Keeps the blocks that hold a nonzero or NaN. Differentiable. The host waits for their number."""
    check_tensor("x", x)
    check_int("blocking", blocking, 1)
    if x.dim() < 2 or math.prod(x.shape[:-1]) % blocking or x.shape[-1] % blocking:
        raise ValueError(f"x: expected rows and columns in multiples of {blocking}, got shape {list(x.shape)}")
    grid = x.reshape(math.prod(x.shape[:-1]) // blocking, blocking, x.shape[-1] // blocking, blocking)
    rows, columns = torch.where((grid != 0).any(dim=(1, 3)))
    offsets = _topology.offsets_of(rows, grid.shape[0])
    return Matrix(x.shape, grid[rows, :, columns].contiguous(), rows.short(), columns.short(), offsets)


def row_indices(shape: Sequence[int], data: Tensor, offsets: Tensor, column_indices: Tensor) -> Tensor:
    """Each block's block row, in the dtype of `column_indices`. `shape` and `data` are not read."""
    offsets = checked_integers("offsets", offsets, shape=("rows / b + 1",))
    checked_integers("column_indices", column_indices, shape=("n",), device=offsets.device)
    dtype, block_rows = column_indices.dtype, offsets.shape[0] - 1
    if block_rows > torch.iinfo(dtype).max:
        raise ValueError(f"offsets: expected at most {torch.iinfo(dtype).max} block rows for {dtype}, got {block_rows}")
    return _topology.rows_of(offsets, column_indices.shape[0]).to(dtype)


def _two_dimensional(name: str, value: Matrix) -> Matrix:
    matrix = _as_matrix(name, value)
    if matrix.dim() != 2:
        raise ValueError(f"{name}: expected a matrix of 2 dimensions, got shape {list(matrix.shape)}")
    return matrix


def _dense(name: str, value: Tensor, shape: Sequence[int | str], sparse: Matrix) -> Tensor:
    check_tensor(name, value, shape=shape, dtypes=COMPUTE_DTYPES, device=sparse.offsets.device)
    return autocast(value)


def _blocks(name: str, sparse: Matrix, dense: Tensor) -> Tensor:
    data = autocast(sparse.data)
    check_tensor(f"{name}.data", data, dtypes=(dense.dtype,), device=dense.device)
    return data


def _indices(matrix: Matrix) -> list[Tensor | None]:
    return [index if isinstance(index, Tensor) else None for index in matrix._by_row + matrix._by_column]
