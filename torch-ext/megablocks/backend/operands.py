"""A layer and its routing as values, and their flat form as an operator's arguments. csrc/operands.h has their twins.

Each `SCHEMA` is in the order of `pack`, or else of the fields. binding/admission.h reads the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .activation import Activation
from .casts import CastWeight, master
from .formats import DENSE, FORMATS, PackedWeight

ROUTING_SCHEMA = "Tensor? expert_ids, Tensor? expert_weights, Tensor? counts, SymInt? max_rows"
ROW_MAP_SCHEMA = "Tensor? offsets, Tensor? row_tokens, Tensor? row_weights, Tensor? slot_rows"
LAYER_SCHEMA = (
    "Tensor? w_gate, Tensor? w_up, Tensor? w_down, Tensor? up_bias, Tensor? down_bias, Tensor? gate_scales, "
    "Tensor? up_scales, Tensor? down_scales, Tensor? up_a, Tensor? up_b, Tensor? down_a, Tensor? down_b, "
    "int format, bool fp8, int function, int gate, float alpha, float limit"
)
LAYER_TENSORS = 12  # the first of its arguments
_NO_ADAPTER = (None, None)


class Adapter(NamedTuple):
    """Adds `b @ a` to a projection's weights. Both are dense and of the rows' dtype, and r is a multiple of 8.

    The rows times `a` are its thin rows, [R, r]. Those times `b` are more steps of the projection's own product.
    """

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, columns, r]


class Projection(NamedTuple):
    """One of an expert's two products. Weights are [E, out, in]: tensors with any strides, or packed."""

    weight: Any
    gate: Any = None  # stands for more outputs, before those of `weight`
    bias: Tensor | None = None  # [E, columns]
    adapter: Adapter | None = None

    @property
    def parts(self) -> list[Any]:
        return [self.weight] if self.gate is None else [self.gate, self.weight]

    @property
    def columns(self) -> int:
        return len(self.parts) * self.weight.shape[1]


class Layer(NamedTuple):
    """Around an activation that the kernels do not know there are two layers, each with one weight of None.

    The first ends at the pre-activation [R, columns], and the second starts from the activated rows [R, F].
    """

    up: Projection
    down: Projection
    activation: Activation
    fp8: bool = False  # operands may be rounded to E4M3

    @classmethod
    def unpack(cls, arguments: Sequence[Any]) -> Layer:
        gate, up, down, up_bias, down_bias, *scales, up_a, up_b, down_a, down_b = arguments[:LAYER_TENSORS]
        format, fp8, *activation = arguments[LAYER_TENSORS:]
        if format != DENSE:
            gate, up, down = (w if w is None else FORMATS[format](w, s) for w, s in zip((gate, up, down), scales))
        first, second = (None if a is None else Adapter(a, b) for a, b in ((up_a, up_b), (down_a, down_b)))
        projections = Projection(up, gate, up_bias, first), Projection(down, None, down_bias, second)
        return cls(*projections, Activation(*activation), fp8)

    @property
    def experts(self) -> int:
        return (self.down if self.up.weight is None else self.up).weight.shape[0]

    def without_casts(self) -> Layer:
        up, down, activation, fp8 = self
        if not (isinstance(up.weight, CastWeight) or isinstance(down.weight, CastWeight)):
            return self
        up, down = (Projection(master(each.weight), master(each.gate), *each[2:]) for each in (up, down))
        return Layer(up, down, activation, fp8)


def pack(up: Sequence[Any], down: Sequence[Any], activation: Activation, fp8: bool) -> tuple[Any, ...]:
    """The fields of a `Layer`, flat. It runs before any check, so it takes whatever a caller passed."""
    (w_up, w_gate, up_bias, up_adapter), (w_down, _, down_bias, down_adapter) = up, down
    first, format, scales = w_down if w_up is None else w_up, DENSE, (None, None, None)
    if isinstance(first, PackedWeight):
        format, ((w_gate, w_up, w_down), scales) = first.format, zip(*map(first.tensors_of, (w_gate, w_up, w_down)))
    (up_a, up_b), (down_a, down_b) = up_adapter or _NO_ADAPTER, down_adapter or _NO_ADAPTER
    return w_gate, w_up, w_down, up_bias, down_bias, *scales, up_a, up_b, down_a, down_b, format, fp8, *activation


class Routing(NamedTuple):
    """Each token's experts and their weights, [T, K]. Without `ids` the tokens are sorted rows, with weights [R]."""

    ids: Any
    weights: Any
    counts: Any = None  # of the sorted rows; forward alone reads them
    max_rows: int | None = None

    def rows(self, x: Tensor) -> int:
        """R: how many the buffers have."""
        return x.shape[0] if self.ids is None else self.ids.numel() if self.max_rows is None else self.max_rows


class RowMap(NamedTuple):
    """As reference/row_map.py defines it. Sorted rows have the offsets alone."""

    offsets: Any = None
    tokens: Any = None
    weights: Any = None
    slot_rows: Any = None


class Kept(NamedTuple):
    """The rows that forward makes for backward."""

    preact: Any = None
    up_thin: Any = None  # of the adapters; or the casts (casts.py) that a native pass made, the gate's first
    down_thin: Any = None


class Wanted(NamedTuple):
    """What the backward pass of one projection is asked for. A weight's gradient is new, unless it has a buffer."""

    rows: bool
    routing: bool
    gate: bool
    weight: bool
    bias: bool
    adapter: bool = False
    gate_into: Tensor | None = None
    into: Tensor | None = None

    def new_weights(self, projection: Projection) -> tuple[bool, bool]:
        """Which of (gate, weight) get a new tensor. They are one product, so a frozen one may get one too."""
        if self.gate_into is None and self.into is None:
            either = self.gate or self.weight
            return either and projection.gate is not None, either
        return self.gate and self.gate_into is None, self.weight and self.into is None


class Gradients(NamedTuple):
    """What it gives. The down projection's `rows` is the gradient of the pre-activation, and always there."""

    rows: Any = None
    routing: Any = None
    gate: Any = None
    weight: Any = None
    bias: Any = None
    a: Any = None
    b: Any = None
