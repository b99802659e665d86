"""The grouped GEMMs for any GPU, float dtype, size and strides. reference/grouped_gemm.py has the contract.

A weight may also be packed. _plans.py chooses the tiles, and _products.py has the kernels.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..activation import Activation, Gate
from ..formats import Transposed, Weight
from ..reference._precision import wide_dtype
from . import _plans
from ._activation import constants
from ._operands import extra_operand, group_operand, rows_operand, weight_operands
from ._packed import FORMAT_NAMES
from ._precision import dot_precision
from ._products import activated_kernel, activation_grad_kernel, matmul_kernel, weight_grad_kernel
from ._tiles import strided, vector_length
from .group_sums import group_sums


def matmul(
    x: Tensor,
    weights: Sequence[Weight | Transposed],
    offsets: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    experts, outer, inner = weights[0].shape
    tiles, options = _plan("matmul", [x, out, *(extra or ())], weights, outer)
    form, (weight, *second) = weight_operands(weights, tiles.columns, tiles)
    with _current_device(x):
        matmul_kernel[(_row_tiles(out, experts, tiles) * _count(outer, tiles.columns),)](
            *(rows_operand(x, gather, len(weights), tiles), gather, weight, second[0] if second else None),
            *(extra_operand(extra), strided(bias), row_weights, offsets, strided(out), experts, inner, outer),
            FORM=form,
            **options,
        )


def activated_matmul(
    x: Tensor,
    weights: Sequence[Weight],
    offsets: Tensor,
    preact: Tensor | None,
    activated: Tensor | None,
    *,
    gather: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    experts, outer, inner = weights[0].shape
    if activated is None:
        assert preact is not None
        for index, weight in enumerate(weights):
            part = slice(index * outer, (index + 1) * outer)
            part_bias, part_extra = None if bias is None else bias[:, part], extra and (extra[0], extra[1][:, part])
            matmul(x, [weight], offsets, preact[:, part], gather=gather, bias=part_bias, extra=part_extra)
        return
    features, outs = activated.shape[1], [activated] if preact is None else [activated, preact]
    tiles, options = _plan("activated", [x, *outs, *(extra or ())], weights, features)
    tile_features, in_halves = activation.features(tiles.columns), activation.gate == Gate.CONCATENATED
    form, operands = weight_operands(weights, tile_features if in_halves else tiles.columns, tiles)
    with _current_device(x):
        activated_kernel[(_row_tiles(activated, experts, tiles) * _count(features, tile_features),)](
            *(rows_operand(x, gather, 1, tiles), gather, operands[0], operands[-1] if in_halves else None),
            *(extra_operand(extra), strided(bias), offsets, strided(preact), strided(activated)),
            *(experts, inner, features, outer - features),
            FORM=form,
            **constants(activation),
            **options,
        )


def activation_grad_matmul(
    grad: Tensor,
    weight: Tensor | Transposed,
    offsets: Tensor,
    preact: Tensor,
    row_weights: Tensor | None,
    *,
    gather: Tensor | None,
    activation: Activation,
    extra: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    (experts, features, inner), rows = weight.shape, preact.shape[0]
    grad_preact, weighted = preact.new_empty(preact.shape), preact.new_empty(rows, features)
    tiles, options = _plan("activation_grad", [grad, weighted, preact, *(extra or ())], [weight], features)
    partials = preact.new_empty(rows, _count(features, tiles.columns), dtype=wide_dtype(preact.dtype))
    form, operands = weight_operands([weight], tiles.columns, tiles)
    with _current_device(grad):
        activation_grad_kernel[(_row_tiles(preact, experts, tiles) * partials.shape[1],)](
            *(rows_operand(grad, gather, 1, tiles), gather, operands[0], extra_operand(extra), strided(preact)),
            *(row_weights, offsets, strided(grad_preact), strided(weighted), partials, experts, inner, features),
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
        experts, x_columns, y_columns = out.shape
        tiles, options = _plan("weight_grad", [x, part], [out], min(x_columns, y_columns))
        with _current_device(x):
            weight_grad_kernel[(experts * _count(x_columns, tiles.rows) * _count(y_columns, tiles.columns),)](
                *(group_operand(x, gather, tiles.rows, tiles), gather, group_operand(part, None, tiles.columns, tiles)),
                *(offsets, strided(out), x_columns, y_columns),
                ADD=add,
                **options,
            )
    if sum_of == "x":
        return group_sums(x, offsets, gather=gather, row_weights=row_weights)
    return group_sums(y, offsets, row_weights=row_weights) if sum_of else None


def _plan(
    kernel: str, tensors: Sequence[Tensor], weights: Sequence[Any], width: int
) -> tuple[_plans.Tiles, dict[str, Any]]:
    """`tensors` are the other operands and results: first the one that may be gathered, then one that is not."""
    x, weight = tensors[0], weights[0].weight if isinstance(weights[0], Transposed) else weights[0]
    if isinstance(weight, Tensor):
        format, vector = "DENSE", vector_length(*tensors, *weights)
    else:
        format, vector = FORMAT_NAMES[weight.format], vector_length(*tensors)
        vector = 1 if any(size % vector for size in weight.shape[1:]) else vector
    kind = (x.dtype, vector, dot_precision(x.dtype), format)
    mean_rows = _count(tensors[1].shape[0], max(weight.shape[0], 1))
    tiles = _plans.choose(_plans.Product(kernel, _plans.architecture(x.device), *kind, width, x.shape[1], mean_rows))
    return tiles, _plans.options(tiles, *kind)


@contextlib.contextmanager
def _current_device(x: Tensor) -> Iterator[None]:
    """Making a descriptor needs a CUDA context, which a new thread such as autograd's gets only from `set_device`."""
    with torch.cuda.device_of(x):
        torch.cuda.set_device(x.get_device())
        yield


def _count(size: int, tile: int) -> int:
    return -(-size // tile)


def _row_tiles(result: Tensor, experts: int, tiles: _plans.Tiles) -> int:
    """As many as `row_tile` may number."""
    return result.shape[0] // tiles.rows + experts
