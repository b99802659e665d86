"""The operators under `moe_experts`: the row map, then the two halves of an expert, each with its backward.

    experts_up      x --gather, GEMM--> preact, and as a by-product activation(preact)
    experts_down    preact --activation, GEMM, weighted combine--> output

The gradient flows through `preact` alone. `experts_down` takes the by-product to save recomputing it, and
does not keep it: its backward makes it again inside the GEMM that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..backend.activation import Activation, Function
from ..backend.reference._precision import wide_dtype


@custom_op(add_op_namespace_prefix("row_map"), mutates_args=())
def row_map(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (offsets, row_tokens, row_weights, slot_rows), as backend/reference/row_map.py defines them."""
    return dispatch.implementation("row_map", expert_ids.device).row_map(expert_ids, expert_weights, experts)


@row_map.register_fake
def _(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = expert_ids.numel()
    return (
        expert_ids.new_empty(experts + 1, dtype=torch.int32),
        expert_ids.new_empty(rows, dtype=torch.int32),
        expert_ids.new_empty(rows, dtype=wide_dtype(expert_weights.dtype)),
        expert_ids.new_empty(expert_ids.shape, dtype=torch.int32),
    )


@custom_op(add_op_namespace_prefix("experts_up"), mutates_args=())
def experts_up(
    x: Tensor,
    w_gate: Tensor | None,
    w_up: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    row_tokens: Tensor,
    slot_rows: Tensor,
    function: int,
    gate: int,
    alpha: float,
    limit: float,
    keep_preact: bool,
) -> tuple[Tensor, Tensor]:
    """Returns (preact, activated). The first has no rows unless kept, the second none for the identity."""
    activation = Activation(function, gate, alpha, limit)
    weights = _present(w_gate, w_up)
    preact, activated = _up_outputs(x, weights, row_tokens, activation, keep_preact)
    fused = function != Function.IDENTITY
    dispatch.grouped_gemm(x, *weights, activated=(row_tokens.shape[0], activated.shape[1])).activated_matmul(
        x,
        weights,
        offsets,
        preact if keep_preact else None,
        activated if fused else None,
        gather=row_tokens,
        bias=bias,
        activation=activation,
    )
    if not fused:  # the caller's own function will see every row
        dispatch.implementation("row_map", x.device).clear_spare_rows(preact, offsets)
    return preact, activated


@experts_up.register_fake
def _(x: Tensor, w_gate: Tensor | None, w_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, row_tokens, _, *activation, keep_preact = rest
    return _up_outputs(x, _present(w_gate, w_up), row_tokens, Activation(*activation), keep_preact)


def _up_outputs(
    x: Tensor, weights: Sequence[Tensor], row_tokens: Tensor, activation: Activation, keep_preact: bool
) -> tuple[Tensor, Tensor]:
    rows, columns = row_tokens.shape[0], len(weights) * weights[0].shape[1]
    return (
        x.new_empty(rows if keep_preact else 0, columns),
        x.new_empty(0 if activation.function == Function.IDENTITY else rows, activation.features(columns)),
    )


@custom_op(add_op_namespace_prefix("experts_up_backward"), mutates_args=())
def experts_up_backward(
    grad_preact: Tensor,
    x: Tensor,
    w_gate: Tensor | None,
    w_up: Tensor,
    offsets: Tensor,
    row_tokens: Tensor,
    slot_rows: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones among the gradients of (x, the weights, bias)."""
    weights = _present(w_gate, w_up)
    gemm = dispatch.grouped_gemm(x, grad_preact, *weights)
    grads = []
    if wanted[0]:
        grad_rows = x.new_empty(grad_preact.shape[0], x.shape[1])
        gemm.matmul(grad_preact, [weight.mT for weight in weights], offsets, grad_rows)
        grads.append(dispatch.implementation("combine", x.device).combine(grad_rows, slot_rows, None))
        del grad_rows
    grad_bias = None
    if wanted[1]:
        grad_weights = [_empty_grad(weight) for weight in weights]
        grads += grad_weights
        outs = [grad.mT for grad in grad_weights]
        grad_bias = gemm.weight_grad_matmul(
            x, grad_preact, offsets, outs, gather=row_tokens, sum_of="y" if wanted[2] else None
        )
    elif wanted[2]:
        grad_bias = dispatch.implementation("group_sums", x.device).group_sums(grad_preact, offsets)
    return grads if grad_bias is None else [*grads, grad_bias]


@experts_up_backward.register_fake
def _(grad_preact: Tensor, x: Tensor, w_gate: Tensor | None, w_up: Tensor, *rest: Any) -> list[Tensor]:
    grads = (
        [x.new_empty(x.shape)],
        [_empty_grad(weight) for weight in _present(w_gate, w_up)],
        [x.new_empty(w_up.shape[0], grad_preact.shape[1])],
    )
    return [grad for group, wanted in zip(grads, rest[-1]) if wanted for grad in group]


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, w_gate, w_up, _, offsets, row_tokens, slot_rows, *_ = inputs
    ctx.save_for_backward(x, w_gate, w_up, offsets, row_tokens, slot_rows)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _up_backward(ctx: Any, grad_preact: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_preact is None:
        return (None,) * 12
    saved = ctx.saved_tensors
    want_x, want_gate, want_up, want_bias = ctx.needs_input_grad[:4]
    want_weights = want_gate or want_up
    grads = experts_up_backward(grad_preact.contiguous(), *saved, (want_x, want_weights, want_bias))
    return _spread(grads, (want_x, want_weights and saved[1] is not None, want_weights, want_bias), 12)


experts_up.register_autograd(_up_backward, setup_context=_save_up)


@custom_op(add_op_namespace_prefix("experts_down"), mutates_args=())
def experts_down(
    preact: Tensor,
    expert_weights: Tensor,
    w_down: Tensor,
    bias: Tensor | None,
    activated: Tensor,
    expert_ids: Tensor,
    offsets: Tensor,
    row_tokens: Tensor,
    row_weights: Tensor,
    slot_rows: Tensor,
    function: int,
    gate: int,
    alpha: float,
    limit: float,
) -> Tensor:
    """The layer's output [T, H]. `activated` must equal the activation of `preact`."""
    rows = activated.new_empty(activated.shape[0], w_down.shape[1])
    dispatch.grouped_gemm(activated, w_down).matmul(activated, [w_down], offsets, rows, bias=bias)
    return dispatch.implementation("combine", rows.device).combine(rows, slot_rows, expert_weights)


@experts_down.register_fake
def _(preact: Tensor, expert_weights: Tensor, w_down: Tensor, *rest: Any) -> Tensor:
    return preact.new_empty(expert_weights.shape[0], w_down.shape[1])


@custom_op(add_op_namespace_prefix("experts_down_backward"), mutates_args=())
def experts_down_backward(
    grad: Tensor,
    preact: Tensor,
    expert_weights: Tensor,
    w_down: Tensor,
    bias: Tensor | None,
    expert_ids: Tensor,
    offsets: Tensor,
    row_tokens: Tensor,
    row_weights: Tensor,
    slot_rows: Tensor,
    function: int,
    gate: int,
    alpha: float,
    limit: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The `wanted` ones among the gradients of (preact, expert_weights, w_down, bias)."""
    device = grad.device
    gemm = dispatch.grouped_gemm(grad, preact, w_down)
    grad_preact, weighted, partials = gemm.activation_grad_matmul(
        grad,
        w_down.mT,
        offsets,
        preact,
        row_weights,
        gather=row_tokens,
        activation=Activation(function, gate, alpha, limit),
    )
    grads = []
    if wanted[0]:
        if function == Function.IDENTITY or torch.is_anomaly_enabled():  # both look at every row
            dispatch.implementation("row_map", device).clear_spare_rows(grad_preact, offsets)
        grads.append(grad_preact)
    if wanted[1]:
        addends = None if bias is None else (_bias_dots(grad, bias), expert_ids)
        slot_sums = dispatch.implementation("combine", device).slot_sums
        grads.append(slot_sums(partials, slot_rows, expert_weights.dtype, addends))
    grad_bias, rows = None, {"gather": row_tokens, "row_weights": row_weights}
    if wanted[2]:
        grads.append(_empty_grad(w_down))
        grad_bias = gemm.weight_grad_matmul(
            grad, weighted, offsets, grads[-1:], sum_of="x" if wanted[3] else None, **rows
        )
    elif wanted[3]:
        grad_bias = dispatch.implementation("group_sums", device).group_sums(grad, offsets, **rows)
    return grads if grad_bias is None else [*grads, grad_bias]


@experts_down_backward.register_fake
def _(grad: Tensor, preact: Tensor, expert_weights: Tensor, w_down: Tensor, *rest: Any) -> list[Tensor]:
    grads = (
        preact.new_empty(preact.shape),
        expert_weights.new_empty(expert_weights.shape),
        _empty_grad(w_down),
        w_down.new_empty(w_down.shape[:2]),
    )
    return [grad for grad, wanted in zip(grads, rest[-1]) if wanted]


def _bias_dots(grad: Tensor, bias: Tensor) -> Tensor:
    """[T, E]: each token's gradient times each expert's bias. All E of them cost less than a pass over the rows."""
    with torch.autocast(grad.device.type, enabled=False):
        return grad @ bias.T


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[5:10])
    ctx.activation = inputs[10:]


def _down_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:4]
    grads = experts_down_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.activation, wanted)
    return _spread(grads, wanted, 14)


experts_down.register_autograd(_down_backward, setup_context=_save_down)


def _present(w_gate: Tensor | None, w_up: Tensor) -> list[Tensor]:
    return [w_up] if w_gate is None else [w_gate, w_up]


def _empty_grad(weight: Tensor) -> Tensor:
    """Dense, and in the weight's own order of dimensions, so that autograd adopts it without a copy."""
    if weight.stride(1) == 1 and weight.stride(2) != 1:
        return weight.new_empty(weight.mT.shape).mT
    return weight.new_empty(weight.shape)


def _spread(grads: list[Tensor], given: Sequence[bool], arguments: int) -> tuple[Tensor | None, ...]:
    """One entry for each argument of an operator: the next gradient where `given`, else None."""
    remaining = iter(grads)
    return (*(next(remaining) if flag else None for flag in given), *(None,) * (arguments - len(given)))
