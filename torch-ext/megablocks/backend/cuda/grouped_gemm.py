"""The Hopper grouped GEMMs. reference/grouped_gemm.py has the contract. What they decline goes to Triton's."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from ..._ops import ops
from ..activation import Activation

_NO_EXTRA = (None, None)


def matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    row_weights: Tensor | None = None,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    operands = (x, gather, *_parts(weights), *(extra or _NO_EXTRA), _dense(bias), row_weights, offsets, out)
    if not ops.cuda_grouped_matmul.default(*operands):
        _triton().matmul(x, weights, offsets, out, gather=gather, bias=bias, row_weights=row_weights, extra=extra)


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
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    operands = (x, gather, *_parts(weights), *(extra or _NO_EXTRA), _dense(bias), offsets)
    if not ops.cuda_activated_matmul.default(*operands, *activation, preact, activated):
        _triton().activated_matmul(
            x, weights, offsets, preact, activated, gather=gather, bias=bias, activation=activation, extra=extra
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
    extra: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = (offsets, preact, row_weights)
    results = ops.cuda_activation_grad_matmul.default(
        grad, gather, weight, *(extra or _NO_EXTRA), *operands, *activation
    )
    if results[0] is not None:
        return results
    return _triton().activation_grad_matmul(grad, weight, *operands, gather=gather, activation=activation, extra=extra)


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
    sums = x.new_empty(offsets.shape[0] - 1, (x if sum_of == "x" else y).shape[1]) if sum_of else None
    if ops.cuda_weight_grad_matmul.default(x, gather, y, offsets, row_weights, sum_of == "x", add, *_parts(outs), sums):
        return sums
    return _triton().weight_grad_matmul(
        x, y, offsets, outs, gather=gather, add=add, sum_of=sum_of, row_weights=row_weights
    )


def _triton() -> ModuleType:
    return importlib.import_module("..triton.grouped_gemm", __package__)  # only when needed: Triton is slow to import


def _parts(weights: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return weights[0], weights[1] if len(weights) > 1 else None


def _dense(bias: Tensor | None) -> Tensor | None:
    """A copy of a bias costs less than leaving the fastest kernel."""
    if bias is None or (bias.is_contiguous() and bias.data_ptr() % 4 == 0):
        return bias
    return bias.clone(memory_format=torch.contiguous_format)
