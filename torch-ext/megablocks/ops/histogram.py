"""Counts of each value."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import check_int, checked_integers
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ._limits import MAX_COUNT, check_count

__all__ = ["histogram"]


def histogram(x: Tensor, max_val: int) -> Tensor:
    """int32 [max_val] from `x` [n], or [B, max_val] from [B, n]. Values outside [0, max_val) are ignored."""
    x = checked_integers("x", x)
    if x.dim() not in (1, 2):
        raise ValueError(f"x: expected shape [n] or [B, n], got {list(x.shape)}")
    for size in x.shape:
        check_count("x", "rows and columns", size)
    check_int("the number of bins", max_val, 0, MAX_COUNT)
    return _count_values(x, max_val)


@custom_op(add_op_namespace_prefix("count_values"), mutates_args=())
def _count_values(x: Tensor, bins: int) -> Tensor:
    return dispatch.implementation("primitives", x.device).histogram(x, bins)


@_count_values.register_fake
def _(x: Tensor, bins: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], bins, dtype=torch.int32)
