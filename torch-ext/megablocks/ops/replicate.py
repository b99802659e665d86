"""Repeats each value over its bin. The sums over bins are its transpose, so each is the other's backward."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._checks import COMPUTE_DTYPES, INTEGER_DTYPES, check_int, check_local, check_tensor
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ._limits import MAX_COUNT, check_count, checked_bins

__all__ = ["replicate"]


def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    """[B, num_outputs] from `x` [B, E], with `out[b, bins[e - 1]:bins[e]] = x[b, e]` and zeros after the last bin."""
    check_tensor("x", x, shape=("B", "E"))
    check_local("x", x)
    if x.is_complex():
        raise ValueError(f"x: expected a real dtype, got {x.dtype}")
    bins = checked_bins("bins", bins, x.shape[1], x.device)
    check_count("x", "elements", x.numel())
    check_int("num_outputs", num_outputs, 0, MAX_COUNT)
    return _replicate(x, bins, num_outputs)


def _sum_over_bins(grad: Tensor, bins: Tensor) -> Tensor:
    check_tensor("grad", grad, shape=("B", "n"), dtypes=COMPUTE_DTYPES + INTEGER_DTYPES)
    bins = checked_bins("bins", bins, "E", grad.device)
    check_count("grad", "columns", grad.shape[1])
    check_count("out", "elements", grad.shape[0] * bins.shape[0])
    return _bin_sums(grad, bins)


@custom_op(add_op_namespace_prefix("replicate"), mutates_args=())
def _replicate(x: Tensor, bins: Tensor, columns: int) -> Tensor:
    return dispatch.implementation("primitives", x.device).replicate(x, bins, columns)


@_replicate.register_fake
def _(x: Tensor, bins: Tensor, columns: int) -> Tensor:
    return x.new_empty(x.shape[0], columns)


@custom_op(add_op_namespace_prefix("bin_sums"), mutates_args=())
def _bin_sums(x: Tensor, bins: Tensor) -> Tensor:
    return dispatch.implementation("primitives", x.device).bin_sums(x, bins)


@_bin_sums.register_fake
def _(x: Tensor, bins: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], bins.shape[0])


def _save_bins(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.columns = inputs[0].shape[1]


def _replicate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _bin_sums(grad, *ctx.saved_tensors), None, None


def _bin_sums_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _replicate(grad, *ctx.saved_tensors, ctx.columns), None


_replicate.register_autograd(_replicate_backward, setup_context=_save_bins)
_bin_sums.register_autograd(_bin_sums_backward, setup_context=_save_bins)
