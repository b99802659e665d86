"""The expert pass under torch: its operators and its one autograd node.

Each pass is the native one, or where that declines the composed one. That choice lies inside the operators, so one
compiled graph serves every number of tokens. An eager call on plain tensors has nobody to show an operator to, and
goes around them: they would cost a small step a quarter of its host time.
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
from .._transforms import is_eager, needs_gradient
from ..backend import composed, native, settings
from ..backend.groups import send_sizes
from ..backend.operands import (
    LAYER_SCHEMA,
    LAYER_TENSORS,
    ROUTING_SCHEMA,
    ROW_MAP_SCHEMA,
    Gradients,
    Layer,
    Routing,
    RowMap,
    Wanted,
)
from ..backend.reference.row_map import new_row_map

# Every operator's arguments start so.
_OPERANDS = f"Tensor x, {ROUTING_SCHEMA}, {ROW_MAP_SCHEMA}, {LAYER_SCHEMA}"
_FORWARD = f"{_OPERANDS}, Tensor? gate_into, Tensor? up_into, Tensor? down_into"
_NAMES = [argument.split()[1] for argument in _FORWARD.split(", ")]
_ROUTING, _ROW_MAP, _LAYER, _REST = map(_NAMES.index, ("expert_ids", "offsets", "w_gate", "gate_into"))
_W_UP, _DOWN_BIAS = map(_NAMES.index, ("w_up", "down_bias"))
_NO_MAP = RowMap()


def infer_unchecked(x: Tensor, routing: Routing, layer: Layer) -> Tensor | None:
    """The result, if the native pass gives it from the arguments as they came. Checks would double the host's time."""
    if torch.compiler.is_compiling() or routing.max_rows is not None or not layer.activation.function:
        return None
    if layer.up.gate is not None and layer.up.bias is not None:  # the pass would take it for a bias of both
        return None
    packed = layer.pack()
    tensors = (x, routing.ids, routing.weights, routing.counts, *packed[:LAYER_TENSORS])
    if x is None or not is_eager(tensors) or not native.serves(x) or needs_gradient(tensors):
        return None
    return native.forward(x, *routing, *packed, False, False, None)[1]


def infer(x: Tensor, routing: Routing, layer: Layer, out: Tensor | None) -> Tensor:
    """The result: `out` itself, if the pass could write it in place."""
    arguments = (x, *routing, *_NO_MAP, *layer.pack())
    tensors = _tensors(arguments)
    if x.is_meta or not is_eager((*tensors, out)) or needs_gradient(tensors):
        return experts_inference(*arguments)
    if out is not None and not _can_take_result(out, x, tensors):
        out = None
    return _forward(arguments, training=False, out=out)[0]


def _can_take_result(out: Tensor, x: Tensor, operands: Sequence[Any]) -> bool:
    """It may be `x` itself, all of which has been read by then. The last kernel still reads the other operands."""
    others = operands[1:] if out is x else operands
    dense = out.is_contiguous() and out.data_ptr() % 16 == 0
    return dense and not any(each is not None and may_overlap(out, each) for each in others)


def train(
    x: Tensor, routing: Routing, layer: Layer, buffers: Sequence[Tensor | None], count: bool
) -> tuple[Tensor, Tensor | None]:
    """The differentiable result, and with `count` each expert's slots."""
    arguments = (x, *routing, *_NO_MAP, *layer.pack(), *buffers)
    if not x.is_meta and is_eager((*_tensors(arguments), *buffers)):
        return _Experts.apply(*arguments, count)
    result, _, offsets, *_ = experts(*arguments)
    return result, offsets.diff() if count else None


def train_half(
    x: Tensor, routing: Routing, row_map: RowMap, layer: Layer, buffers: Sequence[Tensor | None]
) -> tuple[Tensor, RowMap]:
    """`train` for a layer with one projection. The first half makes the row map that the second takes."""
    result, _, *made = experts(x, *routing, *row_map, *layer.pack(), *buffers)
    return result, RowMap(made[0]) if routing.ids is None else RowMap(*made)


def _tensors(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return (*arguments[: _ROUTING + 3], *arguments[_LAYER : _LAYER + LAYER_TENSORS])


def _unpack(arguments: Sequence[Any]) -> tuple[Tensor, Routing, RowMap, Layer]:
    routing, row_map = Routing(*arguments[_ROUTING:_ROW_MAP]), RowMap(*arguments[_ROW_MAP:_LAYER])
    return arguments[0], routing, row_map, Layer.unpack(arguments[_LAYER:_REST])


# The passes, from packed arguments.


def _forward(
    arguments: Sequence[Any], *, training: bool, count: bool = False, out: Tensor | None = None
) -> tuple[Any, Any, Any, Sequence[Any]]:
    """(result, preact, counts, row map)."""
    x, ids, weights, counts, max_rows = arguments[:_ROW_MAP]
    if counts is not None and counts.is_cpu:
        counts = send_sizes("counts", counts, x.shape[0], x.device)
    if settings.batch_invariant and (x.data_ptr() % 16 or x.stride(0) != x.shape[1]):  # these choose kernels
        x = x.clone(memory_format=torch.contiguous_format)
    first = (x, ids, weights, counts, max_rows)
    if native.serves(x):
        ran, result, preact, sizes, *kept = native.forward(*first, *arguments[_LAYER:_REST], training, count, out)
        if ran and out is not None:
            torch.autograd.graph.increment_version(out)
        if ran:
            return out if result is None else result, preact, sizes, kept
    result, preact, row_map = composed.forward(*_unpack((*first, *arguments[_ROW_MAP:])), training)
    return result, preact, row_map.offsets.diff() if count else None, row_map


def _backward(arguments: Sequence[Any], grad: Tensor, preact: Tensor | None, wanted: Wanted) -> Gradients:
    """With `preact` the down projection's pass, and without it the up projection's."""
    x, rest = arguments[0], arguments[_ROUTING:_REST]
    if preact is None:
        ran, *grads = native.up_backward(grad, x, *rest, *wanted) if native.serves(x) else (False,)
        return Gradients(*grads) if ran else composed.up_backward(grad, *_unpack(arguments), wanted)

    bias, dots = arguments[_DOWN_BIAS], None
    if wanted.routing and bias is not None:  # all E of a token's products cost less than a pass over the rows
        with torch.autocast(grad.device.type, enabled=False):
            dots = grad @ bias.T
    ran, *grads = native.down_backward(grad, preact, *rest, *wanted, dots) if native.serves(x) else (False,)
    if ran:
        return Gradients(*grads)
    _, routing, row_map, layer = _unpack(arguments)
    gradients = composed.down_backward(grad, preact, routing, row_map, layer, wanted, dots)
    if layer.up.weight is None:
        composed.without_spare_rows(gradients.rows, row_map.offsets)
    return gradients


# The autograd node.


def _save(ctx: Any, arguments: Sequence[Any], preact: Tensor | None, row_map: Sequence[Any]) -> None:
    """The buffers are not saved tensors: other backward passes may add to them before this one runs."""
    x, ids, weights, _, ctx.max_rows = arguments[:_ROW_MAP]
    numbers = _LAYER + LAYER_TENSORS
    ctx.save_for_backward(preact, x, ids, weights, *row_map, *arguments[_LAYER:numbers])
    ctx.numbers, ctx.buffers = arguments[numbers:_REST], arguments[_REST : _REST + 3]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs, found = dict(zip(_NAMES, ctx.needs_input_grad)), {}
    if grad is not None:
        grad, (gate_into, up_into, down_into) = grad.contiguous(), ctx.buffers
        preact, x, ids, weights, *tensors = ctx.saved_tensors
        arguments = (x, ids, weights, None, ctx.max_rows, *tensors, *ctx.numbers)
        eager = not (torch.is_grad_enabled() or grad.is_meta) and is_eager((grad, x, ids, weights, *tensors))
        run = _backward if eager else _backward_as_operator
        second_half = arguments[_W_UP] is None  # of a layer: its input stands for preact
        if (preact := x if second_half else preact) is not None:
            wanted = Wanted(True, needs["expert_weights"], False, needs["w_down"], needs["down_bias"], None, down_into)
            grad, found["expert_weights"], _, found["w_down"], found["down_bias"] = run(arguments, grad, preact, wanted)
        if second_half:
            found["x"] = grad
        else:
            del preact  # or it would lie beside the up projection's buffers, and raise the peak by a fifth
            if eager:
                ctx.maybe_clear_saved_tensors()
            wanted = Wanted(needs["x"], False, needs["w_gate"], needs["w_up"], needs["up_bias"], gate_into, up_into)
            if eager and wanted.rows and any(wanted[2:5]) and hasattr(ctx, "while_sending"):  # see _expert_parallel.py
                found["x"] = run(arguments, grad, None, Wanted(True, False, False, False, False)).rows
                with ctx.while_sending(found["x"]):
                    rest = run(arguments, grad, None, wanted._replace(rows=False))
                _, _, found["w_gate"], found["w_up"], found["up_bias"] = rest
            elif any(wanted[:5]):
                found["x"], _, found["w_gate"], found["w_up"], found["up_bias"] = run(arguments, grad, None, wanted)
    return (*map(found.get, _NAMES), None)[: len(ctx.needs_input_grad)]


class _Experts(torch.autograd.Function):
    """`experts` and its formula without the dispatcher. Its last argument asks for the counts."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        result, preact, counts, row_map = _forward(arguments, training=True, count=arguments[-1])
        _save(ctx, arguments, preact, row_map)
        return result, counts

    backward = staticmethod(_differentiate)


# The operators. An operator's result must be a tensor, so an empty one stands for None.


def _tensor_results(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)


@custom_op(add_op_namespace_prefix("experts_inference"), mutates_args=(), schema=f"({_OPERANDS}) -> Tensor")
def experts_inference(*arguments: Any) -> Tensor:
    return _forward(arguments, training=False)[0]


def _refuse_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "moe_experts was traced in a call that needed no gradient, so it kept nothing for backward. "
        "Trace it with inputs that require one."
    )


experts_inference.register_fake(lambda x, *rest: x.new_empty(x.shape))
experts_inference.register_autograd(_refuse_backward)


@custom_op(add_op_namespace_prefix("experts"), mutates_args=(), schema=f"({_FORWARD}) -> ({', '.join(['Tensor'] * 6)})")
def experts(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, preact, and the row map unless it was given."""
    result, preact, _, row_map = _forward(arguments, training=True)
    return _tensor_results((result, preact, *(row_map if arguments[_ROW_MAP] is None else _NO_MAP)), result)


@experts.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    x, routing, given, layer = _unpack(arguments)
    (up, down, _), (ids, weights, *_), rows, made = layer, routing, routing.rows(x), _NO_MAP
    if given.offsets is None:
        offsets = x.new_empty(layer.experts + 1, dtype=torch.int32)
        made = RowMap(offsets) if ids is None else RowMap(*new_row_map(ids, weights, layer.experts, rows))
    preact = None if up.weight is None else x.new_empty(rows, up.columns)
    if down.weight is None:
        return _tensor_results((preact, None, *made), x)
    return _tensor_results((x.new_empty(rows if ids is None else ids.shape[0], down.columns), preact, *made), x)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, routing, row_map, (up, down, _) = _unpack(inputs)
    if row_map.offsets is None:
        row_map = RowMap(output[2]) if routing.ids is None else RowMap(*output[2:])
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, inputs, None if up.weight is None or down.weight is None else output[1], row_map)


experts.register_autograd(_differentiate, setup_context=_setup_context)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad, preact, *wanted = arguments[_REST:]
    return _tensor_results(_backward(arguments[:_REST], grad, preact, Wanted(*wanted)), grad)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    (x, routing, _, layer), (grad, preact, *flags) = _unpack(arguments), arguments[_REST:]
    wanted, (rows, projection) = Wanted(*flags), (x, layer.up) if preact is None else (preact, layer.down)
    new_weights = zip((projection.gate, projection.weight), wanted.new_weights(projection))
    gradients = (
        rows.new_empty(rows.shape) if wanted.rows else None,
        routing.weights.new_empty(routing.weights.shape) if wanted.routing else None,
        *(composed.new_gradient(weight) if is_new else None for weight, is_new in new_weights),
        grad.new_empty(layer.experts, projection.columns) if wanted.bias else None,
    )
    return _tensor_results(gradients, grad)


# Both take all the operands, so that a second derivative by any of them reaches an operator, which refuses it.
_BACKWARD = (
    f"{_OPERANDS}, Tensor grad, Tensor? preact, bool rows, bool routing, bool gate_weight, bool weight, bool bias"
)
_FIVE = f"({', '.join(['Tensor'] * len(Gradients._fields))})"
experts_backward = custom_op(
    add_op_namespace_prefix("experts_backward"), mutates_args=(), schema=f"({_BACKWARD}) -> {_FIVE}"
)(_run_backward)
experts_adding_backward = custom_op(
    add_op_namespace_prefix("experts_adding_backward"),
    mutates_args=(),  # the buffers' versions stay: a compiled graph saves them, and other passes may add to them first
    schema=f"({_BACKWARD}, Tensor(a!)? gate_into, Tensor(b!)? into) -> {_FIVE}",
)(_run_backward)


def _backward_as_operator(arguments: Sequence[Any], grad: Tensor, preact: Tensor | None, wanted: Wanted) -> Gradients:
    if wanted.gate_into is None and wanted.into is None:
        results = experts_backward(*arguments, grad, preact, *wanted[:5])
    else:
        results = experts_adding_backward(*arguments, grad, preact, *wanted)
    layer = Layer.unpack(arguments[_LAYER:])
    made = (*wanted[:2], *wanted.new_weights(layer.up if preact is None else layer.down), wanted.bias)
    return Gradients(*(result if is_made else None for result, is_made in zip(results, made)))


def _flops(*arguments: Any) -> int:
    """Spare rows count too, so that the routing need not be read."""
    x, routing, _, (up, down, _) = _unpack(arguments)
    sizes = [0 if each.weight is None else each.columns * each.weight.shape[2] for each in (up, down)]
    return 2 * routing.rows(x) * sum(sizes)


def _backward_flops(*arguments: Any) -> int:
    (x, routing, _, layer), (_, preact, *flags) = _unpack(arguments), arguments[_REST:]
    wanted, projection = Wanted(*flags), layer.up if preact is None else layer.down
    products = wanted.rows + (wanted.gate or wanted.weight)
    return 2 * routing.rows(x) * projection.columns * projection.weight.shape[2] * products


for _operator in (experts, experts_inference):
    register_flops(_operator, _flops)
for _operator in (experts_backward, experts_adding_backward):
    _operator.register_fake(_fake_backward)
    register_flops(_operator, _backward_flops)
