"""A layer's three passes over the four grouped products, on any device. They specify those of csrc/experts.

    forward          x --row map, gather, product--> preact --activation, product, weighted combine--> output
    down_backward    the output's gradient --> those of preact, the routing weights and the down projection
    up_backward      preact's gradient --> those of x and the up projection

Only preact, the row map and the adapters' thin rows are kept in between: down_backward makes the activated rows
again, inside its first product.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import dispatch
from .casts import master
from .formats import PackedWeight
from .operands import Adapter, Gradients, Kept, Layer, Routing, RowMap, Wanted
from .reference import fp8_gemm


def forward(x: Tensor, routing: Routing, row_map: RowMap, layer: Layer, training: bool) -> tuple[Tensor, Kept, RowMap]:
    """The result, what backward needs if `training`, and the row map, which is made unless it is given."""
    (products, (up, down, activation, _)), rows = _products(layer, x), routing.rows(x)
    if row_map.offsets is None:
        row_map = _map_rows(routing, rows, layer.experts, x.device)
    offsets, gather, preact, up_thin, down_thin, activated = row_map.offsets, row_map.tokens, None, None, None, x

    if up.weight is not None:
        preact = x.new_empty(rows, up.columns) if training else None
        activated = None if down.weight is None else x.new_empty(rows, down.weight.shape[2])  # type: ignore[assignment]
        up_thin, extra = _through(x, rows, offsets, gather, up.adapter)
        products.activated_matmul(
            x, up.parts, offsets, preact, activated, gather=gather, bias=up.bias, activation=activation, **extra
        )
    if down.weight is None:
        return without_spare_rows(preact, offsets), Kept(None, up_thin), row_map

    results, row_weights = x.new_empty(rows, down.columns), routing.weights if routing.ids is None else None
    down_thin, extra = _through(activated, rows, offsets, None, down.adapter)
    products.matmul(activated, down.parts, offsets, results, bias=down.bias, row_weights=row_weights, **extra)
    return _to_tokens(results, row_map, routing.weights), Kept(preact, up_thin, down_thin), row_map


def down_backward(
    grad: Tensor, preact: Tensor, thin: Any, routing: Routing, row_map: RowMap, layer: Layer, wanted: Wanted, dots: Any
) -> Gradients:
    """`dots` [T, E] is `grad` times the bias, if there is one and the routing weights want a gradient."""
    products, layer = _products(layer, grad)
    down, (offsets, gather, row_weights, slot_rows), ids = layer.down, row_map, routing.ids
    to_weights = dispatch.implementation("grouped_gemm", grad.device).weight_grad_matmul
    if ids is None:
        row_weights = routing.weights
    grad_thin, extra = _through(grad, len(preact), offsets, gather, _backwards(down.adapter))
    grad_preact, weighted, partials = products.activation_grad_matmul(
        grad, down.weight.mT, offsets, preact, row_weights, gather=gather, activation=layer.activation, **extra
    )

    grad_routing = grad_weight = grad_bias = grad_a = grad_b = None
    if wanted.routing:
        if ids is None:  # each row is a token with one slot
            rows = torch.arange(len(preact), dtype=torch.int32, device=grad.device)[:, None]
            ids, slot_rows = torch.bucketize(rows, offsets[1:], right=True), torch.where(rows < offsets[-1], rows, -1)
        slot_sums = dispatch.implementation("combine", grad.device).slot_sums
        addends = None if dots is None else (dots, ids)
        grad_routing = slot_sums(partials, slot_rows, routing.weights.dtype, addends).view(routing.weights.shape)
    options = {"gather": gather, "row_weights": row_weights}
    if wanted.weight:
        add, sum_of = wanted.into is not None, "x" if wanted.bias else None
        grad_weight = None if add else new_gradient(down.weight)
        outs = [wanted.into if add else grad_weight]
        grad_bias = to_weights(grad, weighted, offsets, outs, add=add, sum_of=sum_of, **options)
    elif wanted.bias:
        grad_bias = dispatch.implementation("group_sums", grad.device).group_sums(grad, offsets, **options)
    if wanted.adapter and down.adapter:
        grad_a, grad_b = map(torch.empty_like, down.adapter)
        to_weights(weighted, grad_thin, offsets, [grad_a.mT])
        weighted_thin = thin if row_weights is None else (thin * row_weights[:, None]).to(thin.dtype)
        to_weights(grad, weighted_thin, offsets, [grad_b], gather=gather)
    return Gradients(grad_preact, grad_routing, None, grad_weight, grad_bias, grad_a, grad_b)


def up_backward(
    grad_preact: Tensor, x: Tensor, thin: Any, routing: Routing, row_map: RowMap, layer: Layer, wanted: Wanted
) -> Gradients:
    products, layer = _products(layer, x)
    up, offsets, dense = layer.up, row_map.offsets, dispatch.implementation("grouped_gemm", x.device)
    grad_x = grad_bias = grad_a = grad_b = None
    grad_thin, extra = _through(grad_preact, len(grad_preact), offsets, None, _backwards(up.adapter))
    if wanted.rows:
        grad_x = x.new_empty(len(grad_preact), x.shape[1])
        products.matmul(grad_preact, [part.mT for part in up.parts], offsets, grad_x, **extra)
        grad_x = _to_tokens(grad_x, row_map, None)

    def to_weights(columns: Any, outs: Sequence[Any], add: bool, sum_of: str | None = None) -> Tensor | None:
        transposed = [out.mT for out in outs]  # the gathered operand must be the first
        return dense.weight_grad_matmul(x, columns, offsets, transposed, gather=row_map.tokens, add=add, sum_of=sum_of)

    buffers = [wanted.gate_into, wanted.into]
    new = [new_gradient(w) if is_new else None for w, is_new in zip((up.gate, up.weight), wanted.new_weights(up))]
    outs = [buffer if grad is None else grad for grad, buffer in zip(new, buffers)][-len(up.parts) :]
    if up.gate is not None and len({None if buffer is None else buffer.dtype for buffer in buffers}) > 1:
        for columns, out, buffer in zip(grad_preact.tensor_split(2, 1), outs, buffers):  # too unlike for one product
            if out is not None:
                to_weights(columns, [out], buffer is not None)
    elif outs[0] is not None:
        grad_bias = to_weights(grad_preact, outs, wanted.into is not None, "y" if wanted.bias else None)
    if wanted.bias and grad_bias is None:
        grad_bias = dispatch.implementation("group_sums", x.device).group_sums(grad_preact, offsets)
    if wanted.adapter and up.adapter:
        grad_a, grad_b = map(torch.empty_like, up.adapter)
        to_weights(grad_thin, [grad_a], False)
        dense.weight_grad_matmul(grad_preact, thin, offsets, [grad_b])
    return Gradients(grad_x, None, new[0], new[1], grad_bias, grad_a, grad_b)


def new_gradient(weight: Tensor) -> Tensor:
    """Dense, and in the weight's own order of dimensions, so that autograd adopts it without a copy."""
    weight = master(weight)
    if weight.stride(1) == 1 and weight.stride(2) != 1:
        return weight.new_empty(weight.mT.shape).mT
    return weight.new_empty(weight.shape)


def without_spare_rows(rows: Any, offsets: Tensor) -> Tensor:
    """`rows`, with zeros where no product wrote: for rows that a caller will see."""
    dispatch.implementation("row_map", rows.device).clear_spare_rows(rows, offsets)
    return rows


def _products(layer: Layer, rows: Tensor) -> tuple[ModuleType, Layer]:
    """Those that read the weights, and the layer as they take it. On a GPU only the native passes have FP8 products."""
    if rows.is_cpu and fp8_gemm.serves(layer, rows.dtype):
        return fp8_gemm, layer
    layer = layer.without_casts()
    packed = isinstance(layer.up.weight, PackedWeight) or isinstance(layer.down.weight, PackedWeight)
    return dispatch.implementation("packed_gemm" if packed else "grouped_gemm", rows.device), layer


def _through(
    x: Tensor, rows: int, offsets: Tensor, gather: Tensor | None, factors: tuple[Tensor, Tensor] | None
) -> tuple[Tensor | None, dict[str, Any]]:
    """The thin rows, which are `x` times the first factor, and the keyword that adds them times the second."""
    if factors is None:
        return None, {}
    thin = x.new_empty(rows, factors[0].shape[1])
    dispatch.implementation("grouped_gemm", x.device).matmul(x, factors[:1], offsets, thin, gather=gather)
    return thin, {"extra": (thin, factors[1])}


def _backwards(adapter: Adapter | None) -> tuple[Tensor, Tensor] | None:
    return None if adapter is None else (adapter.b.mT, adapter.a.mT)


def _map_rows(routing: Routing, rows: int, experts: int, device: torch.device) -> RowMap:
    if routing.ids is None:
        return RowMap(dispatch.implementation("group_offsets", device).group_offsets(routing.counts, rows, None))
    return RowMap(*dispatch.implementation("row_map", device).row_map(routing.ids, routing.weights, experts, rows))


def _to_tokens(rows: Tensor, row_map: RowMap, weights: Tensor | None) -> Tensor:
    if row_map.slot_rows is None:
        return without_spare_rows(rows, row_map.offsets)
    return dispatch.implementation("combine", rows.device).combine(rows, row_map.slot_rows, weights)
