"""gpt-oss's MoE block as functions of tensors, under the names and signatures of the kernels hub's MegaBlocks.

`w1` is [E, H, 2F] with the gate in its even columns, `w2` is [E, F, H], and the biases are [E, 2F] and [E, H].
`sort_end_bit`, `hidden_size` and `mlp_impl` are accepted for the signatures' sake, and change nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor
from ..backend.formats import Weight
from ..backend.mxfp4 import MXFP4Weight
from ..functional import ClampedSwiGLU, moe_experts, route
from ..functional._capacity import count_slots, drop_overflow
from ..functional._exchanges import Sharding
from ..functional._expert_parallel import Spread, foldable, run_sharded, wants_gradient
from ..functional._scale_gradient import scale_gradient
from ._expert_weights import in_precision_of, resolve_dtensor
from ._invariant import dense_products


class Experts(NamedTuple):
    """This rank's experts, as `moe_experts` takes them."""

    w_up: Weight
    w_down: Weight
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: ClampedSwiGLU
    gradient_scale: float | None

    @classmethod
    def of(
        cls,
        w1: Weight,
        w2: Weight,
        w1_bias: Tensor | None,
        w2_bias: Tensor | None,
        gradient_scale: float | None,
        activation: ClampedSwiGLU,
    ) -> Experts:
        return cls(
            _nn_linear_layout("gate_up_proj (w1)", w1),
            _nn_linear_layout("down_proj (w2)", w2),
            local_parameter(w1_bias),
            local_parameter(w2_bias),
            activation,
            gradient_scale,
        )

    def run(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: int, capacity: int, max_rows: int | None = None
    ) -> Tensor:
        """`x` [T, H] through the `experts` that `ids` numbers, each taking `capacity` slots, or with 0 all."""
        if self.w_up.shape[0] != experts:  # or the ids of the missing ones would be skipped in silence
            raise ValueError(f"gate_up_proj (w1): expected {experts} experts on this rank, got {self.w_up.shape[0]}")
        if capacity > 0:
            ids, _ = drop_overflow(ids, weights, experts, capacity)
        tensors: list[Any] = [self.w_up, self.w_down, self.up_bias, self.down_bias]
        w_up, w_down, up_bias, down_bias = (
            scale_gradient(each, self.gradient_scale) if isinstance(each, Tensor) else each for each in tensors
        )
        if isinstance(self.w_up, MXFP4Weight):  # transformers keeps these in float32
            up_bias = None if up_bias is None else up_bias.to(x.dtype)
            down_bias = None if down_bias is None else down_bias.to(x.dtype)
        options: dict[str, Any] = {"up_bias": up_bias, "down_bias": down_bias, "activation": self.activation}
        return moe_experts(x, ids, weights, w_up, w_down, gate="interleaved", max_rows=max_rows, **options)

    def run_parallel(
        self, x: Tensor, ids: Tensor, weights: Tensor, spread: Spread, factor: float | None, count: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`run` for experts on several ranks. With `count` also how many of this rank's slots chose each."""
        experts, sharding = spread.experts, Sharding.of_group(spread.experts, spread.group)
        tensors = [in_precision_of(x.dtype, each) for each in (self.w_up, self.w_down, self.up_bias, self.down_bias)]
        w_up, w_down, up_bias, down_bias = tensors
        down_bias, scale = None if down_bias is None else sharding.add_once(down_bias), foldable(self.gradient_scale, x)
        local = Experts(w_up, w_down, up_bias, down_bias, self.activation, self.gradient_scale if scale == 1 else None)
        # MegaBlocks' rule: it passes slots for tokens here, so K counts twice.
        slots = ids.shape[1] * ids.numel() * sharding.hidden_degree * sharding.ranks
        capacity = expert_capacity(factor, slots, experts)

        def local_experts(rows: Tensor, ids: Tensor, weights: Tensor, slots: int | None) -> Tensor:
            return local.run(rows, ids, weights, experts // sharding.expert_degree, capacity, slots)

        trains = wants_gradient(*tensors)
        return run_sharded(x, ids, weights, local_experts, spread, trains=trains, gradient_scale=scale, count=count)


def local_parameter(parameter: Any, gradient_scale: float | None = None) -> Any:
    """This rank's part of a tensor, with its gradient scaled. None passes."""
    return None if parameter is None else scale_gradient(resolve_dtensor(parameter), gradient_scale)


def _nn_linear_layout(name: str, weight: Weight) -> Weight:
    if isinstance(weight, MXFP4Weight):
        return weight
    check_tensor(name, weight, shape=("E", "in", "out"))
    return local_parameter(weight).mT


def expert_capacity(factor: float | None, slots: int, experts: int) -> int:
    if factor is not None and not factor >= 0:
        raise ValueError(f"capacity factor: expected None or a number that is not negative, got {factor}")
    return int(factor * (slots / experts)) if factor else 0


def token_matrix(x: Tensor) -> Tensor:
    """`x` [..., H] as [T, H]."""
    check_tensor("x", x, dtypes=COMPUTE_DTYPES)
    if x.dim() == 0:
        raise ValueError("x: expected shape [..., H], got []")
    return x.unsqueeze(0).flatten(0, -2)


def jittered(x: Tensor, eps: float | None) -> Tensor:
    return x if eps is None else x * ((1 - eps) + 2 * eps * torch.rand(x.shape, dtype=x.dtype, device=x.device))


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight, bias = local_parameter(weight), local_parameter(bias)
    check_tensor("the router's weight", weight, shape=("E", x.shape[1]), device=x.device)
    if bias is not None:
        check_tensor("the router's bias", bias, shape=weight.shape[:1], device=x.device)
    with dense_products():
        return F.linear(x, weight, bias)


def uniform_ids(like: Tensor, experts: int) -> Tensor:
    return (torch.arange(like.numel(), device=like.device) % experts).view(like.shape)


def route_tokens(
    x: Tensor,
    router_weight: Tensor,
    router_bias: Tensor | None,
    moe_top_k: int,
    moe_num_experts: int,
    moe_jitter_eps: float | None = None,
    moe_normalize_expert_weights: float | None = None,
    uniform_expert_assignment: bool = False,
    training: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """From `x` [..., H]: the logits [T, E], the softmax of each token's top K of them [T, K], and their ids [T, K]."""
    check_tensor("router_weight", router_weight, shape=(moe_num_experts, "H"))
    logits = router_logits(jittered(token_matrix(x), moe_jitter_eps if training else None), router_weight, router_bias)
    weights, ids = route(logits, moe_top_k, normalize=moe_normalize_expert_weights or True)
    return logits, weights, uniform_ids(ids, moe_num_experts) if uniform_expert_assignment else ids


def _matrices(x: Tensor, ids: Tensor, weights: Tensor, top_k: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """As [T, H], [T, K] and [T, K]. The last two may come flat."""
    check_int("top_k", top_k, 1)
    check_int("num_experts", experts, 1)
    x = token_matrix(x)
    shape = (x.shape[0], top_k)
    for name, tensor in (("top_experts", ids), ("expert_weights", weights)):
        check_tensor(name, tensor, device=x.device)
        if tensor.numel() != shape[0] * top_k:
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
    return x, ids.reshape(shape), weights.reshape(shape)


def forward_once(
    x: Tensor,
    expert_weights: Tensor,
    top_experts: Tensor,
    w1: Weight,
    w2: Weight,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    gradient_scale: float | None = None,
    alpha: float = 1.702,
    sort_end_bit: int = 0,
    top_k: int = 4,
    num_experts: int = 128,
    expert_parallel_group: Any = None,
    moe_capacity_factor: float | None = 1.0,
    moe_expert_model_parallelism: bool = False,
    mlp_impl: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The experts' output [T, H], and how many slots chose each (int32 [E]). A capacity factor of 0 drops none."""
    x, ids, weights = _matrices(x, top_experts, expert_weights, top_k, num_experts)
    experts = Experts.of(w1, w2, w1_bias, w2_bias, gradient_scale, ClampedSwiGLU(alpha))
    ranks = dist.get_world_size(expert_parallel_group) if moe_expert_model_parallelism else 1
    capacity = expert_capacity(moe_capacity_factor, ids.numel() * ranks, num_experts)
    return experts.run(x, ids, weights, num_experts, capacity), count_slots(ids, weights, num_experts)


def parallel_forward_once(
    x: Tensor,
    expert_weights: Tensor,
    top_experts: Tensor,
    w1: Weight,
    w2: Weight,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    gradient_scale: float | None = None,
    alpha: float = 1.702,
    sort_end_bit: int = 0,
    top_k: int = 4,
    num_experts: int = 128,
    expert_parallel_group: Any = None,
    moe_capacity_factor: float | None = 1.0,
    moe_expert_model_parallelism: bool = True,
    hidden_size: int | None = 1152,
    mlp_impl: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`forward_once` for `num_experts` experts spread over the group. The weights are this rank's share."""
    x, ids, weights = _matrices(x, top_experts, expert_weights, top_k, num_experts)
    experts = Experts.of(w1, w2, w1_bias, w2_bias, gradient_scale, ClampedSwiGLU(alpha))
    return experts.run_parallel(x, ids, weights, Spread(num_experts, expert_parallel_group), moe_capacity_factor, True)


def moe_forward(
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
) -> tuple[Tensor, Tensor, Tensor]:
    """`route_tokens`, then `forward_fn`: by default `forward_once`, or with parallelism `parallel_forward_once`.

    Returns the output in `x`'s shape, the expert weights [T, K], and the same weights placed among zeros [E, T].
    """
    options = (moe_jitter_eps, moe_normalize_expert_weights, uniform_expert_assignment, training)
    logits, weights, ids = route_tokens(x, router_weight, router_bias, moe_top_k, moe_num_experts, *options)
    default: Callable[..., Any] = parallel_forward_once if moe_expert_model_parallelism else forward_once
    out, _ = (forward_fn or default)(
        x=x,
        expert_weights=weights,
        top_experts=ids,
        w1=w1,
        w2=w2,
        w1_bias=w1_bias,
        w2_bias=w2_bias,
        gradient_scale=gradient_scale,
        alpha=alpha,
        sort_end_bit=sort_end_bit,
        top_k=moe_top_k,
        num_experts=moe_num_experts,
        expert_parallel_group=expert_parallel_group,
        moe_capacity_factor=moe_capacity_factor,
        moe_expert_model_parallelism=moe_expert_model_parallelism,
        mlp_impl=mlp_impl,
    )
    return out.view(x.shape), weights, torch.zeros_like(logits).scatter(1, ids, weights).T
