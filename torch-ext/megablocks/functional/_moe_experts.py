"""`moe_experts`: checks its arguments, then runs the operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autocast import autocast, is_autocast
from .._checks import COMPUTE_DTYPES, INTEGER_DTYPES, check_shape, check_tensor
from ..backend.activation import Activation, Gate
from ..backend.mxfp4 import MXFP4Weight, Weight
from ..backend.reference._activation import split_gate
from ..backend.reference._precision import wide_dtype
from ._activations import ClampedSwiGLU, describe
from ._expert_ops import experts_down, experts_up, row_map
from ._inference import infer, infer_unchecked

# Rows and experts are numbered in 32 bits. Element offsets have 64.
MAX_SLOTS = 2**31 - 2**16
MAX_EXPERTS = 2**15


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Tensor | MXFP4Weight,
    w_down: Tensor | MXFP4Weight,
    *,
    w_gate: Tensor | MXFP4Weight | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | ClampedSwiGLU | Callable[[Tensor], Tensor] = "silu",
    gate: str | None = "concatenated",
) -> Tensor:
    """Sends each token through its chosen experts and returns the weighted sum of their outputs.

    For inference, the weights may all be `MXFP4Weight`s.

    Args:
        x: [..., H].
        expert_ids: [..., K], any integer dtype. An id outside [0, E) is skipped.
        expert_weights: [..., K], any float dtype.
        w_up: [E, 2F, H], gate and up together; [E, F, H] with `w_gate` or without a gate.
        w_down: [E, H, F]. Weights stored the other way round are passed as transposed views.
        w_gate: [E, F, H]. When given, it is the gate, whatever `gate` says.
        up_bias: [E, rows of w_up].
        down_bias: [E, H].
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", a `ClampedSwiGLU`, or any callable. With
            `gate=None` a callable gets whole rows, and may map them to another width F.
        gate: "concatenated" (gate first), "interleaved" (gate in the even rows) or None.

    Returns:
        [..., H] in `x`'s dtype, or in autocast's.
    """
    return experts_with_offsets(
        x, expert_ids, expert_weights, w_up, w_down, w_gate, up_bias, down_bias, activation, gate
    )[0]


def experts_with_offsets(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: Any,
    w_down: Any,
    w_gate: Any = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | ClampedSwiGLU | Callable[[Tensor], Tensor] = "silu",
    gate: str | None = "concatenated",
) -> tuple[Tensor, Tensor | None]:
    """`moe_experts`' result, and the row map's offsets if it made one: the layers count tokens from them."""
    if isinstance(x, Tensor) and is_autocast(x):
        x, w_up, w_down = _cast(x), _cast(w_up), _cast(w_down)
        w_gate, up_bias, down_bias = _cast(w_gate), _cast(up_bias), _cast(down_bias)
    between = describe(activation, gate, w_gate is not None)
    if between.function and (w_gate is None or up_bias is None):
        out = infer_unchecked(x, expert_ids, expert_weights, w_gate, w_up, w_down, up_bias, down_bias, between)
        if out is not None:
            return out, None

    fused, layout = bool(between.function), between.gate
    check_tensor("x", x, dtypes=COMPUTE_DTYPES)
    _check_routing(x, expert_ids, expert_weights)
    free_width = not fused and layout == Gate.NONE.value
    _check_weights(x, w_up, w_down, w_gate, up_bias, down_bias, layout, free_width)
    packed = isinstance(w_up, MXFP4Weight)
    if packed and not fused:
        raise ValueError(f"activation: MXFP4 weights expect a named activation or a ClampedSwiGLU, got {activation!r}")

    shape = x.shape
    if len(shape) != 2:
        x, expert_ids, expert_weights = _matrix(x), _matrix(expert_ids), _matrix(expert_weights)
    x = x.contiguous()
    if (x.dtype == torch.float64) != (expert_weights.dtype == torch.float64):
        expert_weights = expert_weights.to(wide_dtype(x.dtype))  # the kernels scale rows in their accumulators' dtype
    if w_gate is not None and up_bias is not None:
        up_bias = torch.cat([torch.zeros_like(up_bias), up_bias], 1)
    differentiable = (x, expert_weights, w_up, w_down, w_gate, up_bias, down_bias)
    training = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in differentiable)

    if fused and (packed or not training):
        weights = (w_up, w_down) if w_gate is None else (w_gate, w_up, w_down)
        out = infer(x, expert_ids, expert_weights, weights, up_bias, down_bias, between)
        return (out if len(shape) == 2 else out.view(shape)), None

    offsets, row_tokens, row_weights, slot_rows = row_map(expert_ids, expert_weights.detach(), w_up.shape[0])
    preact, activated = experts_up(x, w_gate, w_up, up_bias, offsets, row_tokens, slot_rows, *between, True)
    if not fused:
        preact = _call_activation(activation, preact, layout, w_down.shape[2])
        activated, between = preact.detach(), Activation()
    routing = (expert_ids, offsets, row_tokens, row_weights, slot_rows)
    out = experts_down(preact, expert_weights, w_down, down_bias, activated, *routing, *between)
    return (out if len(shape) == 2 else out.view(shape)), offsets


def _cast(value: Weight | None) -> Tensor:
    return autocast(value) if isinstance(value, Tensor) else value  # type: ignore[return-value]


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _check_routing(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError("x: expected shape [..., H], got []")
    device = x.device
    check_tensor("expert_ids", expert_ids, shape=(*x.shape[:-1], "K"), dtypes=INTEGER_DTYPES, device=device)
    check_tensor("expert_weights", expert_weights, shape=expert_ids.shape, dtypes=COMPUTE_DTYPES, device=device)
    if expert_ids.numel() > MAX_SLOTS:
        raise ValueError(f"expert_ids: expected at most {MAX_SLOTS} entries, got {expert_ids.numel()}")


def _check_weights(
    x: Tensor,
    w_up: Weight,
    w_down: Weight,
    w_gate: Weight | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    layout: int,
    free_width: bool,
) -> None:
    hidden, dtypes, device = x.shape[-1], (x.dtype,), x.device
    joined = layout != Gate.NONE.value and w_gate is None
    check_weight = _check_mxfp4 if isinstance(w_up, MXFP4Weight) else check_tensor
    check_weight("w_up", w_up, shape=("E", "2F" if joined else "F", hidden), dtypes=dtypes, device=device)
    experts, columns, _ = w_up.shape
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"w_up: expected 1 to {MAX_EXPERTS} experts, got {experts}")
    if joined and columns % 2:
        raise ValueError(f"w_up: expected an even number of rows (gate and up together), got {columns}")
    features = "F" if free_width else columns // 2 if joined else columns
    check_weight("w_down", w_down, shape=(experts, hidden, features), dtypes=dtypes, device=device)
    if w_gate is not None:
        check_weight("w_gate", w_gate, shape=w_up.shape, dtypes=dtypes, device=device)
    if up_bias is not None:
        check_tensor("up_bias", up_bias, shape=(experts, columns), dtypes=dtypes, device=device)
    if down_bias is not None:
        check_tensor("down_bias", down_bias, shape=(experts, hidden), dtypes=dtypes, device=device)


def _check_mxfp4(name: str, value: object, *, shape: Sequence[int | str], dtypes: object, device: torch.device) -> None:
    if not isinstance(value, MXFP4Weight):
        raise TypeError(f"{name}: expected an MXFP4Weight, as w_up is one, got {type(value).__name__}")
    check_shape(name, value.shape, shape)
    check_tensor(name, value.blocks, device=device)


def _call_activation(activation: Any, preact: Tensor, layout: int, features: int) -> Tensor:
    gate, up = (preact, None) if layout == Gate.NONE.value else split_gate(preact, layout)
    activated = activation(gate.contiguous())  # a copy of a gate: the function may work in place
    check_tensor("activation's result", activated, shape=(preact.shape[0], features), device=preact.device)
    return (activated if up is None else activated * up).to(preact.dtype).contiguous()
