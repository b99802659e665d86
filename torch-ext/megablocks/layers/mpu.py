"""Which part of the experts a rank holds, and the mark on parameters that differ between ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..functional._exchanges import Sharding
from .arguments import Arguments

__all__ = [
    "MoeParam",
    "copy_expert_model_parallel_attributes",
    "expert_sharding_degree",
    "experts_per_rank",
    "features_per_rank",
    "get_expert_parallel_rank",
    "get_expert_parallel_world_size",
    "hidden_sharding_degree",
    "is_moe_param",
    "param_is_expert_model_parallel",
    "set_expert_model_parallel_attributes",
    "synchronized_print",
]

_MARK = "expert_model_parallel"


class MoeParam(Tensor):
    """For type annotations: a tensor that carries the mark."""

    expert_model_parallel: bool


def is_moe_param(tensor: Tensor) -> bool:
    return hasattr(tensor, _MARK)


def param_is_expert_model_parallel(param: Tensor) -> bool:
    return bool(getattr(param, _MARK, False))


def set_expert_model_parallel_attributes(tensor: Tensor, is_parallel: bool) -> None:
    if is_moe_param(tensor):
        raise AssertionError(f"tensor: expected one without the attribute {_MARK}, but it is already set")
    setattr(tensor, _MARK, is_parallel)


def copy_expert_model_parallel_attributes(destination_tensor: Tensor, source_tensor: Tensor) -> None:
    if is_moe_param(source_tensor):
        setattr(destination_tensor, _MARK, getattr(source_tensor, _MARK))


def get_expert_parallel_world_size(args: Arguments) -> int:
    return dist.get_world_size(args.expert_parallel_group) if args.moe_expert_model_parallelism else 1


def get_expert_parallel_rank(args: Arguments) -> int:
    return dist.get_rank(args.expert_parallel_group) if args.moe_expert_model_parallelism else 0


def expert_sharding_degree(args: Arguments) -> int:
    return _sharding(args).expert_degree


def hidden_sharding_degree(args: Arguments) -> int:
    degree = _sharding(args).hidden_degree
    if args.ffn_hidden_size % degree:
        raise ValueError(
            f"ffn_hidden_size: expected a multiple of the {degree} ranks that share each expert, "
            f"got {args.ffn_hidden_size}"
        )
    return degree


def experts_per_rank(args: Arguments) -> int:
    return args.moe_num_experts // expert_sharding_degree(args)


def features_per_rank(args: Arguments) -> int:
    return args.ffn_hidden_size // hidden_sharding_degree(args)


def synchronized_print(group: dist.ProcessGroup | None, *x: Any) -> None:
    """Prints `x` on every rank of `group`, one rank after another."""
    for rank in range(dist.get_world_size(group)):
        dist.barrier(group)
        if rank == dist.get_rank(group):
            print(f"rank = {rank}", *x, flush=True)


def _sharding(args: Arguments) -> Sharding:
    return Sharding.of(args.moe_num_experts, get_expert_parallel_world_size(args), get_expert_parallel_rank(args))
