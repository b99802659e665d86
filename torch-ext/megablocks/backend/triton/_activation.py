"""The activations between the grouped GEMMs, each in one pass over the rows in use.

reference/_activation.py defines them. Comparisons are written so that NaN passes through, as it does in PyTorch.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import Activation, Function, Gate
from ..reference._precision import wide_dtype
from ._precision import wide
from ._tiles import strided, tile, vector_length, whole_vectors

_ROWS, _FEATURES = tl.constexpr(4), tl.constexpr(256)  # of one program


@triton.jit
def _function(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """The value and the derivative."""
    if FUNCTION == "SILU":
        s = tl.sigmoid(x)
        value, slope = x * s, s + x * s * (1 - s)
    elif FUNCTION == "CLAMPED_SWIGLU":
        clamped = tl.where(x > LIMIT, LIMIT, x)
        s = tl.sigmoid(ALPHA * clamped)
        value, slope = clamped * s, tl.where(x <= LIMIT, s + ALPHA * clamped * s * (1 - s), 0)
    elif FUNCTION == "GELU_TANH":  # (1 + tanh(u)) / 2 is sigmoid(2u), with 2u = LINEAR x + CUBIC x^3
        LINEAR: tl.constexpr = 1.5957691216057308
        CUBIC: tl.constexpr = 0.044715 * LINEAR
        s = tl.sigmoid(x * (LINEAR + CUBIC * x * x))
        value, slope = x * s, s + x * s * (1 - s) * (LINEAR + 3 * CUBIC * x * x)
    elif FUNCTION == "GELU":
        cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        value, slope = x * cdf, cdf + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif FUNCTION == "RELU":
        value, slope = tl.where(x < 0, 0, x), (x > 0).to(x.dtype)
    elif FUNCTION == "RELU2":
        positive = tl.where(x < 0, 0, x)
        value, slope = positive * positive, 2 * positive
    else:
        tl.static_assert(FUNCTION == "IDENTITY")
        value, slope = x, tl.full(x.shape, 1, x.dtype)
    return value, slope


@triton.jit
def _activation(
    gate: tl.tensor, up: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """The result, and its derivatives in `gate` and `up`."""
    value, slope = _function(gate, FUNCTION, ALPHA, LIMIT)
    up_slope = value
    if FUNCTION == "CLAMPED_SWIGLU":
        up_slope = tl.where(tl.abs(up) <= LIMIT, value, 0)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return value * up, slope * up, up_slope


@triton.jit
def _place(offsets: tl.tensor, experts: tl.tensor, features: tl.tensor) -> tl.tuple:
    """This program's rows, which of them are in use, and its number among the programs that share them."""
    parts = tl.cdiv(features, _FEATURES)
    rows = tl.program_id(0) // parts * _ROWS + tl.arange(0, _ROWS)
    in_use = (rows >= tl.load(offsets)) & (rows < tl.load(offsets + experts))
    return rows, in_use[:, None], tl.program_id(0) % parts


@triton.jit
def _columns(part: tl.tensor, features: tl.tensor, GATE: tl.constexpr) -> tl.tuple:
    """A program's columns of a matrix that is laid out as GATE says, and which of them exist."""
    WIDTH: tl.constexpr = 2 if GATE == "INTERLEAVED" else 1
    columns = part * WIDTH * _FEATURES + tl.arange(0, WIDTH * _FEATURES)
    return columns, (columns < WIDTH * features)[None, :]


@triton.jit
def _load_preact(
    preact: tl.tuple, place: tl.tuple, features: tl.tensor, GATE: tl.constexpr, VECTOR: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """(gate, up), where `up` is one without a gate."""
    rows, in_use, part = place
    columns, exists = _columns(part, features, GATE)
    gate = tl.load(tile(preact, rows, columns, VECTOR), in_use & exists, other=0).to(WIDE)
    if GATE == "INTERLEAVED":
        gate, up = tl.split(gate.reshape(_ROWS, _FEATURES, 2))
    elif GATE == "CONCATENATED":
        up = tl.load(tile(preact, rows, features + columns, VECTOR), in_use & exists, other=0).to(WIDE)
    else:
        up = tl.full(gate.shape, 1, WIDE)
    return gate, up


@triton.jit(do_not_specialize=["experts", "features"], do_not_specialize_on_alignment=["offsets"])
def _forward(
    preact: tl.tuple,
    activated: tl.tuple,
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    features = whole_vectors(features, VECTOR)
    rows, in_use, part = _place(offsets, experts, features)
    gate, up = _load_preact(preact, (rows, in_use, part), features, GATE, VECTOR, WIDE)
    value, _, _ = _activation(gate, up, FUNCTION, ALPHA, LIMIT)
    columns, exists = _columns(part, features, "NONE")
    tl.store(tile(activated, rows, columns, VECTOR), value, in_use & exists)


@triton.jit(do_not_specialize=["experts", "features"], do_not_specialize_on_alignment=["offsets"])
def _backward(
    grad_activated: tl.tuple,
    preact: tl.tuple,
    grad_preact: tl.tuple,
    row_weights: tl.tensor,
    partials: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    features: tl.tensor,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    features = whole_vectors(features, VECTOR)
    rows, in_use, part = _place(offsets, experts, features)
    gate, up = _load_preact(preact, (rows, in_use, part), features, GATE, VECTOR, WIDE)
    value, gate_slope, up_slope = _activation(gate, up, FUNCTION, ALPHA, LIMIT)
    scale = 1.0 if row_weights is None else tl.load(row_weights + rows[:, None], in_use).to(WIDE)

    columns, exists = _columns(part, features, "NONE")
    grad = tl.load(tile(grad_activated, rows, columns, VECTOR), in_use & exists, other=0).to(WIDE)
    partial = partials + rows[:, None].to(tl.int64) * tl.cdiv(features, _FEATURES) + part
    tl.store(partial, tl.sum(grad * value, 1, keep_dims=True), in_use)
    tl.debug_barrier()  # every thread has read what the next line overwrites
    tl.store(tile(grad_activated, rows, columns, VECTOR), scale * value, in_use & exists)

    grad_gate, grad_up = scale * grad * gate_slope, scale * grad * up_slope
    columns, exists = _columns(part, features, GATE)
    if GATE == "INTERLEAVED":
        grad_gate = tl.interleave(grad_gate, grad_up)
    elif GATE == "CONCATENATED":
        tl.store(tile(grad_preact, rows, features + columns, VECTOR), grad_up, in_use & exists)
    tl.store(tile(grad_preact, rows, columns, VECTOR), grad_gate, in_use & exists)


def activate(preact: Tensor, offsets: Tensor, activated: Tensor, activation: Activation) -> None:
    rows, features = activated.shape
    with torch.cuda.device_of(preact):
        _forward[(triton.cdiv(rows, _ROWS.value) * triton.cdiv(features, _FEATURES.value),)](
            *(strided(preact), strided(activated), offsets, len(offsets) - 1, features),
            **_config(activation, preact, activated),
        )


def activate_backward(
    grad_activated: Tensor, preact: Tensor, offsets: Tensor, row_weights: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """The results of `activation_grad_matmul`. The weighted activation takes the place of `grad_activated`."""
    rows, features = grad_activated.shape
    grad_preact = preact.new_empty(preact.shape)
    partials = preact.new_empty(rows, triton.cdiv(features, _FEATURES.value), dtype=wide_dtype(preact.dtype))
    matrices = (grad_activated, preact, grad_preact)
    with torch.cuda.device_of(preact):
        _backward[(triton.cdiv(rows, _ROWS.value) * partials.shape[1],)](
            *map(strided, matrices),
            *(row_weights, partials, offsets, len(offsets) - 1, features),
            **_config(activation, *matrices),
        )
    return grad_preact, grad_activated, partials


def _config(activation: Activation, *matrices: Tensor) -> dict[str, Any]:
    return {
        "FUNCTION": Function(activation.function).name,
        "ALPHA": activation.alpha,
        "LIMIT": activation.limit,
        "GATE": Gate(activation.gate).name,
        "VECTOR": vector_length(*matrices),
        "WIDE": wide(matrices[0].dtype),
    }
