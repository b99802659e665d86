"""The grouped GEMM without autograd, for callers that write their own backward."""

from __future__ import annotations

from torch import Tensor

from .._autocast import autocast_dtype
from .._checks import COMPUTE_DTYPES, check_tensor
from .._transforms import refuse_tangents
from ._gmm import checked_operands, grouped_product, grouped_product_into

__all__ = ["gmm"]


def gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool = False, trans_b: bool = False, c: Tensor | None = None
) -> Tensor:
    """As `ops.gmm`, but records no gradient, and overwrites and returns `c` if it is given.

    With `trans_a`, `a` [M, I] and `b` [M, O] give [G, I, O]: each group's rows of `a`, transposed, times its rows of
    `b`. An empty group gives zeros.
    """
    a, b = checked_operands(a, b, batch_sizes, trans_a, trans_b)
    refuse_tangents("gmm", a, b, c)
    if c is None:
        return grouped_product(a.detach(), b.detach(), batch_sizes, bool(trans_a), bool(trans_b))
    check_tensor("c", c, dtypes=(a.dtype,) if autocast_dtype(a.device) is None else COMPUTE_DTYPES)
    grouped_product_into(a.detach(), b.detach(), c.detach(), batch_sizes, bool(trans_a), bool(trans_b))
    return c
