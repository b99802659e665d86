"""What checkpoints, FSDP and gradient clipping must know of where each expert-parallel weight belongs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._checks import is_dtensor
from . import mpu
from ._expert_weights import ExpertWeights, resolve_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["clip_grad_norm_", "distribute_experts"]


def distribute_experts(module: nn.Module, device_mesh: DeviceMesh) -> None:
    """Replaces each expert-parallel weight under `module` with a DTensor on the same memory.

    A DTensor has the shape and contents that the weight has without expert parallelism, so
    `torch.distributed.checkpoint` can load it at any world size. All ranks call this, before making an optimizer.

    Args:
        device_mesh: one-dimensional, with the ranks of the layers' `expert_parallel_group`.
    """
    from torch.distributed.tensor import DTensor, Shard  # slow to import

    if not isinstance(device_mesh, dist.DeviceMesh):
        raise TypeError(f"device_mesh: expected a DeviceMesh, got {type(device_mesh).__name__}")
    meshes = {1: device_mesh}  # by hidden sharding degree
    for mlp in module.modules():
        if not isinstance(mlp, ExpertWeights) or not mlp._is_parallel:
            continue
        ranks = dist.get_process_group_ranks(mlp.args.expert_parallel_group or dist.group.WORLD)
        if device_mesh.mesh.tolist() != ranks:
            raise ValueError(
                f"device_mesh: expected the expert-parallel ranks {ranks}, got {device_mesh.mesh.tolist()}"
            )
        degree = mpu.hidden_sharding_degree(mlp.args)
        if degree not in meshes:
            meshes[degree] = _experts_by_features(device_mesh, degree)
        for name, weight in list(mlp.named_parameters(recurse=False)):
            if not isinstance(weight, DTensor):
                placements = [Shard(0)] if degree == 1 else [Shard(0), Shard(mlp._feature_dim(name))]
                shard = DTensor.from_local(weight.detach(), meshes[degree], placements)
                mlp.register_parameter(name, nn.Parameter(shard, weight.requires_grad))
        mlp._mark()


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """torch's `clip_grad_norm_`, for replicated parameters, DTensors and expert-parallel weights together.

    All ranks call it, once the gradients are averaged. Each gets the whole model's norm, in float32 or wider.

    Args:
        group: the layers' `expert_parallel_group`, for weights that `distribute_experts` has not made DTensors.
    """
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type: expected a positive number or inf, got {norm_type}")
    # Parameters without a gradient count too, so that all ranks run the same collectives.
    alike: dict[Any, list[Tensor]] = {}
    for weight in [parameters] if isinstance(parameters, Tensor) else parameters:
        alike.setdefault((getattr(weight, "device_mesh", None), _groups_that_shard(weight, group)), []).append(weight)

    norms = []
    for (_, groups), weights in alike.items():
        grads = [_local_gradient(weight) for weight in weights if weight.grad is not None]
        grads = [_without_overflow(grad, norm_type) for grad in grads if grad.numel()]
        norm = nn.utils.get_total_norm(grads, norm_type, foreach=foreach)
        norm = norm.to(weights[0].device, torch.promote_types(weights[0].dtype, torch.float32))
        for each in groups:
            shares = [torch.empty_like(norm) for _ in range(dist.get_world_size(each))]
            dist.all_gather(shares, norm, each)
            norm = torch.linalg.vector_norm(torch.stack(shares), norm_type)
        norms.append(norm)
    total = nn.utils.get_total_norm(norms, norm_type)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the gradients' norm of order {norm_type} is non-finite, so they cannot be clipped")
    for weights in alike.values():
        nn.utils.clip_grads_with_norm_(weights, max_norm, total, foreach)
    return total


def _groups_that_shard(weight: Any, group: dist.ProcessGroup | None) -> tuple[Any, ...]:
    if is_dtensor(weight):
        mesh = weight.device_mesh
        return tuple(mesh.get_group(dim) for dim, each in enumerate(weight.placements) if not each.is_replicate())
    if not mpu.param_is_expert_model_parallel(weight):
        return ()
    ranks = dist.get_world_size(group)
    if (expected := getattr(weight, "_expert_parallel_ranks", ranks)) != ranks:
        raise ValueError(f"group: expected the experts' group of {expected} ranks, got one of {ranks}")
    return (group,)


def _local_gradient(weight: Any) -> Tensor:
    """A DTensor's gradient may be a sum that has yet to be taken."""
    grad = weight.grad
    return resolve_dtensor(grad.redistribute(placements=weight.placements)) if is_dtensor(grad) else grad


def _without_overflow(grad: Tensor, norm_type: float) -> Tensor:
    """A tensor of the same norm. That of finite float16 values may be more than float16 holds."""
    return torch.linalg.vector_norm(grad, norm_type, dtype=torch.float32) if grad.dtype == torch.float16 else grad


def _experts_by_features(device_mesh: DeviceMesh, hidden_degree: int) -> DeviceMesh:
    """Neighbouring ranks hold different experts, so the grid [experts, feature shards] is column-major."""
    if device_mesh.size() != dist.get_world_size():  # all ranks of the world must make the same mesh
        raise ValueError(
            f"device_mesh: with more ranks than experts, expected all {dist.get_world_size()} ranks, "
            f"got {device_mesh.mesh.tolist()}"
        )
    return dist.DeviceMesh(device_mesh.device_type, device_mesh.mesh.view(hidden_degree, -1).T.contiguous())
