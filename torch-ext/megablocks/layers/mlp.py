"""The experts as two-layer MLPs, in MegaBlocks' three calling conventions, and the shared expert."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import stk
from .._autocast import autocast_dtype
from .._checks import check_tensor
from ..functional._scale_gradient import ScaleGradient, scale_gradient
from ._expert_weights import (
    ExpertWeights,
    create_dmoe_expert_weights,
    create_moe_expert_weights,
    resolve_dtensor,
    run_grouped,
    run_projections,
)
from .arguments import Arguments

__all__ = [
    "MLP",
    "GroupedMLP",
    "ScaleGradient",
    "SharedMLP",
    "SparseMLP",
    "create_dmoe_expert_weights",
    "create_moe_expert_weights",
    "memory_optimized_grouped_mlp",
    "memory_optimized_mlp",
    "resolve_dtensor",
    "scale_gradient",
]

_BLOCK = 128  # the side of a topology's blocks


class MLP(ExpertWeights):
    """`MoE`'s experts: `w1` is [E, H, F] and `w2` [E, F, H]."""

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [E, C, H]: the same number of rows for each expert."""
        weights = self._weights(x)
        check_tensor("x", x, shape=(self._experts, "C", weights["w2"].shape[2]))
        return self._activation()(x @ weights["w1"].mT) @ weights["w2"]

    def _pack(self, name: str, matrices: Tensor) -> Tensor:
        return matrices.mT if name == "w1" else matrices

    def _unpack(self, name: str, weight: Tensor) -> Tensor:
        return self._pack(name, weight)

    def _feature_dim(self, name: str) -> int:
        return 2 if name == "w1" else 1


class SparseMLP(ExpertWeights):
    """`dMoE`'s experts: each weight is [E * F, H]."""

    def forward(self, x: Tensor, topo: stk.Matrix) -> Tensor:
        """`x` is [P, H], sorted by expert and with each group padded to whole blocks of `topo`."""
        weights, padding = self._weights(x), -self._features % _BLOCK
        if padding and topo.shape[1] != self._experts * self._features:  # rows of zeros in w2 add nothing
            weights = {name: F.pad(weight, (0, 0, 0, padding)) for name, weight in weights.items()}
        weights = {name: weight.flatten(0, 1) for name, weight in weights.items()}
        return _run_sparse(x, topo, self._activation(), self.args.memory_optimized_mlp, **weights)


class GroupedMLP(SparseMLP):
    """`SparseMLP`'s weights, for rows without padding."""

    def forward(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:  # type: ignore[override]
        """`x` is [R, H], sorted by expert."""
        return run_projections(x, tokens_per_expert, self._activation(), *self._projections(x), self.args.precision)


class SharedMLP(nn.Module):
    """An expert that every token passes through. Its weights have the default dtype, whatever `args` say."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args = args
        self.fc_kwargs = {"bias": args.bias, "device": args.device, **args.fc_kwargs}
        self.up_proj = args.fc_cls(args.hidden_size, args.shared_expert_hidden_size, **self.fc_kwargs)
        self.act = args.activation_fn
        self.down_proj = args.fc_cls(args.shared_expert_hidden_size, args.hidden_size, **self.fc_kwargs)
        self.down_proj._is_residual = True  # llm-foundry's initialisers look for this

    def forward(self, x: Tensor) -> Tensor:
        stored = getattr(getattr(self.up_proj, "weight", None), "dtype", x.dtype)
        if stored != x.dtype and x.dtype in (torch.float16, torch.bfloat16) and autocast_dtype(x.device) is None:
            with torch.autocast(x.device.type, x.dtype):
                return self.down_proj(self._activated(x))
        return self.down_proj(self._activated(x))

    def add_experts_sharedexpert(self, shared_expert_out: Tensor, expert_out: Tensor) -> Tensor:
        """The sum, or with `shared_expert_weighted_sum` the mean over the K routed experts and this one."""
        if not self.args.shared_expert_weighted_sum:
            return shared_expert_out + expert_out
        return torch.add(shared_expert_out / (self.args.moe_top_k + 1), expert_out, alpha=_routed_share(self.args))

    def _activated(self, x: Tensor) -> Tensor:
        return self.act(self.up_proj(x))


def memory_optimized_mlp(
    x: Tensor, w1: Tensor, w2: Tensor, topo: stk.Matrix, activation_fn: Callable[[Tensor], Tensor]
) -> Tensor:
    """`SparseMLP` as a function of weights [E * F, H]. Backward computes the activation again."""
    return _run_sparse(x, topo, activation_fn, True, w1, w2)


def memory_optimized_grouped_mlp(
    x: Tensor, w1: Tensor, w2: Tensor, batch_sizes: Tensor, activation_fn: Callable[[Tensor], Tensor]
) -> Tensor:
    """`GroupedMLP` as a function of weights [E, F, H]."""
    return run_grouped(x, batch_sizes, activation_fn, w1, w2)


def _run_sparse(
    x: Tensor,
    topo: stk.Matrix,
    activation_fn: Callable[[Tensor], Tensor],
    recompute: bool,
    w1: Tensor,
    w2: Tensor,
    v1: Tensor | None = None,
) -> Tensor:
    preact = stk.ops.sdd(x, w1.T, topo)
    linear = None if v1 is None else stk.ops.sdd(x, v1.T, topo).data

    def down(blocks: Tensor) -> Tensor:
        activated = activation_fn(blocks.clone() if recompute else blocks)  # it may work in place
        return stk.ops.dsd(preact._with_data(activated if linear is None else activated * linear), w2)

    return checkpoint(down, preact.data, use_reentrant=False) if recompute else down(preact.data)


def _routed_share(args: Arguments) -> float:
    return args.moe_top_k / (args.moe_top_k + 1)
