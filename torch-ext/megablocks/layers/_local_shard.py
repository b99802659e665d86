"""Keeps `torch.distributed.checkpoint` from taking one rank's experts for those of all."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor

_COPIES = (
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.pin_memory, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double),
    *(Tensor.clone, torch.clone, Tensor.detach, torch.detach, Tensor.contiguous, Tensor.new_empty, torch.zeros_like),
)


class LocalShard(Tensor):
    """An expert-parallel weight in a `state_dict`. Its copies are shards too, and all else gives plain tensors."""

    def __create_write_items__(self, name: str, _: object) -> NoReturn:
        raise ValueError(
            f"{name}: expected a DTensor, got one rank's experts as a plain tensor, of which a distributed checkpoint "
            "would keep one rank's alone. Call megablocks.layers.distributed.distribute_experts before making the "
            "optimizer, or torch.save each rank's state_dict to a file of its own."
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        is_copy = function in _COPIES and args and isinstance(args[0], cls) and not isinstance(result, cls)
        return result.as_subclass(cls) if is_copy else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo).as_subclass(LocalShard)
