"""The operators under `gmm`: one that returns its product and is differentiable, and one that overwrites `c`."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from .._autocast import autocast, autocast_dtype
from .._checks import COMPUTE_DTYPES, check_tensor, checked_integers, readable
from .._custom_op import custom_op
from .._flops import register_flops
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..backend.groups import checked_sizes
from ..functional._expert_checks import MAX_EXPERTS, MAX_SLOTS


def checked_operands(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> tuple[Tensor, Tensor]:
    """`a` and `b`, cast as autocast asks."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and autocast_dtype(a.device) is not None:
        a, b = autocast(a), autocast(b)
    _check(a, b, batch_sizes, trans_a, trans_b)
    return a, b


def _check(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> None:
    if trans_a and trans_b:
        raise ValueError("trans_a, trans_b: expected at most one of them, got both")
    check_tensor("a", a, shape=("M", "I"), dtypes=COMPUTE_DTYPES)
    checked_integers("batch_sizes", batch_sizes, shape=("G",))
    (rows, inner), groups = a.shape, batch_sizes.shape[0]
    if not 0 < groups <= MAX_EXPERTS:
        raise ValueError(f"batch_sizes: expected 1 to {MAX_EXPERTS} groups, got {groups}")
    if batch_sizes.is_meta and not a.is_meta:
        raise ValueError(f"batch_sizes: expected a tensor on the CPU or on {a.device}, got one on meta")
    if rows > MAX_SLOTS:
        raise ValueError(f"a: expected at most {MAX_SLOTS} rows, got {rows}")
    shape = (rows, "O") if trans_a else (groups, "O", inner) if trans_b else (groups, inner, "O")
    check_tensor("b", b, shape=shape, dtypes=(a.dtype,), device=a.device)


def _product_shape(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> tuple[int, ...]:
    return (batch_sizes.shape[0], a.shape[1], b.shape[1]) if trans_a else (a.shape[0], b.shape[1 if trans_b else 2])


def _multiply(a: Tensor, b: Tensor, out: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    """Fills and returns `out`, which is contiguous."""
    offsets = _offsets(batch_sizes, a, None if trans_a else out)
    a, products = _with_dense_rows(a), dispatch.implementation("grouped_gemm", a.device)
    if trans_a:
        b = _with_dense_rows(b)
        products.weight_grad_matmul(a, b, offsets, [out])
    else:
        weight = b if trans_b else b.mT
        products.matmul(a, [weight], offsets, out)
    return out


def _offsets(batch_sizes: Tensor, a: Tensor, out: Tensor | None) -> Tensor:
    """Zeroes the spare rows of `out` on the way."""
    rows, device = a.shape[0], a.device
    backend = dispatch.implementation("group_offsets", device)
    if not (batch_sizes.is_cpu or a.is_cpu):
        return backend.group_offsets(readable(batch_sizes).to(device), rows, out)
    offsets = [0, *itertools.accumulate(checked_sizes("batch_sizes", batch_sizes, rows))]
    if out is not None and offsets[-1] < rows:
        out[offsets[-1] :].zero_()
    return backend.send_offsets(offsets, device)


def _with_dense_rows(matrix: Tensor) -> Tensor:
    """A copy costs less than leaving the fastest kernel."""
    return matrix if matrix.stride(1) == 1 and matrix.stride(0) > 0 else matrix.contiguous()


@custom_op(add_op_namespace_prefix("grouped_product"), mutates_args=())
def grouped_product(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    out = a.new_empty(_product_shape(a, b, batch_sizes, trans_a, trans_b))
    return _multiply(a, b, out, batch_sizes, trans_a, trans_b)


@grouped_product.register_fake
def _(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    return a.new_empty(_product_shape(a, b, batch_sizes, trans_a, trans_b))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, batch_sizes, ctx.trans_a, ctx.trans_b = inputs
    want_a, want_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if want_b else None, b if want_a else None, batch_sizes)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is a grouped product itself, so higher derivatives work too."""
    a, b, sizes = ctx.saved_tensors
    if ctx.trans_a:
        products = (b, grad, sizes, False, True), (a, grad, sizes, False, False)
    else:
        grad = _with_dense_rows(grad)
        left, right = (grad, a) if ctx.trans_b else (a, grad)
        products = (grad, b, sizes, False, not ctx.trans_b), (left, right, sizes, True, False)
    grads = (grouped_product(*product) if wanted else None for product, wanted in zip(products, ctx.needs_input_grad))
    return (*grads, None, None, None)


grouped_product.register_autograd(_backward, setup_context=_save)


@custom_op(add_op_namespace_prefix("gmm"), mutates_args=("c",))
def grouped_product_into(a: Tensor, b: Tensor, c: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> None:
    """Public as `_ops.ops.gmm`, so it checks its own arguments."""
    _check_into(a, b, c, batch_sizes, trans_a, trans_b)
    overlaps = c.untyped_storage().data_ptr() in (a.untyped_storage().data_ptr(), b.untyped_storage().data_ptr())
    if c.is_contiguous() and c.dtype == a.dtype and not overlaps:
        _multiply(a, b, c, batch_sizes, trans_a, trans_b)
    else:
        c.copy_(_multiply(a, b, a.new_empty(c.shape), batch_sizes, trans_a, trans_b))


@grouped_product_into.register_fake
def _check_into(a: Tensor, b: Tensor, c: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool) -> None:
    _check(a, b, batch_sizes, trans_a, trans_b)
    shape = _product_shape(a, b, batch_sizes, trans_a, trans_b)
    check_tensor("c", c, shape=shape, dtypes=COMPUTE_DTYPES, device=a.device)


def _flops(a: Tensor, b: Tensor, *rest: Any) -> int:
    """Spare rows count too, so that the sizes need not be read."""
    trans_a, trans_b = rest[-2:]
    return 2 * a.numel() * b.shape[1 if trans_a or trans_b else 2]


register_flops(grouped_product, _flops)
register_flops(grouped_product_into, _flops)
