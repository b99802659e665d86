"""The grouped matrix products.

`offsets` is int32 [E + 1], ascending from 0: expert `e` owns rows `offsets[e]:offsets[e + 1]`. Rows from
`offsets[E]` on are spare. They never affect a result, and what an output holds there is undefined.
With `gather` (int32 [R]), row `r` of the first operand is `x[gather[r]]`. Weights are [E, out, in] with any
strides, and come as one tensor or as two of one shape that stand for their concatenation. `row_weights` are dense
float32 [R], or float64 beside float64 rows; None stands for ones. `extra` is an adapter's thin rows [R, r] and
its weights [E, all of the product's columns, r]. Their product is added to the first one, before anything is rounded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..activation import Activation
from ._activation import activate, activate_backward
from ._precision import wide_dtype, widen
from .group_sums import group_sums


def matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    """out[r] = row_weights[r] * (x[r] @ weights[e].T + bias[e]). Two weights are joined along `in`."""
    _project(x, weights, 1, offsets, out, gather, bias, extra, row_weights)


def activated_matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    preact: Tensor | None,
    activated: Tensor | None,
    *,
    gather: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Fills `preact` as `matmul` would, and `activated` [R, F] from those rounded values; either may be None.

    Two weights (gate, up) are joined along `out`, and then the activation's gate is concatenated.
    """
    if preact is None:
        preact = x.new_empty(len(x if gather is None else gather), sum(weight.shape[1] for weight in weights))
    _project(x, weights, 0, offsets, preact, gather, bias, extra)
    if activated is not None:
        activated.copy_(activate(widen(preact), activation))


def activation_grad_matmul(
    grad: Tensor,
    weight: Tensor,
    offsets: Tensor,
    preact: Tensor,
    row_weights: Tensor | None,
    *,
    gather: Tensor | None,
    activation: Activation,
    extra: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward of `row_weights * (activation(preact) @ weight)`, for `weight` [E, F, H].

    Returns the gradient of `preact`; `row_weights * activation(preact)`, from which the gradient of `weight`
    follows; and float32 [R, P] whose rows sum to the gradient of `row_weights`. The backend chooses P.
    """
    wide_preact = widen(preact)
    activated = activate(wide_preact, activation)
    grad_activated = torch.zeros_like(activated)
    _project(grad, [weight], 0, offsets, grad_activated, gather, None, extra)
    scale = 1 if row_weights is None else row_weights[:, None]
    grad_preact = activate_backward(grad_activated * scale, wide_preact, activation)
    partials = (grad_activated * activated).sum(1, keepdim=True)
    return grad_preact.to(preact.dtype), (activated * scale).to(preact.dtype), partials


def weight_grad_matmul(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    outs: Sequence[Tensor],
    *,
    gather: Tensor | None = None,
    add: bool = False,
    sum_of: Literal["x", "y"] | None = None,
    row_weights: Tensor | None = None,
) -> Tensor | None:
    """outs[e] = x[rows of e].T @ y[rows of e], zero for an empty group. With `add`, that is added unrounded.

    `outs` is [E, columns of x, columns of y], row- or column-major, or its two halves along the last dimension.
    Returns the `group_sums` of the operand that `sum_of` names, which alone `row_weights` applies to.
    """
    with torch.autocast(x.device.type, enabled=False):
        for expert, rows in _groups(offsets):
            product = widen(x[rows] if gather is None else x[gather[rows]]).T @ widen(y[rows])
            for out, part in zip(outs, product.tensor_split(len(outs), 1)):
                out[expert] = part + out[expert] if add else part
    if sum_of == "x":
        return group_sums(x, offsets, gather=gather, row_weights=row_weights)
    return group_sums(y, offsets, row_weights=row_weights) if sum_of else None


def _project(
    x: Tensor,
    weights: Sequence[Tensor],
    joined_dim: int,
    offsets: Tensor,
    out: Tensor,
    gather: Tensor | None,
    bias: Tensor | None,
    extra: tuple[Tensor, Tensor] | None,
    row_weights: Tensor | None = None,
) -> None:
    with torch.autocast(x.device.type, enabled=False):
        for expert, rows in _groups(offsets):
            if rows.start == rows.stop:
                continue
            parts = [weight[expert].to(wide_dtype(x.dtype)) for weight in weights]  # a packed one expands to float32
            weight = parts[0] if len(parts) == 1 else torch.cat(parts, joined_dim)
            product = widen(x[rows] if gather is None else x[gather[rows]]) @ weight.T
            product = product if extra is None else product + widen(extra[0][rows]) @ widen(extra[1][expert]).T
            product = product if bias is None else product + bias[expert]
            out[rows] = product if row_weights is None else product * row_weights[rows, None]


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = offsets.tolist()
    return enumerate(map(slice, bounds, bounds[1:]))
