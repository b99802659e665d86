"""The routed experts in plain PyTorch, for the tests and the benchmarks. It shares no code with the package."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Union

import torch
from torch import Tensor

FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
}

# A name in FORMULAS, a callable, or (alpha, limit, offset) for the clamped SwiGLU.
Activation = Union[str, Callable[[Tensor], Tensor], tuple[float, ...]]


def activate(preact: Tensor, function: Activation, gate: str | None) -> Tensor:
    function = FORMULAS[function] if isinstance(function, str) else function
    if gate is None:
        return function(preact)
    half = preact.shape[-1] // 2
    gated, up = (preact[:, ::2], preact[:, 1::2]) if gate == "interleaved" else (preact[:, :half], preact[:, half:])
    if callable(function):
        return function(gated) * up
    alpha, limit, offset = (*function, 1.0)[:3]
    gated = torch.where(gated > limit, limit, gated)
    up = torch.where(up.abs() > limit, limit * up.detach().sign(), up)
    return (up + offset) * gated / (1 + torch.exp(-alpha * gated))


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    w_gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "silu",
    gate: str | None = "concatenated",
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """What `moe_experts` gives for `x` [T, H], computed in `dtype`. Autograd gives the gradients."""

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return rows @ weight.to(dtype).T + (0 if bias is None else bias)

    out = torch.zeros_like(x, dtype=dtype)
    gates, up_biases, down_biases = ([None] * len(w_up) if t is None else t for t in (w_gate, up_bias, down_bias))
    for expert, (w1, v1, b1, w2, b2) in enumerate(zip(gates, w_up, up_biases, w_down, down_biases)):
        tokens, choices = (expert_ids.long() == expert).nonzero().T
        rows = x[tokens].to(dtype)
        preact = linear(rows, v1, b1)
        if w1 is not None:
            preact, gate = torch.cat([linear(rows, w1, None), preact], 1), "concatenated"
        rows = linear(activate(preact, activation, gate), w2, b2)
        out = out.index_add(0, tokens, rows * expert_weights[tokens, choices, None])
    return out
