"""The differentiable operators under the block-sparse functions. `ids` and `cells` are those of _layout.py."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._custom_op import custom_op
from .._flops import register_flops
from .._ops import add_op_namespace_prefix
from .._transforms import has_fakes
from ..backend import dispatch
from ..backend._permute_ops import scatter_rows
from ..backend.reference.block_copy import places_of_copies
from ._layout import start_check


@custom_op(add_op_namespace_prefix("take_blocks"), mutates_args=())
def take_blocks(x: Tensor, sources: Tensor, targets: Tensor, fill: Tensor | None, side: int) -> Tensor:
    """Each block of the result is the one of `x` that `sources` names, or `fill`, or zero.

    `targets`, on the grid of `x`, is the inverse map. The gradient goes back along it.
    """
    if not x.numel() or not sources.numel():
        out = _empty_grid(x, sources, side)
        return out.zero_() if fill is None else out.copy_(fill)
    return dispatch.implementation("block_copy", x.device).take_blocks(x, sources, fill, side)


@take_blocks.register_fake
def _(x: Tensor, sources: Tensor, targets: Tensor, fill: Tensor | None, side: int) -> Tensor:
    return _empty_grid(x, sources, side)


def _empty_grid(x: Tensor, sources: Tensor, side: int) -> Tensor:
    return x.new_empty(sources.shape[0], sources.shape[1] * side, sources.shape[2] * side)


def _save_take(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, sources, targets, _, ctx.side = inputs
    ctx.save_for_backward(sources, targets)


def _take_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sources, targets = ctx.saved_tensors
    return take_blocks(grad, targets, sources, None, ctx.side), None, None, None, None


@custom_op(add_op_namespace_prefix("repeat_matrices"), mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def repeat_matrices(x: Tensor, layout: Tensor, repeats: int) -> tuple[Tensor, Tensor]:
    """Each matrix's run of blocks `repeats` times, and where the runs of `x` end. The copy runs during the check."""
    present = layout.bool()
    ends = present.sum((1, 2), dtype=torch.int32).cumsum(0, dtype=torch.int32)
    finish_check = start_check("sparsity_layout", layout, present, ends, len(x))
    out = x.new_empty(len(x) * repeats, *x.shape[1:])
    if out.numel() and len(ends):
        dispatch.implementation("block_copy", x.device).repeat_runs(x.contiguous(), ends, out)
    finish_check()
    return out, ends


@repeat_matrices.register_fake
def _(x: Tensor, layout: Tensor, repeats: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0] * repeats, *x.shape[1:]), x.new_empty(layout.shape[0], dtype=torch.int32)


def _save_repeat(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.shape, ctx.repeats = inputs[0].shape, inputs[2]


def _repeat_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    copies = places_of_copies(ctx.saved_tensors[0], ctx.shape[0], ctx.repeats)
    return scatter_rows(grad.flatten(1), None, copies, None).view(ctx.shape), None, None


@custom_op(add_op_namespace_prefix("block_matmul"), mutates_args=())
def block_matmul(
    x: Tensor, y: Tensor, x_ids: Tensor, x_cells: Tensor, y_ids: Tensor, y_cells: Tensor, ids: Tensor, cells: Tensor
) -> Tensor:
    """The blocks of `x @ y` at `cells`. A gradient is the same product, at the cells of its operand."""
    if not x.numel() or not y.numel() or not cells.numel():
        return x.new_zeros(len(cells), *x.shape[1:])
    with torch.autocast(x.device.type, enabled=False):
        return dispatch.implementation("block_matmul", x.device).sss(x, x_ids, y, y_ids, cells)


@block_matmul.register_fake
def _(x: Tensor, y: Tensor, *indices: Tensor) -> Tensor:
    return x.new_empty(indices[-1].shape[0], *x.shape[1:])


def _matmul_flops(x: Tensor, y: Tensor, *indices: Tensor) -> int:
    """Counts the pairs of blocks that meet, for which the host waits. Without data, it counts all that could."""
    x_ids, _, y_ids, _, _, cells = indices
    if x.is_meta or has_fakes(x):
        pairs = cells.shape[0] * x_ids.shape[2]
    else:
        pairs = int(((x_ids >= 0).cpu().double() @ (y_ids >= 0).cpu().double()).flatten()[cells.cpu()].sum())
    return 2 * pairs * x.shape[1] ** 3


def _save_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y, x_ids, x_cells, y_ids, y_cells, ids, cells = ctx.saved_tensors
    want_x, want_y = ctx.needs_input_grad[:2]
    grad_x = block_matmul(grad, y.mT, ids, cells, *_transposed(y_ids, y_cells), x_ids, x_cells) if want_x else None
    grad_y = block_matmul(x.mT, grad, *_transposed(x_ids, x_cells), ids, cells, y_ids, y_cells) if want_y else None
    return (grad_x, grad_y, *(None,) * 6)


def _transposed(ids: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the transposed matrices, with every block left in its place.

    Only a second derivative reads the cells, and it is recorded only in grad mode.
    """
    if torch.is_grad_enabled():
        _, rows, columns = ids.shape
        inner = cells % (rows * columns)
        cells = cells - inner + inner % columns * rows + inner // columns
    return ids.mT, cells


@custom_op(add_op_namespace_prefix("block_softmax"), mutates_args=())
def block_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    """Block row r has the blocks from `offsets[r]` to `offsets[r + 1]`."""
    if not x.numel():
        return x.new_empty(x.shape)
    return dispatch.implementation("block_softmax", x.device).softmax(x.contiguous(), offsets)


@custom_op(add_op_namespace_prefix("block_softmax_backward"), mutates_args=())
def block_softmax_backward(grad: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if not y.numel():
        return y.new_empty(y.shape)
    kernels = dispatch.implementation("block_softmax", y.device)
    return kernels.softmax_backward(grad.contiguous(), y.contiguous(), offsets)


@block_softmax.register_fake
@block_softmax_backward.register_fake
def _(first: Tensor, *others: Tensor) -> Tensor:
    return first.new_empty(first.shape)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return block_softmax_backward(grad, *ctx.saved_tensors), None


take_blocks.register_autograd(_take_backward, setup_context=_save_take)
repeat_matrices.register_autograd(_repeat_backward, setup_context=_save_repeat)
block_matmul.register_autograd(_matmul_backward, setup_context=_save_matmul)
block_softmax.register_autograd(_softmax_backward, setup_context=_save_softmax)
register_flops(block_matmul, _matmul_flops)
