"""`moe_experts` when nothing is kept for a backward pass: one operator, which chooses its kernels as it runs.

The choice lies inside the operator, so one compiled graph serves every number of tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..backend.activation import Activation
from ..backend.cuda import decode
from ..backend.cuda.grouped_gemm import dense_bias
from ..backend.mxfp4 import MXFP4Weight, Weight, split_scales


def infer_unchecked(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_gate: Weight | None,
    w_up: Weight,
    w_down: Weight,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> Tensor | None:
    """The layer's output [..., H] if one compiled call can give it. Python's checks would double the host's time.

    The call makes its own. None sends the caller the long way, which also says what is wrong with an argument.
    """
    if is_compiling() or type(x) is not Tensor or not x.is_cuda or not dispatch.runs_cuda(x.get_device()):
        return None
    if is_in_torch_dispatch_mode() or _are_functorch_transforms_active() or _is_tracing():  # they need an operator
        return None
    if torch.is_grad_enabled() and _any_requires_grad(x, expert_weights, w_gate, w_up, w_down, up_bias, down_bias):
        return None
    try:
        return decode.experts(x, expert_ids, expert_weights, w_gate, w_up, w_down, up_bias, down_bias, activation)
    except (AttributeError, RuntimeError, ValueError):  # an argument of the wrong type or device
        return None


def infer(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    weights: Sequence[Weight],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> Tensor:
    """The layer's output [T, H]. `weights` is (up, down) or (gate, up, down), all tensors or all MXFP4."""
    return experts_inference(x, expert_ids, expert_weights, *split_scales(weights), up_bias, down_bias, *activation)


@custom_op(add_op_namespace_prefix("experts_inference"), mutates_args=())
def experts_inference(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    function: int,
    gate: int,
    alpha: float,
    limit: float,
) -> Tensor:
    """With `scales`, `weights` are the blocks of MXFP4 weights."""
    joined: Sequence[Weight] = list(map(MXFP4Weight, weights, scales)) if scales else weights
    return _run(x, expert_ids, expert_weights, joined, up_bias, down_bias, Activation(function, gate, alpha, limit))


@experts_inference.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _refuse_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "moe_experts has no gradient through MXFP4 weights. Run it under torch.no_grad(), "
        "or train on dequantize_mxfp4(weight)."
    )


experts_inference.register_autograd(_refuse_backward)


def _run(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    weights: Sequence[Any],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> Tensor:
    device = x.device
    if x.is_cuda and dispatch.runs_cuda(device.index):
        w_gate, biases = weights[0] if len(weights) == 3 else None, (dense_bias(up_bias), dense_bias(down_bias))
        out = decode.experts(x, expert_ids, expert_weights, w_gate, weights[-2], weights[-1], *biases, activation)
        if out is not None:
            return out
    row_map = dispatch.implementation("row_map", device).row_map
    offsets, row_tokens, _, slot_rows = row_map(expert_ids, expert_weights, weights[0].shape[0])
    *w_up, w_down = weights
    _, hidden, features = w_down.shape
    activated = x.new_empty(row_tokens.shape[0], features)
    rows = x.new_empty(row_tokens.shape[0], hidden)
    if isinstance(w_down, MXFP4Weight):
        up = down = dispatch.implementation("mxfp4_gemm", device)
    else:
        up = dispatch.grouped_gemm(x, *w_up, activated=(row_tokens.shape[0], features))
        down = dispatch.grouped_gemm(activated, w_down)
    up.activated_matmul(x, w_up, offsets, None, activated, gather=row_tokens, bias=up_bias, activation=activation)
    down.matmul(activated, [w_down], offsets, rows, bias=down_bias)
    return dispatch.implementation("combine", device).combine(rows, slot_rows, expert_weights)
