"""The hub's shared expert: a two-layer MLP that every token passes through, beside its routed experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_int, check_tensor
from ..backend.formats import Weight
from ._hub_functional import local_parameter, moe_forward
from ._invariant import dense_products
from .arguments import InitFn


def create_shared_expert_weights(
    hidden_size: int,
    shared_expert_hidden_size: int,
    device: torch.device | str | int,
    dtype: torch.dtype,
    init_method: InitFn,
    output_layer_init_method: InitFn | None = None,
) -> tuple[Tensor, Tensor, None, None]:
    """Plain tensors for `set_shared_expert_weights`: up [S, H], down [H, S], and no biases."""
    check_int("hidden_size", hidden_size, 1)
    check_int("shared_expert_hidden_size", shared_expert_hidden_size, 1)
    up = torch.empty(shared_expert_hidden_size, hidden_size, device=device, dtype=dtype)
    down = torch.empty(hidden_size, shared_expert_hidden_size, device=device, dtype=dtype)
    init_method(up)
    (output_layer_init_method or init_method)(down)
    return up, down, None, None


def add_shared_expert(
    routed: Tensor,
    x: Tensor,
    tensors: tuple[Tensor | None, ...],
    activation_fn: Callable[[Tensor], Tensor] | None,
    gradient_scale: float | None,
    mean_with: int | None,
) -> Tensor:
    """`routed` plus the shared expert of `tensors` (up, down and their biases), if it has both weights.

    With `mean_with`, the result is the mean over that many routed experts and the shared one.
    """
    up, down, up_bias, down_bias = (local_parameter(tensor, gradient_scale) for tensor in tensors)
    if up is None or down is None:
        return routed
    check_tensor("shared_up_proj_weight", up, shape=("S", x.shape[-1]), device=x.device)
    check_tensor("shared_down_proj_weight", down, shape=up.shape[::-1], device=x.device)
    for name, bias, weight in (("shared_up_proj_bias", up_bias, up), ("shared_down_proj_bias", down_bias, down)):
        if bias is not None:
            check_tensor(name, bias, shape=weight.shape[:1], device=x.device)
    with dense_products():
        shared = F.linear(
            (F.gelu if activation_fn is None else activation_fn)(F.linear(x, up, up_bias)), down, down_bias
        )
    if mean_with is None:
        return shared + routed
    return torch.add(shared / (mean_with + 1), routed, alpha=mean_with / (mean_with + 1))


def moe_forward_with_shared_expert(
    x: Tensor,
    router_weight: Tensor,
    router_bias: Tensor | None,
    moe_top_k: int,
    moe_num_experts: int,
    moe_jitter_eps: float | None = None,
    moe_normalize_expert_weights: float | None = None,
    uniform_expert_assignment: bool = False,
    training: bool = False,
    w1: Weight | None = None,
    w2: Weight | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    gradient_scale: float | None = None,
    alpha: float = 1.702,
    sort_end_bit: int = 0,
    expert_parallel_group: Any = None,
    moe_capacity_factor: float | None = 1.0,
    moe_expert_model_parallelism: bool = False,
    forward_fn: Callable[..., tuple[Tensor, Tensor]] | None = None,
    hidden_size: int | None = None,
    mlp_impl: str | None = "grouped",
    shared_up_proj_weight: Tensor | None = None,
    shared_down_proj_weight: Tensor | None = None,
    shared_up_proj_bias: Tensor | None = None,
    shared_down_proj_bias: Tensor | None = None,
    shared_expert_weighted_sum: bool = False,
    shared_activation_fn: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_forward` plus a shared expert, whose activation is by default the exact GELU."""
    routed = (
        *(router_weight, router_bias, moe_top_k, moe_num_experts),
        *(moe_jitter_eps, moe_normalize_expert_weights, uniform_expert_assignment, training),
        *(w1, w2, w1_bias, w2_bias, gradient_scale, alpha, sort_end_bit),
        *(expert_parallel_group, moe_capacity_factor, moe_expert_model_parallelism, forward_fn, hidden_size, mlp_impl),
    )
    out, weights, scores = moe_forward(x, *routed)
    shared = (shared_up_proj_weight, shared_down_proj_weight, shared_up_proj_bias, shared_down_proj_bias)
    mean_with = moe_top_k if shared_expert_weighted_sum else None
    return add_shared_expert(out, x, shared, shared_activation_fn, gradient_scale, mean_with), weights, scores
