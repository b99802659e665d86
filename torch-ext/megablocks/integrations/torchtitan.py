"""torchtitan's routed experts over ours. Importing this imports torchtitan, whose `--override` then finds `experts`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import spmd_types
import torch_remat
from torch import Tensor, nn
from torchtitan.config.override import derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common import activation
from torchtitan.models.common.moe import moe, token_dispatcher

from ..backend import settings
from ..functional import ClampedSwiGLU, grouped_experts, moe_experts

__all__ = ["RoutedExperts", "convert", "experts"]

# They are read, not called. So they go by exact name: LoRA and the quantised formats subclass them.
_PLAIN_LINEARS = (
    "torchtitan.models.common.linear.linear.GroupedLinear",
    "torchtitan.models.gpt_oss.moe.GptOssGroupedLinear",
)


class RoutedExperts(moe.RoutedExperts):
    """torchtitan's module, with its children and parameters, and another `forward`."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(moe.RoutedExperts.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        _check_linears(self)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """torchtitan shards the arguments by these names. As in its own module, padding runs like any token."""
        _check_modes()
        dispatcher, postprocess = self.token_dispatcher, self.output_postprocess
        if postprocess is None and _only_sorts(dispatcher):
            out = self._region(moe_experts, x_TD, topk_expert_ids_TK, topk_scores_TK)
            torch_remat.recompute_needs_tensor(out)
            return out
        rows, counts, sent = dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        with maybe_set_sparse_mesh():
            rows = self._region(grouped_experts, rows, counts)
            if postprocess is not None:
                torch_remat.recompute_needs_tensor(rows)
                rows = postprocess(rows)
        return dispatcher.combine(rows, sent, x_TD)

    def _region(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """All that the pass makes for backward is the result of `w13`. So it is saved or recomputed as that region."""
        name, recompute = self.w13.remat_region_name("grouped_mm"), self.w13.remat_should_recompute("grouped_mm")
        return torch_remat.region(self._in_bfloat16, name, recompute=recompute)(function, *tensors)

    def _in_bfloat16(self, function: Callable[..., Tensor], x: Tensor, *routing: Tensor) -> Tensor:
        up, down, options = self.w13, self.w2, _between_projections(self.activation_fn)
        for name, linear in (("up_bias", up), ("down_bias", down)):
            if hasattr(linear, "bias"):
                options[name] = linear.bias.flatten(1).bfloat16()
        weights = up.weight.flatten(1, 2).bfloat16(), down.weight.bfloat16()
        return function(x.bfloat16(), *routing, *weights, **options).to(x.dtype)


@override(target=moe.RoutedExperts.Config, exact=True, description="Routed experts on megablocks")
def experts(config: moe.RoutedExperts.Config) -> RoutedExperts.Config:
    """For `--override megablocks.integrations.torchtitan.experts`."""
    return derive(config, RoutedExperts.Config)


def convert(model: nn.Module) -> nn.Module:
    """Puts a built model's routed experts on ours, in place, and returns it. Its `state_dict` is unchanged."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    found = [module for module in model.modules() if type(module) in (moe.RoutedExperts, RoutedExperts)]
    if not found:
        raise ValueError(f"model: expected torchtitan's RoutedExperts, got none in {type(model).__name__}")
    for module in found:
        _check_linears(module)
        if "forward" in vars(module):  # a wrapper that holds the old one
            raise ValueError("model: expected one that is not yet parallelized, got experts with a wrapped forward")
    for module in found:
        module.__class__ = RoutedExperts
    return model


def _only_sorts(dispatcher: Any) -> bool:
    """Then `moe_experts` does its work too, without copies of the tokens."""
    if type(dispatcher) is token_dispatcher.AllToAllTokenDispatcher:
        return dispatcher.ep_mesh is None
    return type(dispatcher) is token_dispatcher.LocalTokenDispatcher


def _between_projections(function: Any) -> dict[str, Any]:
    if type(function) is activation.SwiGLU:
        return {"activation": "silu"}
    if type(function) is activation.ClampedSwiGLU:
        return {"activation": ClampedSwiGLU(function.alpha, function.limit)}
    return {"activation": lambda preact: function(preact.unflatten(1, (2, -1))), "gate": None}


def _check_linears(module: Any) -> None:
    for name in ("w13", "w2"):
        kind = type(getattr(module, name))
        if f"{kind.__module__}.{kind.__qualname__}" not in _PLAIN_LINEARS:
            raise NotImplementedError(f"{name}: expected a plain GroupedLinear, got {kind.__name__}")


def _check_modes() -> None:
    if spmd_types.is_type_checking():
        raise NotImplementedError("megablocks' experts do not run under SPMD type checking")
    if is_in_batch_invariant_mode() and not settings.batch_invariant:
        raise RuntimeError("torchtitan's batch-invariant mode needs megablocks.functional.set_batch_invariant(True)")
