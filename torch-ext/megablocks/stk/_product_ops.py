"""The two operators under `sdd`, `dsd` and `dds`. The gradients of each are more of the same two.

Both end in the six index tensors of a `Matrix`, the last three of which may be None.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._custom_op import custom_op
from .._flops import register_flops
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from . import _topology


@custom_op(add_op_namespace_prefix("stk_sdd"), mutates_args=())
def sdd(
    a: Tensor,
    b: Tensor,
    blocking: int,
    row_indices: Tensor,
    column_indices: Tensor,
    offsets: Tensor,
    column_indices_t: Tensor | None,
    offsets_t: Tensor | None,
    block_offsets_t: Tensor | None,
) -> Tensor:
    """The blocks [n, b, b] of `a @ b`."""
    if not row_indices.numel() or not a.numel() or not b.numel():
        return a.new_zeros(len(row_indices), blocking, blocking)
    with torch.autocast(a.device.type, enabled=False):
        return dispatch.implementation("block_matmul", a.device).sdd(a, b, row_indices, column_indices, blocking)


@sdd.register_fake
def _(a: Tensor, b: Tensor, blocking: int, row_indices: Tensor, *indices: Any) -> Tensor:
    return a.new_empty(row_indices.shape[0], blocking, blocking)


@custom_op(add_op_namespace_prefix("stk_dsd"), mutates_args=())
def dsd(
    data: Tensor,
    dense: Tensor,
    rows: int,
    transposed: bool,
    column_major: bool,
    row_indices: Tensor,
    column_indices: Tensor,
    offsets: Tensor,
    column_indices_t: Tensor | None,
    offsets_t: Tensor | None,
    block_offsets_t: Tensor | None,
) -> Tensor:
    """[rows, N]: the sparse matrix, or its transpose, times `dense`. `column_major` chooses the result's strides."""
    out = _empty_product(dense, rows, column_major)
    if not data.numel() or not dense.numel() or not rows:
        return out.zero_()
    if transposed and (column_indices_t is None or offsets_t is None or block_offsets_t is None):
        by_column = _topology.transpose(row_indices, column_indices, rows // data.shape[1])
        column_indices_t, offsets_t, block_offsets_t = by_column
    sparse = (
        (data.mT, offsets_t, column_indices_t, block_offsets_t) if transposed else (data, offsets, column_indices, None)
    )
    with torch.autocast(dense.device.type, enabled=False):
        dispatch.implementation("block_matmul", dense.device).dsd(*sparse, dense, out)
    return out


@dsd.register_fake
def _(data: Tensor, dense: Tensor, rows: int, transposed: bool, column_major: bool, *indices: Any) -> Tensor:
    return _empty_product(dense, rows, column_major)


def _empty_product(dense: Tensor, rows: int, column_major: bool) -> Tensor:
    columns = dense.shape[1]
    return dense.new_empty_strided((rows, columns), (1, rows) if column_major else (columns, 1))


def _is_column_major(matrix: Tensor) -> bool:
    """A gradient takes its tensor's order, so that autograd adopts it without a copy."""
    return bool(matrix.stride(0) == 1 and matrix.stride(1) != 1)


def _save_sdd(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, *indices = inputs
    ctx.save_for_backward(a, b, *indices)


def _sdd_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *indices = ctx.saved_tensors
    want_a, want_b = ctx.needs_input_grad[:2]
    grad_a = dsd(grad, b.T, a.shape[0], False, _is_column_major(a), *indices) if want_a else None
    grad_b = dsd(grad, a, b.shape[1], True, _is_column_major(b.T), *indices).T if want_b else None
    return (grad_a, grad_b, *(None,) * 7)


def _save_dsd(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, dense, _, ctx.transposed, _, *indices = inputs
    ctx.save_for_backward(data, dense, *indices)


def _dsd_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, dense, *indices = ctx.saved_tensors
    want_data, want_dense = ctx.needs_input_grad[:2]
    left, right = (dense, grad) if ctx.transposed else (grad, dense)
    grad_data = sdd(left, right.T, data.shape[1], *indices) if want_data else None
    order = (not ctx.transposed, _is_column_major(dense))
    grad_dense = dsd(data, grad, dense.shape[0], *order, *indices) if want_dense else None
    return (grad_data, grad_dense, *(None,) * 9)


sdd.register_autograd(_sdd_backward, setup_context=_save_sdd)
dsd.register_autograd(_dsd_backward, setup_context=_save_dsd)
register_flops(sdd, lambda a, b, blocking, row_indices, *_: 2 * row_indices.shape[0] * blocking**2 * a.shape[1])
register_flops(dsd, lambda data, dense, *_: 2 * data.numel() * dense.shape[1])
