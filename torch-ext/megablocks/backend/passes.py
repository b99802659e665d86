"""A layer's passes on an operator's flat arguments. Each is the native one, or where that declines the composed one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import composed, native, settings
from .casts import CastWeight, check_current
from .groups import send_sizes
from .operands import LAYER_SCHEMA, ROUTING_SCHEMA, ROW_MAP_SCHEMA, Layer, Routing, RowMap, Wanted

# Every operator's arguments start so.
OPERANDS = f"Tensor x, {ROUTING_SCHEMA}, {ROW_MAP_SCHEMA}, {LAYER_SCHEMA}"
NAMES = [argument.split()[1] for argument in OPERANDS.split(", ")]
ROUTING, ROW_MAP, LAYER, END = *map(NAMES.index, ("expert_ids", "offsets", "w_gate")), len(NAMES)
_DOWN_BIAS, _SCALES, _FORMAT = map(NAMES.index, ("down_bias", "gate_scales", "format"))


def unpack(operands: Sequence[Any]) -> tuple[Tensor, Routing, RowMap, Layer]:
    routing, row_map = Routing(*operands[ROUTING:ROW_MAP]), RowMap(*operands[ROW_MAP:LAYER])
    return operands[0], routing, row_map, Layer.unpack(operands[LAYER:END])


def forward(
    operands: Sequence[Any], *, training: bool, count: bool = False, out: Tensor | None = None
) -> Sequence[Any]:
    """The result, with `count` each expert's slots, and then the fields of `Kept` and of `RowMap`."""
    x, ids, weights, counts, max_rows = operands[:ROW_MAP]
    if operands[_FORMAT] == CastWeight.format:
        check_current(operands[_SCALES : _SCALES + 3])
    if counts is not None and counts.is_cpu:
        counts = send_sizes("counts", counts, x.shape[0], x.device)
    if settings.batch_invariant and (x.data_ptr() % 16 or x.stride(0) != x.shape[1]):  # these choose kernels
        x = x.clone(memory_format=torch.contiguous_format)
    first = (x, ids, weights, counts, max_rows)
    if native.serves(x):
        ran, result, *rest = native.forward(*first, *operands[LAYER:END], training, count, out)
        if ran and out is not None:
            torch.autograd.graph.increment_version(out)
        if ran:
            return out if result is None else result, *rest
    result, kept, row_map = composed.forward(*unpack((*first, *operands[ROW_MAP:])), training)
    return result, row_map.offsets.diff() if count else None, *kept, *row_map


def backward(operands: Sequence[Any], grad: Tensor, preact: Any, thin: Any, wanted: Sequence[Any]) -> Sequence[Any]:
    """From the fields of `Wanted`, those of `Gradients`: with `preact` the down projection's, and else the up one's."""
    x, rest = operands[0], operands[ROUTING:END]
    if preact is None:
        cast = grad.__dict__.get("fp8_cast")
        if native.serves(x) and (results := native.up_backward(grad, x, thin, *rest, *wanted, cast))[0]:
            return results[1:]
        return composed.up_backward(grad, x, thin, *unpack(operands)[1:], Wanted(*wanted))

    bias, dots = operands[_DOWN_BIAS], None
    if bias is not None and Wanted(*wanted).routing:  # all E of a token's products cost less than a pass over the rows
        with torch.autocast(grad.device.type, enabled=False):
            dots = grad @ bias.T
    if native.serves(x) and (results := native.down_backward(grad, preact, thin, *rest, *wanted, dots))[0]:
        results[1].fp8_cast = results[-1]  # for the up projection, which makes its own if this is lost on the way
        return results[1:-1]
    _, routing, row_map, layer = unpack(operands)
    gradients = composed.down_backward(grad, preact, thin, routing, row_map, layer, Wanted(*wanted), dots)
    if layer.up.weight is None:
        composed.without_spare_rows(gradients.rows, row_map.offsets)
    return gradients
