"""The activations, for the epilogues of the grouped GEMMs.

reference/_activation.py defines them. Comparisons are written so that NaN passes through, as it does in PyTorch.
"""

from __future__ import annotations

import functools
from typing import Any

import triton
import triton.language as tl

from ..activation import Activation, Function, Gate


@functools.cache
def constants(activation: Activation) -> dict[str, Any]:
    """A kernel's arguments. Triton would round a float that is no constant to float32."""
    function, gate, alpha, limit = activation
    return {"FUNCTION": Function(function).name, "GATE": Gate(gate).name, "ALPHA": alpha, "LIMIT": limit}


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose exponential and division both test for subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit
def _function(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """The value and the derivative."""
    if FUNCTION == "SILU":
        s = _sigmoid(x)
        value, slope = x * s, s + x * s * (1 - s)
    elif FUNCTION == "CLAMPED_SWIGLU" or FUNCTION == "CLAMPED_SILU":
        clamped = tl.where(x > LIMIT, LIMIT, x)
        s = _sigmoid(ALPHA * clamped)
        value, slope = clamped * s, tl.where(x <= LIMIT, s + ALPHA * clamped * s * (1 - s), 0)
    elif FUNCTION == "GELU_TANH":  # (1 + tanh(u)) / 2 is sigmoid(2u), with 2u = LINEAR x + CUBIC x^3
        LINEAR: tl.constexpr = 1.5957691216057308
        CUBIC: tl.constexpr = 0.044715 * LINEAR
        s = _sigmoid(x * (LINEAR + CUBIC * x * x))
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
def activate(
    gate: tl.tensor, up: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """The result, and its derivatives in `gate` and `up`. Without a gate, `up` is one."""
    value, slope = _function(gate, FUNCTION, ALPHA, LIMIT)
    up_slope = value
    if FUNCTION == "CLAMPED_SWIGLU" or FUNCTION == "CLAMPED_SILU":
        up_slope = tl.where(tl.abs(up) <= LIMIT, value, 0)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if FUNCTION == "CLAMPED_SWIGLU":
        up += 1
    return value * up, slope * up, up_slope
