"""What the kernels need to know about an activation. csrc/activation.cuh has the same numbering."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Function(enum.IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    RELU2 = 5
    CLAMPED_SWIGLU = 6
    CLAMPED_SILU = 7  # the same, without the 1 that is added to `up`


class Gate(enum.IntEnum):
    """Where the gate lies among the columns of the pre-activation."""

    NONE = 0  # [F]: function(preact)
    CONCATENATED = 1  # [2F], gate first: function(gate) * up
    INTERLEAVED = 2  # [2F], gate in the even columns


class Activation(NamedTuple):
    """Plain numbers, so that it passes through an operator's schema as four arguments."""

    function: int = Function.IDENTITY.value
    gate: int = Gate.NONE.value
    alpha: float = 1.0  # these two are for the clamped functions
    limit: float = 0.0

    def features(self, preact_columns: int) -> int:
        return preact_columns // 2 if self.gate else preact_columns
