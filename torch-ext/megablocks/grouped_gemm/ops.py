"""The differentiable grouped GEMM, and the moves between tokens and its rows."""

from __future__ import annotations

from torch import Tensor

from ._gmm import checked_operands, grouped_product
from ._permute import permute, unpermute

__all__ = ["gmm", "permute", "unpermute"]


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Multiplies each group of consecutive rows by its own matrix. Differentiable in `a` and `b`.

    Args:
        a: [M, I].
        b: [G, I, O], or [G, O, I] with `trans_b`.
        batch_sizes: [G], of any integer dtype, on the CPU or on `a`'s device. They sum to at most M.

    Returns:
        [M, O], with zeros in the rows after the last group.
    """
    a, b = checked_operands(a, b, batch_sizes, False, trans_b)
    if b.stride(1) == 1 and b.stride(2) != 1:  # so that the gradient comes in the layout of `b`
        b, trans_b = b.mT, not trans_b
    return grouped_product(a, b, batch_sizes, False, bool(trans_b))
