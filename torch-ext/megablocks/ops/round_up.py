"""Rounds counts up to whole blocks."""

import torch
from torch import Tensor

from .._checks import check_int, checked_integers
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ._limits import MAX_COUNT

__all__ = ["round_up"]


def round_up(x: Tensor, value: int) -> Tensor:
    """int32: each element of `x` rounded up to a multiple of `value`.

    A result outside int32 raises `ValueError`. On CUDA, where that would take a wait, it fails a device-side assertion.
    """
    x = checked_integers("x", x)
    check_int("value", value, 1, MAX_COUNT)
    return _round_up(x, value)


@custom_op(add_op_namespace_prefix("round_up"), mutates_args=())
def _round_up(x: Tensor, value: int) -> Tensor:
    wide = x.long().contiguous()
    wide = wide - wide.remainder(-value)  # if even this wraps, it lands far outside int32
    rounded = wide.int()
    fits = rounded == wide
    expected = f"x: expected multiples of {value} that int32 can hold"
    if x.is_cuda:
        torch._assert_async(fits.all(), expected)  # torch has no public assertion that does not wait
    elif not fits.all():
        raise ValueError(f"{expected}, got {x[~fits][0].item()} to round up")
    return rounded


@_round_up.register_fake
def _(x: Tensor, value: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int32)
