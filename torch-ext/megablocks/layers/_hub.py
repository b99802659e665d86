"""The layers that `kernels` puts in place of gpt-oss's MoE block.

`kernels` binds a layer's `forward` to the host's own module, so `self` is foreign: it has a `router` and `experts`,
and none of our methods. That is why the work is in functions, and why most attributes have a fallback.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..backend.formats import Weight
from ..backend.mxfp4 import BLOCK, MXFP4Weight
from ..functional import ClampedSwiGLU, route
from ..functional._expert_parallel import Spread
from ._hub_functional import Experts, expert_capacity, jittered, router_logits, token_matrix, uniform_ids
from ._hub_host import departure_from_gpt_oss, has_experts_interface, has_forward, must_be_called
from ._hub_shared_expert import add_shared_expert
from ._invariant import dense_products


class MegaBlocksMoeMLP(nn.Module):
    """gpt-oss's router and experts. No token is dropped, unless `experts` has a `capacity_factor`."""

    can_torch_compile = True
    has_backward = True

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From `x` [..., H]: the output in the same shape, and the expert weights [T, K]."""
        return _block(self, x)


class CPUMegaBlocksMoeMLP(MegaBlocksMoeMLP):
    """The same layer, under the name that transformers asks for on the CPU."""


class MegaBlocksMoeMLPWithSharedExpert(MegaBlocksMoeMLP):
    """Adds a shared expert, once its weights are set. For direct use: `kernels` takes no layer with a constructor."""

    def __init__(self) -> None:
        super().__init__()
        self.set_shared_expert_weights(None, None)

    def set_shared_expert_weights(
        self,
        up_proj_weight: Tensor | None,
        down_proj_weight: Tensor | None,
        up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        weighted_sum: bool = False,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """The weights are [S, H] and [H, S]. The activation is by default the exact GELU."""
        self.shared_up_proj_weight, self.shared_down_proj_weight = up_proj_weight, down_proj_weight
        self.shared_up_proj_bias, self.shared_down_proj_bias = up_proj_bias, down_proj_bias
        self.shared_expert_weighted_sum, self.shared_activation_fn = weighted_sum, activation_fn

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        out, weights = _block(self, x)
        up, down = self.shared_up_proj_weight, self.shared_down_proj_weight
        tensors = (up, down, self.shared_up_proj_bias, self.shared_down_proj_bias)
        gradient_scale = getattr(self.experts, "gradient_scale", None)
        mean_with = weights.shape[1] if self.shared_expert_weighted_sum else None
        return add_shared_expert(out, x, tensors, self.shared_activation_fn, gradient_scale, mean_with), weights


def get_device_mesh(model: Any) -> Any:
    """The mesh that transformers 4 shards `model.experts` over, or None. It lives in the closure of a hook."""
    for hook in getattr(model.experts, "_forward_pre_hooks", {}).values():
        if inspect.isfunction(hook) and "device_mesh" in hook.__code__.co_freevars:
            return inspect.getclosurevars(hook).nonlocals["device_mesh"]
    return None


def _block(host: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, experts = token_matrix(x), host.experts
    group = getattr(host, "expert_parallel_group", None)
    # Whatever shards, offloads or alters transformers' experts does so in their call, which must then take place.
    call_experts = group is None and must_be_called(experts) and not hasattr(experts, "gate_up_proj_precision_config")
    count, weights, ids, from_host = _route(host, tokens, call_experts)
    if call_experts and (from_host or has_experts_interface(experts)):
        _refuse_options_of_ours(host)
        return experts(tokens, ids, weights).view(x.shape), weights
    if group is not None and (departure := departure_from_gpt_oss(experts)):
        raise ValueError(f"experts: expert_parallel_group expects gpt-oss's experts, got a module with {departure}")

    local = Experts.of(
        _weight(experts, "gate_up_proj"),
        _weight(experts, "down_proj"),
        getattr(experts, "gate_up_proj_bias", None),
        getattr(experts, "down_proj_bias", None),
        getattr(experts, "gradient_scale", None),
        ClampedSwiGLU(getattr(experts, "alpha", 1.0), getattr(experts, "limit", 7.0)),
    )
    if call_experts and (mesh := get_device_mesh(host)) is not None:
        group = mesh.get_group()
    factor = getattr(experts, "capacity_factor", None)
    if group is not None and dist.get_world_size(group) > 1:
        exchange = getattr(host, "expert_parallel_exchange", "all_to_all")
        spread = Spread(count, group, exchange, getattr(host, "expert_parallel_max_tokens", None))
        out, _ = local.run_parallel(tokens, ids, weights, spread, factor)
    else:
        out = local.run(tokens, ids, weights, count, expert_capacity(factor, ids.numel(), count))
    return out.view(x.shape), weights


def _refuse_options_of_ours(host: Any) -> None:
    """Experts that run their own `forward` know nothing of these."""
    for name, off in (("capacity_factor", 0), ("gradient_scale", 1)):
        if (value := getattr(host.experts, name, None)) not in (None, off):
            raise ValueError(f"experts.{name}: expected None on experts that are wrapped or altered, got {value}")


def _route(host: Any, tokens: Tensor, call_router: bool) -> tuple[int, Tensor, Tensor, bool]:
    """Returns E, the weights [T, K], the ids [T, K], and whether the host's router chose them.

    A wrapped or altered router is called: transformers records its logits in a hook. A plain one's weights are read.
    """
    router, experts = host.router, host.experts
    tokens = jittered(tokens, getattr(experts, "jitter_eps", None) if host.training else None)
    norm = getattr(experts, "normalize_expert_weights", None)
    with dense_products():
        result: Any = router(tokens) if must_be_called(router) or (call_router and has_forward(router)) else None
    from_host = isinstance(result, tuple) and len(result) >= 3
    if from_host:
        logits, weights, ids = result[:3]
        weights = F.normalize(weights, float(norm), dim=1) if norm else weights
    else:
        # An `nn.Linear` gives logits. transformers 4's router gives a pair, without them.
        is_logits = isinstance(result, Tensor)
        logits = result if is_logits else router_logits(tokens, router.weight, getattr(router, "bias", None))
        top_k = getattr(router, "top_k", getattr(getattr(router, "base_layer", None), "top_k", 4))  # PEFT wraps it
        weights, ids = route(logits, top_k, normalize=norm or True)
    if getattr(host, "uniform_expert_assignment", False):
        ids = uniform_ids(ids, logits.shape[1])
    return logits.shape[1], weights, ids, from_host


def _weight(experts: Any, name: str) -> Weight:
    """A tensor, or MXFP4 in one of two forms: under the checkpoint's names, or as transformers' quantizer holds it."""
    if hasattr(experts, f"{name}_blocks"):
        return MXFP4Weight(getattr(experts, f"{name}_blocks"), getattr(experts, f"{name}_scales"))
    weight, precision = getattr(experts, name), getattr(experts, f"{name}_precision_config", None)
    if precision is None:
        return weight
    return MXFP4Weight(_stored_bytes(weight).unflatten(2, (-1, BLOCK // 2)), _stored_bytes(precision.weight_scale))


def _stored_bytes(tensor: Any) -> Tensor:
    """A `triton_kernels` tensor [E, in, out] in the checkpoint's order. On the CPU, that is how it lies."""
    return tensor.storage.layout.unswizzle_data(tensor.storage.data).mT.contiguous()
