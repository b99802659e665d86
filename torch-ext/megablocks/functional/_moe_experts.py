"""`moe_experts` and `grouped_experts`: they make a `Layer` and a `Routing` of their arguments, and run the pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Union

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._autocast import autocast, is_autocast
from .._checks import COMPUTE_DTYPES, check_tensor
from ..backend import settings
from ..backend.activation import Activation
from ..backend.casts import CastWeight, master
from ..backend.formats import PackedWeight
from ..backend.operands import Layer, Projection, Routing, RowMap, pack
from ..backend.reference._activation import split_gate
from ..backend.reference._precision import wide_dtype
from . import _expert_ops
from ._accumulated import AccumulatedWeight, requiring_gradient
from ._activations import ClampedSwiGLU, call_unfused, describe
from ._adapters import LoRAWeight, join_adapters, split_adapters
from ._expert_checks import check_layer, check_out, check_precision, checked_choices, checked_counts

_Weight = Union[Tensor, PackedWeight, AccumulatedWeight, LoRAWeight]
_Activation = Union[str, ClampedSwiGLU, Callable[[Tensor], Tensor]]


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: _Weight,
    w_down: _Weight,
    *,
    w_gate: _Weight | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: _Activation = "silu",
    gate: str | None = "concatenated",
    precision: str | None = None,
    out: Tensor | None = None,
    max_rows: int | None = None,
) -> Tensor:
    """Sends each token through its chosen experts and returns the weighted sum of their outputs.

    Any weight may be an `AccumulatedWeight`. Or all may be packed, and frozen, in one format: `FP8Weight`, `INT4Weight`
    or `MXFP4Weight`. Or all may come from `quantize_fp8(trainable=True)`. Any of these may be the base of a
    `LoRAWeight`.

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
        precision: "fp8" allows rows and dense weights to be rounded to E4M3, for products on FP8 tensor cores.
        out: where to write the result, in a call that needs no gradient. It may be `x`.
        max_rows: a bound on the slots that are not skipped, by which buffers are then sized. More than that is an
            error: on a GPU, an assertion on the device.

    Returns:
        [..., H] in `x`'s dtype, or in autocast's.
    """
    up, down = (w_up, w_gate, up_bias, None), (w_down, None, down_bias, None)
    return run_experts(x, (expert_ids, expert_weights, None, max_rows), up, down, activation, gate, out, precision)[0]


def grouped_experts(
    rows: Tensor,
    counts: Tensor,
    w_up: _Weight,
    w_down: _Weight,
    *,
    row_weights: Tensor | None = None,
    w_gate: _Weight | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: _Activation = "silu",
    gate: str | None = "concatenated",
    precision: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The experts on rows that are already sorted by expert. The other arguments are as in `moe_experts`.

    Args:
        rows: [R, H]. Those past the counts may hold anything. Their results and gradients are zero.
        counts: [E], any integer dtype, on the CPU or on the rows' device. They sum to R or less.
        row_weights: [R], any float dtype. They multiply the results.

    Returns:
        [R, H] in the rows' dtype, or in autocast's.
    """
    check_tensor("rows", rows, shape=("R", "H"), dtypes=COMPUTE_DTYPES)
    check_tensor("counts", counts)
    up, down = (w_up, w_gate, up_bias, None), (w_down, None, down_bias, None)
    return run_experts(rows, (None, row_weights, counts, None), up, down, activation, gate, out, precision)[0]


def run_experts(
    x: Tensor,
    routing: tuple[Any, ...],
    up: tuple[Any, ...],
    down: tuple[Any, ...],
    activation: _Activation,
    gate: str | None,
    out: Tensor | None = None,
    precision: str | None = None,
    *,
    count: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result from unchecked arguments. With `count` also each expert's slots, if training gave them on its way.

    The tuples have the fields of a `Routing` and two `Projection`s. Making those would cost a decoding step a tenth.
    """
    _, w_gate, up_bias, _ = up
    between = describe(activation, gate, w_gate is not None)
    if fp8 := precision is not None:
        check_precision(precision)
    if fp8 and settings.batch_invariant:  # whether dense weights are worth a cast depends on the batch
        base = split_adapters(up[0])[0]
        fp8 = isinstance(base.weight if isinstance(base, AccumulatedWeight) else base, PackedWeight)
    if isinstance(x, Tensor):
        if is_autocast(x):
            x, up, down = autocast(x), _autocast_each(up), _autocast_each(down)
        # The pass would take a bias beside a separate gate for a bias of both.
        quick = out is None and between.function and (w_gate is None or up_bias is None) and not is_compiling()
        if quick and (max_rows := routing[3]) is not None:
            quick = type(max_rows) is int and isinstance(routing[0], Tensor) and 0 < max_rows <= routing[0].numel()
        if quick and (results := _expert_ops.run_unchecked(x, routing, pack(up, down, between, fp8), count)):
            return results
    layer = Layer(Projection(*up), Projection(*down), between, fp8)
    return _run_checked(x, Routing(*routing), layer, activation, out, count)


def _run_checked(
    x: Tensor, routing: Routing, layer: Layer, activation: _Activation, out: Tensor | None, count: bool
) -> tuple[Tensor, Tensor | None]:
    layer, buffers, adapters = _bare(layer)
    if routing.counts is None:
        routing = checked_choices(x, routing)
    check_layer(x, layer)
    if routing.counts is not None:
        routing = checked_counts(x, routing, layer.experts)
    if any(adapters):
        layer = _with_adapters(layer, adapters, x.dtype)
    differentiable = (x, routing.weights, *pack(*layer))
    training = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in differentiable)
    if out is not None:
        check_out(out, x, training)

    tokens, routing, layer = _as_kernels_take(x, routing, layer)
    counts = None
    if not layer.activation.function:
        result, counts = _run_around(activation, tokens, routing, layer, buffers, count)
    elif training:
        result, counts = _expert_ops.train(tokens, routing, layer, buffers, count)
    else:
        result = _expert_ops.infer(tokens, routing, layer, out)
    if result is not out:
        result = result if x.dim() == 2 else result.view(x.shape)
        result = result if out is None else out.copy_(result)
    return result, counts


def _run_around(
    activation: Any, x: Tensor, routing: Routing, layer: Layer, buffers: tuple[Any, ...], count: bool
) -> tuple[Tensor, Tensor | None]:
    """The layer as two halves, with a callable that the kernels do not know between them."""
    (up, down, between, _), absent = layer, Projection(None)
    fixed = routing if routing.weights is None else routing._replace(weights=routing.weights.detach())
    preact, row_map = _expert_ops.train_half(x, fixed, RowMap(), Layer(up, absent, between), buffers)
    gate, linear = split_gate(preact, between.gate) if between.gate else (preact, None)
    activated = call_unfused(activation, gate, linear, down.weight.shape[2])
    result, _ = _expert_ops.train_half(activated, routing, row_map, Layer(absent, down, Activation()), buffers)
    return result, row_map.offsets.diff() if count else None


def _autocast_each(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([autocast(value) if isinstance(value, Tensor) else value for value in values])


def _bare(layer: Layer) -> tuple[Layer, tuple[Any, ...], list[list[LoRAWeight]]]:
    """Takes each `LoRAWeight` and `AccumulatedWeight` apart. The buffers and adapters are of (gate, up, down)."""
    up, down, activation, fp8 = layer
    weights, buffers, adapters = [], [], []
    for given in (up.gate, up.weight, down.weight):
        (base, around), buffer = split_adapters(given), None
        if isinstance(base, AccumulatedWeight):
            buffer, base = base.into, base.weight
        weight = master(base)
        if buffer is not None and torch.is_grad_enabled() and not weight.requires_grad:
            weight = requiring_gradient(weight)
        weight = autocast(weight) if weight is not given and isinstance(weight, Tensor) else weight
        weights.append(CastWeight(weight, base.scales) if isinstance(base, CastWeight) else weight)
        buffers.append(buffer)
        adapters.append(around)
    up, down = Projection(weights[1], weights[0], up.bias), Projection(weights[2], None, down.bias)
    return Layer(up, down, activation, fp8), tuple(buffers), adapters


def _with_adapters(layer: Layer, adapters: list[list[LoRAWeight]], dtype: torch.dtype) -> Layer:
    up, down, activation, fp8 = layer
    first = join_adapters("w_up", adapters[1:2] if up.gate is None else adapters[:2], dtype)
    second = join_adapters("w_down", adapters[2:], dtype)
    return Layer(Projection(*up[:3], first), Projection(*down[:3], second), activation, fp8)


def _as_kernels_take(x: Tensor, routing: Routing, layer: Layer) -> tuple[Tensor, Routing, Layer]:
    """Dense tokens [T, H], routing without batch dimensions, and a dense bias for all of a product's columns."""
    ids, weights, counts, max_rows = routing
    if x.dim() != 2:
        x, ids, weights = (tensor.unsqueeze(0).flatten(0, -2) for tensor in (x, ids, weights))
    # The kernels scale rows in their accumulators' dtype. The row map converts a token's narrower weights.
    if weights is not None and (ids is None or (x.dtype == torch.float64) != (weights.dtype == torch.float64)):
        weights = weights.to(wide_dtype(x.dtype))
        weights = weights.contiguous() if ids is None else weights
    up, down, activation, fp8 = layer
    if up.bias is not None:
        bias = up.bias.contiguous() if up.gate is None else torch.cat([torch.zeros_like(up.bias), up.bias], 1)
        up = up._replace(bias=bias)
    if down.bias is not None:
        down = down._replace(bias=down.bias.contiguous())
    return x.contiguous(), Routing(ids, weights, counts, max_rows), Layer(up, down, activation, fp8)
