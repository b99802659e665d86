"""The checks of the expert functions' arguments. They also put in words why the compiled call declined a bad one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._aliasing import repeats_elements
from .._checks import COMPUTE_DTYPES, check_int, check_shape, check_tensor, checked_integers
from ..backend.casts import CastWeight
from ..backend.formats import FORMATS, PackedWeight, Transposed
from ..backend.operands import Layer, Routing

# Rows and experts are numbered in 32 bits. Element offsets have 64.
MAX_SLOTS = 2**31 - 2**16
MAX_EXPERTS = 2**15


def checked_choices(x: Tensor, routing: Routing) -> Routing:
    """For tokens `x` [..., H]. The result has ids that kernels read, and no more `max_rows` than slots."""
    ids, weights, _, max_rows = routing
    check_tensor("x", x, dtypes=COMPUTE_DTYPES)
    if x.dim() == 0:
        raise ValueError("x: expected shape [..., H], got []")
    device = x.device
    ids = checked_integers("expert_ids", ids, shape=(*x.shape[:-1], "K"), device=device)
    check_tensor("expert_weights", weights, shape=ids.shape, dtypes=COMPUTE_DTYPES, device=device)
    if ids.numel() > MAX_SLOTS:
        raise ValueError(f"expert_ids: expected at most {MAX_SLOTS} entries, got {ids.numel()}")
    if max_rows is not None:
        check_int("max_rows", max_rows, 0)
        max_rows = min(max_rows, ids.numel())
    return Routing(ids, weights, None, max_rows)


def checked_counts(rows: Tensor, routing: Routing, experts: int) -> Routing:
    """For sorted `rows`. The counts' values are checked where they are read."""
    if rows.shape[0] > MAX_SLOTS:
        raise ValueError(f"rows: expected at most {MAX_SLOTS} rows, got {rows.shape[0]}")
    counts = checked_integers("counts", routing.counts, shape=(experts,))
    if counts.device != rows.device and not counts.is_cpu:
        raise ValueError(f"counts: expected a tensor on the CPU or on {rows.device}, got one on {counts.device}")
    if routing.weights is not None:
        check_tensor("row_weights", routing.weights, shape=rows.shape[:1], dtypes=COMPUTE_DTYPES, device=rows.device)
    return Routing(None, routing.weights, counts)


def check_layer(x: Tensor, layer: Layer) -> None:
    (w_up, w_gate, up_bias, _), (w_down, _, down_bias, _), activation, fp8 = layer
    hidden, joined = x.shape[-1], activation.gate and w_gate is None
    like_x: dict[str, Any] = {"dtypes": (x.dtype,), "device": x.device}

    def check_weight(name: str, weight: Any, shape: Sequence[int | str]) -> None:
        if isinstance(weight, Transposed):
            raise TypeError(f"{name}: expected a quantised weight as it was made, got its mT. Quantise weight.mT.")
        if isinstance(w_up, CastWeight):
            if not isinstance(weight, CastWeight):
                got = type(weight).__name__
                raise TypeError(f"{name}: expected a cast from quantize_fp8(trainable=True), as w_up is one, got {got}")
            if not fp8:
                raise ValueError("precision: expected 'fp8' for weights from quantize_fp8(trainable=True), got None")
            return check_tensor(name, weight.values, shape=shape, **like_x)
        if not isinstance(w_up, PackedWeight):
            if isinstance(weight, PackedWeight):
                raise TypeError(f"{name}: expected a tensor, as w_up is one, got {type(weight).__name__}")
            return check_tensor(name, weight, shape=shape, **like_x)
        kind = FORMATS[w_up.format]
        if not isinstance(weight, kind):
            raise TypeError(f"{name}: expected an {kind.__name__}, as w_up is one, got {type(weight).__name__}")
        check_shape(name, weight.shape, shape)
        check_tensor(name, weight.values, device=x.device)
        if weight.values.requires_grad or weight.scales.requires_grad:  # made so after the weight was
            raise ValueError(f"{name}: expected frozen values and scales, got a tensor that requires a gradient")

    check_weight("w_up", w_up, ("E", "2F" if joined else "F", hidden))
    experts, columns, _ = w_up.shape
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"w_up: expected 1 to {MAX_EXPERTS} experts, got {experts}")
    if joined and columns % 2:
        raise ValueError(f"w_up: expected an even number of rows (gate and up together), got {columns}")
    free_width = not (activation.function or activation.gate)  # a callable gets whole rows
    check_weight("w_down", w_down, (experts, hidden, "F" if free_width else columns // 2 if joined else columns))
    if w_gate is not None:
        check_weight("w_gate", w_gate, w_up.shape)
    if up_bias is not None:
        check_tensor("up_bias", up_bias, shape=(experts, columns), **like_x)
    if down_bias is not None:
        check_tensor("down_bias", down_bias, shape=(experts, hidden), **like_x)


def check_out(out: Tensor, x: Tensor, needs_gradient: bool) -> None:
    check_tensor("out", out, shape=x.shape, dtypes=(x.dtype,), device=x.device)
    if needs_gradient or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out: expected a call that needs no gradient, got a tensor that requires one. Use no_grad().")
    if repeats_elements(out):
        raise ValueError(f"out: expected distinct elements, got an expanded tensor with strides {out.stride()}")


def check_precision(precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise ValueError(f"precision: expected None or 'fp8', got {precision!r}")
