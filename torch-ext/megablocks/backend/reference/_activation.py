"""The fused activations and their derivatives."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import Activation, Function, Gate

_aten = torch.ops.aten

# Each function, and the gradient of its input `x` from the gradient `g` of its output.
_FUNCTIONS: dict[Function, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    Function.IDENTITY: (torch.clone, lambda g, x: g),
    Function.SILU: (F.silu, _aten.silu_backward),
    Function.GELU: (F.gelu, _aten.gelu_backward),
    Function.GELU_TANH: (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda g, x: _aten.gelu_backward(g, x, approximate="tanh"),
    ),
    Function.RELU: (F.relu, lambda g, x: torch.where(x > 0, g, 0)),
    Function.RELU2: (lambda x: F.relu(x).square(), lambda g, x: 2 * g * F.relu(x)),
}
_CLAMPED_OFFSETS: dict[int, int] = {Function.CLAMPED_SWIGLU: 1, Function.CLAMPED_SILU: 0}  # added to `up`


def split_gate(preact: Tensor, gate: int) -> tuple[Tensor, ...]:
    """Views of the gate and up columns."""
    return (preact[..., 0::2], preact[..., 1::2]) if gate == Gate.INTERLEAVED else preact.tensor_split(2, -1)


def activate(preact: Tensor, activation: Activation) -> Tensor:
    function, layout, alpha, limit = activation
    if layout == Gate.NONE:
        return _FUNCTIONS[Function(function)][0](preact)
    gate, up = split_gate(preact, layout)
    if function in _CLAMPED_OFFSETS:
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + _CLAMPED_OFFSETS[function])
    return _FUNCTIONS[Function(function)][0](gate) * up


def activate_backward(grad: Tensor, preact: Tensor, activation: Activation) -> Tensor:
    function, layout, alpha, limit = activation
    if layout == Gate.NONE:
        return _FUNCTIONS[Function(function)][1](grad, preact)
    gate, up = split_gate(preact, layout)
    if function in _CLAMPED_OFFSETS:
        clamped = gate.clamp(max=limit)
        grad_gate = _aten.silu_backward(grad * (up.clamp(-limit, limit) + _CLAMPED_OFFSETS[function]), alpha * clamped)
        grad_gate = torch.where(gate <= limit, grad_gate, 0)
        grad_up = torch.where(up.abs() <= limit, grad * clamped * torch.sigmoid(alpha * clamped), 0)
    else:
        forward, backward = _FUNCTIONS[Function(function)]
        grad_gate, grad_up = backward(grad * up, gate), grad * forward(gate)
    return torch.stack([grad_gate, grad_up], -1 if layout == Gate.INTERLEAVED else -2).flatten(-2)
