"""The grouped GEMMs for any GPU, float dtype, size and strides. reference/grouped_gemm.py has the contract.

_plans.py chooses the tiles, and _products.py has the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..activation import Activation, Gate
from ..reference._precision import wide_dtype
from . import _plans
from ._activation import constants
from ._operands import group_operand, rows_operand, weight_operands
from ._precision import dot_precision
from ._products import activated_kernel, activation_grad_kernel, matmul_kernel, weight_grad_kernel
from ._tiles import strided, vector_length
from .group_sums import group_sums


def matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> None:
    experts, outer, inner = weights[0].shape
    tiles, options = _plan("matmul" if len(weights) * inner > _plans.SHORT else "short_matmul", [x, out], weights)
    form, (weight, *second) = weight_operands(weights, tiles.columns, tiles)
    with torch.cuda.device_of(x):
        matmul_kernel[(_row_tiles(out, experts, tiles) * _count(outer, tiles.columns),)](
            *(rows_operand(x, gather, len(weights), tiles), gather, weight, second[0] if second else None),
            *(strided(bias), row_weights, offsets, strided(out), experts, inner, outer),
            FORM=form,
            **options,
        )


def activated_matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    preact: Tensor | None,
    activated: Tensor | None,
    *,
    gather: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
) -> None:
    if activated is None:
        assert preact is not None
        biases = [None] * len(weights) if bias is None else bias.tensor_split(len(weights), 1)
        for weight, part, part_bias in zip(weights, preact.tensor_split(len(weights), 1), biases):
            matmul(x, [weight], offsets, part, gather=gather, bias=part_bias)
        return
    (experts, _, inner), features = weights[0].shape, activated.shape[1]
    tiles, options = _plan("activated", [x, activated] if preact is None else [x, activated, preact], weights)
    tile_features, in_halves = activation.features(tiles.columns), activation.gate == Gate.CONCATENATED
    form, operands = weight_operands(weights, tile_features if in_halves else tiles.columns, tiles)
    with torch.cuda.device_of(x):
        activated_kernel[(_row_tiles(activated, experts, tiles) * _count(features, tile_features),)](
            *(rows_operand(x, gather, 1, tiles), gather, operands[0], operands[-1] if in_halves else None),
            *(strided(bias), offsets, strided(preact), strided(activated)),
            *(experts, inner, features, features if len(weights) == 1 else 0),
            FORM=form,
            **constants(activation),
            **options,
        )


def activation_grad_matmul(
    grad: Tensor,
    weight: Tensor,
    offsets: Tensor,
    preact: Tensor,
    row_weights: Tensor | None,
    *,
    gather: Tensor | None,
    activation: Activation,
) -> tuple[Tensor, Tensor, Tensor]:
    (experts, features, inner), rows = weight.shape, preact.shape[0]
    grad_preact, weighted = preact.new_empty(preact.shape), preact.new_empty(rows, features)
    tiles, options = _plan("activation_grad", [grad, preact, weighted], [weight])
    partials = preact.new_empty(rows, _count(features, tiles.columns), dtype=wide_dtype(preact.dtype))
    form, operands = weight_operands([weight], tiles.columns, tiles)
    with torch.cuda.device_of(grad):
        activation_grad_kernel[(_row_tiles(preact, experts, tiles) * partials.shape[1],)](
            *(rows_operand(grad, gather, 1, tiles), gather, operands[0], strided(preact), row_weights, offsets),
            *(strided(grad_preact), strided(weighted), partials, experts, inner, features),
            FORM=form,
            **constants(activation),
            **options,
        )
    return grad_preact, weighted, partials


def weight_grad_matmul(
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    outs: Sequence[Tensor],
    *,
    gather: Tensor | None = None,
    add: bool = False,
    sum_of: Literal["x", "y"] | None = None,
    row_weights: Tensor | None = None,
) -> Tensor | None:
    for out, part in zip(outs, y.tensor_split(len(outs), 1)):
        (experts, x_columns, y_columns), (tiles, options) = out.shape, _plan("weight_grad", [x, part, out], [])
        with torch.cuda.device_of(x):
            weight_grad_kernel[(experts * _count(x_columns, tiles.rows) * _count(y_columns, tiles.columns),)](
                *(group_operand(x, gather, tiles.rows, tiles), gather, group_operand(part, None, tiles.columns, tiles)),
                *(offsets, strided(out), x_columns, y_columns),
                ADD=add,
                **options,
            )
    if sum_of == "x":
        return group_sums(x, offsets, gather=gather, row_weights=row_weights)
    return group_sums(y, offsets, row_weights=row_weights) if sum_of else None


def _plan(product: str, matrices: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[_plans.Tiles, dict[str, Any]]:
    dtype, card = matrices[0].dtype, _plans.architecture(matrices[0].device)
    return _plans.choose(card, product, dtype, vector_length(*matrices, *weights), dot_precision(dtype))


def _count(size: int, tile: int) -> int:
    return -(-size // tile)


def _row_tiles(result: Tensor, experts: int, tiles: _plans.Tiles) -> int:
    """As many as `row_tile` may number."""
    return result.shape[0] // tiles.rows + experts
