"""The expert pass under torch: its operators and its one autograd node.

The choice of kernels lies inside the operators, so one compiled graph serves every number of tokens. An eager call on
plain tensors has nobody to show an operator to, and goes around them: they would cost a small step a quarter of its
host time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._aliasing import may_overlap
from .._custom_op import custom_op
from .._flops import register_flops
from .._ops import add_op_namespace_prefix
from .._transforms import eager_apply, is_eager, needs_gradient
from ..backend import composed, native, passes
from ..backend.casts import CastWeight, is_current
from ..backend.formats import DENSE
from ..backend.operands import LAYER_TENSORS, Gradients, Kept, Layer, Projection, Routing, RowMap, Wanted, pack
from ..backend.passes import END, LAYER, NAMES, OPERANDS, ROW_MAP, unpack
from ..backend.reference.row_map import new_row_map
from . import _kept_casts

_NUMBERS = LAYER + LAYER_TENSORS
_X, _WEIGHTS, _W_GATE, _W_UP, _W_DOWN = map(NAMES.index, ("x", "expert_weights", "w_gate", "w_up", "w_down"))
_UP_BIAS, _DOWN_BIAS = map(NAMES.index, ("up_bias", "down_bias"))
_UP_A, _UP_B, _DOWN_A, _DOWN_B = map(NAMES.index, ("up_a", "up_b", "down_a", "down_b"))
_FP8, _PARAMETERS = NAMES.index("fp8"), _UP_A - LAYER
_NO_MAP, _NO_BUFFERS = tuple(RowMap()), (None, None, None)
_TRAINABLE = (DENSE, CastWeight.format)


def run_unchecked(x: Tensor, routing: tuple[Any, ...], layer: tuple[Any, ...], count: bool) -> tuple[Any, Any] | None:
    """`infer` or `train`, if the native pass takes the packed arguments as they came. Checks would double its time."""
    (ids, weights, counts, max_rows), parameters = routing, layer[:_PARAMETERS]  # adapters come only after the checks
    tensors = (x, ids, weights, counts) + parameters  # noqa: RUF005, since this is quicker
    if not is_eager(tensors) or not native.serves(x):
        return None
    format, fp8, function, gate, alpha, limit = layer[LAYER_TENSORS:]
    if format == CastWeight.format and not (fp8 and all(map(is_current, layer[5:8]))):
        return None
    if not needs_gradient(tensors):
        if fp8 or counts is not None or max_rows is not None:
            result = native.forward(x, *routing, *layer, False, False, None)[1]
        else:
            result = native.infer(x, ids, weights, *parameters, format, function, gate, alpha, limit)
        return None if result is None else (result, None)
    if x.dim() != 2 or (format not in _TRAINABLE and needs_gradient(layer[:3] + layer[5:8])):
        return None
    made = native.forward(x, *routing, *layer, True, count, None)
    return (_attach(x, *routing, *_NO_MAP, *layer, *_NO_BUFFERS, made[1:]), made[2]) if made[0] else None


def infer(x: Tensor, routing: Routing, layer: Layer, out: Tensor | None) -> Tensor:
    """The result: `out` itself, if the pass could write it in place."""
    operands = (x, *routing, *_NO_MAP, *pack(*layer))
    tensors = _tensors(operands)
    if x.is_meta or not is_eager((*tensors, out)) or needs_gradient(tensors):
        return experts_inference(*operands)
    if out is not None and not _can_take_result(out, x, tensors):
        out = None
    return passes.forward(operands, training=False, out=out)[0]


def _can_take_result(out: Tensor, x: Tensor, operands: Sequence[Any]) -> bool:
    """It may be `x` itself, all of which has been read by then. The last kernel still reads the other operands."""
    others = operands[1:] if out is x else operands
    dense = out.is_contiguous() and out.data_ptr() % 16 == 0
    return dense and not any(each is not None and may_overlap(out, each) for each in others)


def train(
    x: Tensor, routing: Routing, layer: Layer, buffers: Sequence[Tensor | None], count: bool
) -> tuple[Tensor, Tensor | None]:
    """The differentiable result, and with `count` each expert's slots."""
    operands = (x, *routing, *_NO_MAP, *pack(*layer))
    if x.is_meta or not is_eager((*_tensors(operands), *buffers)):
        results = experts(*operands, *buffers)
        return results[0], results[_MADE_MAP].diff() if count else None
    with torch.no_grad():
        made = passes.forward(operands, training=True, count=count)
    return _attach(*operands, *buffers, made), made[1]


def train_half(
    x: Tensor, routing: Routing, row_map: RowMap, layer: Layer, buffers: Sequence[Tensor | None]
) -> tuple[Tensor, RowMap]:
    """`train` for a layer with one projection. The first half makes the row map that the second takes."""
    results = experts(x, *routing, *row_map, *pack(*layer), *buffers)
    return results[0], RowMap(results[_MADE_MAP]) if routing.ids is None else RowMap(*results[_MADE_MAP:])


def _tensors(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return operands[: ROW_MAP - 1] + operands[LAYER:_NUMBERS]


# The autograd node.


def _save(ctx: Any, arguments: Sequence[Any], kept_and_map: Sequence[Any]) -> None:
    """The buffers are not saved tensors: other backward passes may add to them before this one runs."""
    x, ids, weights, _, max_rows = arguments[:ROW_MAP]
    ctx.save_for_backward(x, ids, weights, *kept_and_map, *arguments[LAYER:_NUMBERS])
    ctx.rest = max_rows, arguments[_NUMBERS:END], arguments[END : END + 3]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Any, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    found: list[Any] = [None] * len(needs)
    if grad is None:
        return tuple(found)
    (max_rows, numbers, (gate_into, up_into, down_into)), grad = ctx.rest, grad.contiguous()
    x, ids, weights, preact, up_thin, down_thin, *tensors = ctx.saved_tensors
    operands = (x, ids, weights, None, max_rows, *tensors, *numbers)
    eager = not (torch.is_grad_enabled() or grad.is_meta) and is_eager((grad, x, ids, weights, *tensors))
    run = passes.backward if eager else _backward_as_operator

    second_half = operands[_W_UP] is None  # of a layer: its input stands for preact
    if (preact := x if second_half else preact) is not None:
        adapter = needs[_DOWN_A] or needs[_DOWN_B]
        wanted = (True, needs[_WEIGHTS], False, needs[_W_DOWN], needs[_DOWN_BIAS], adapter, None, down_into)
        grads = run(operands, grad, preact, down_thin, wanted)
        grad, found[_WEIGHTS], _, found[_W_DOWN], found[_DOWN_BIAS], found[_DOWN_A], found[_DOWN_B] = grads
    if second_half:
        found[_X] = grad
        return tuple(found)

    del preact, down_thin  # or they would lie beside the up projection's buffers, and raise the peak by a fifth
    if eager:
        ctx.maybe_clear_saved_tensors()
    parameters = (needs[_W_GATE], needs[_W_UP], needs[_UP_BIAS], needs[_UP_A] or needs[_UP_B])
    if eager and needs[_X] and hasattr(ctx, "while_sending") and any(parameters):  # see _expert_parallel.py
        grad_x = run(operands, grad, None, up_thin, Wanted(True, False, False, False, False))[0]
        with ctx.while_sending(grad_x):
            grads = grad_x, *run(operands, grad, None, up_thin, (False, False, *parameters, gate_into, up_into))[1:]
    elif needs[_X] or any(parameters):
        grads = run(operands, grad, None, up_thin, (needs[_X], False, *parameters, gate_into, up_into))
    else:
        return tuple(found)
    found[_X], _, found[_W_GATE], found[_W_UP], found[_UP_BIAS], found[_UP_A], found[_UP_B] = grads
    return tuple(found)


class _Experts(torch.autograd.Function):
    """The formula of `experts`, for a pass that has run already. The last argument is what `passes.forward` gave."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save(ctx, arguments, arguments[-1][2:])
        return arguments[-1][0]

    backward = staticmethod(_differentiate)


_attach = eager_apply(_Experts)


# The operators. An operator's result must be a tensor, so an empty one stands for None.


def _operator(name: str, arguments: str, results: int) -> Any:
    schema = f"({OPERANDS}{arguments}) -> ({', '.join(['Tensor'] * results)})"
    return custom_op(add_op_namespace_prefix(name), mutates_args=(), schema=schema)


def _tensor_results(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)


@_operator("experts_inference", "", 1)
def experts_inference(*operands: Any) -> Tensor:
    return passes.forward(operands, training=False)[0]


def _refuse_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "moe_experts was traced in a call that needed no gradient, so it kept nothing for backward. "
        "Trace it with inputs that require one."
    )


experts_inference.register_fake(lambda x, *rest: x.new_empty(x.shape))
experts_inference.register_autograd(_refuse_backward)

_MADE_MAP = 1 + len(Kept._fields)


@_operator("experts", ", Tensor? gate_into, Tensor? up_into, Tensor? down_into", _MADE_MAP + len(_NO_MAP))
def experts(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, what is `Kept`, and the row map unless it was given."""
    result, _, *rest = passes.forward(arguments, training=True)
    if arguments[_FP8]:
        rest[1:3] = _kept_casts.as_promised(arguments, rest[1:3])
    if arguments[ROW_MAP] is not None:
        rest[-len(_NO_MAP) :] = _NO_MAP
    return _tensor_results((result, *rest), result)


@experts.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    x, routing, given, layer = unpack(arguments)
    (up, down, *_), (ids, weights, *_), rows, made = layer, routing, routing.rows(x), RowMap()
    if given.offsets is None:
        offsets = x.new_empty(layer.experts + 1, dtype=torch.int32)
        made = RowMap(offsets) if ids is None else RowMap(*new_row_map(ids, weights, layer.experts, rows))
    preact = None if up.weight is None else x.new_empty(rows, up.columns)
    thin = [None if each.adapter is None else x.new_empty(rows, each.adapter.a.shape[1]) for each in (up, down)]
    if _kept_casts.are_promised(x, layer):
        thin = [_kept_casts.new_casts(each) for each in (up, down)]
    if down.weight is None:
        return _tensor_results((preact, None, *thin, *made), x)
    return _tensor_results((x.new_empty(rows if ids is None else ids.shape[0], down.columns), preact, *thin, *made), x)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, routing, row_map, layer = unpack(inputs)
    if row_map.offsets is None:
        row_map = RowMap(output[_MADE_MAP]) if routing.ids is None else RowMap(*output[_MADE_MAP:])
    ctx.mark_non_differentiable(*output[1:])
    (up, down, *_), casts = layer, _kept_casts.are_promised(x, layer)
    is_kept = (up.weight is not None and down.weight is not None, casts or up.adapter, casts or down.adapter)
    _save(ctx, inputs, (*(tensor if real else None for tensor, real in zip(output[1:], is_kept)), *row_map))


experts.register_autograd(_differentiate, setup_context=_setup_context)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad, preact, thin, *flags = arguments[END:]
    if arguments[_FP8] and _kept_casts.are_blank(arguments):
        thin = None
    wanted: Any = [each.data if isinstance(each, Tensor) else each for each in flags]  # with their own versions
    return _tensor_results(passes.backward(arguments[:END], grad, preact, thin, Wanted(*wanted)), grad)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    (x, routing, _, layer), (grad, preact, _, *flags) = unpack(arguments), arguments[END:]
    wanted, (rows, projection) = Wanted(*flags), (x, layer.up) if preact is None else (preact, layer.down)
    new_weights = zip((projection.gate, projection.weight), wanted.new_weights(projection))
    gradients = (
        rows.new_empty(rows.shape) if wanted.rows else None,
        routing.weights.new_empty(routing.weights.shape) if wanted.routing else None,
        *(composed.new_gradient(weight) if is_new else None for weight, is_new in new_weights),
        grad.new_empty(layer.experts, projection.columns) if wanted.bias else None,
        *(map(torch.empty_like, projection.adapter) if wanted.adapter and projection.adapter else (None, None)),
    )
    return _tensor_results(gradients, grad)


# Both take all the operands, so that a second derivative by any of them reaches an operator, which refuses it. The
# buffers' versions stay as they are: a compiled graph saves them, and other passes may add to them first.
_BACKWARD = (
    ", Tensor grad, Tensor? preact, Tensor? thin, bool rows, bool routing, bool gate_weight, bool weight, bool bias, "
    "bool adapter"
)
_BUFFERS = ", Tensor(a!)? gate_into, Tensor(b!)? into"
experts_backward = _operator("experts_backward", _BACKWARD, len(Gradients._fields))(_run_backward)
experts_adding_backward = _operator("experts_adding_backward", _BACKWARD + _BUFFERS, len(Gradients._fields))(
    _run_backward
)


def _backward_as_operator(
    operands: Sequence[Any], grad: Tensor, preact: Any, thin: Any, flags: Sequence[Any]
) -> Sequence[Any]:
    wanted, layer = Wanted(*flags), Layer.unpack(operands[LAYER:])
    if wanted.gate_into is None and wanted.into is None:
        results = experts_backward(*operands, grad, preact, thin, *wanted[:-2])
    else:
        results = experts_adding_backward(*operands, grad, preact, thin, *wanted)
    new_weights = wanted.new_weights(layer.up if preact is None else layer.down)
    made = (wanted.rows, wanted.routing, *new_weights, wanted.bias, wanted.adapter, wanted.adapter)
    return [result if is_made else None for result, is_made in zip(results, made)]


def _sizes(projection: Projection) -> tuple[int, int]:
    """The elements of one expert's weights, and of its adapter."""
    if projection.weight is None:
        return 0, 0
    inputs, rank = projection.weight.shape[2], 0 if projection.adapter is None else projection.adapter.a.shape[1]
    return projection.columns * inputs, rank * (projection.columns + inputs)


def _flops(*arguments: Any) -> int:
    """Spare rows count too, so that the routing need not be read."""
    x, routing, _, (up, down, *_) = unpack(arguments)
    return 2 * routing.rows(x) * sum(_sizes(up) + _sizes(down))


def _backward_flops(*arguments: Any) -> int:
    (x, routing, _, layer), (_, preact, _, *flags) = unpack(arguments), arguments[END:]
    wanted, (weights, adapter) = Wanted(*flags), _sizes(layer.up if preact is None else layer.down)
    products = wanted.rows + (wanted.gate or wanted.weight), wanted.rows + wanted.adapter
    return 2 * routing.rows(x) * (weights * products[0] + adapter * products[1])


for _each in (experts, experts_inference):
    register_flops(_each, _flops)
for _each in (experts_backward, experts_adding_backward):
    _each.register_fake(_fake_backward)
    register_flops(_each, _backward_flops)
