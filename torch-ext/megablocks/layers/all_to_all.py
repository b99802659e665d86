"""A differentiable exchange of rows between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import check_tensor
from .._transforms import function_result, refuse_transforms

__all__ = ["all_to_all"]


def all_to_all(
    x: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    group: dist.ProcessGroup | None,
    async_op: bool = False,
) -> tuple[Tensor, Any]:
    """Sends `input_split_sizes[r]` rows of `x` to rank `r`, and receives `output_split_sizes[r]` from it.

    Returns the received rows, and with `async_op` the handle to wait on before reading them (else None).
    """
    receive, send, ranks = list(output_split_sizes), list(input_split_sizes), dist.get_world_size(group)
    for name, sizes in (("output_split_sizes", receive), ("input_split_sizes", send)):
        if len(sizes) != ranks or min(sizes) < 0:
            raise ValueError(f"{name}: expected a row count for each of {ranks} ranks, got {sizes}")
    check_tensor("x", x)
    check_tensor("x", x, shape=(sum(send), *x.shape[1:]))
    refuse_transforms("all_to_all", x)
    return _AllToAll.apply(x, receive, send, group, async_op)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, receive: list[int], send: list[int], group: dist.ProcessGroup | None, async_op: bool
    ) -> tuple[Tensor, Any]:
        ctx.reverse = (send, receive, group, False)
        out = x.new_empty(sum(receive), *x.shape[1:])
        work = dist.all_to_all_single(out, x.contiguous(), receive, send, group=group, async_op=async_op)
        return function_result(out), work

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse)[0], None, None, None, None
