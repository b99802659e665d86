"""Expert parallelism: each slot travels to the ranks that hold its expert, and its result travels back.

    tokens --gather, all-to-all--> rows on the experts' ranks --experts--> --all-to-all, combine--> tokens

A slot's routing weight travels with it and is applied by the experts, so the way back is a plain sum and
backward keeps none of the returned rows. Each direction's gradient is the other direction.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._autocast import autocast
from .._checks import COMPUTE_DTYPES, check_tensor
from .._transforms import refuse_transforms
from ..backend import dispatch
from ..backend.operands import Routing
from ._capacity import row_map
from ._expert_checks import checked_choices


class Sharding(NamedTuple):
    """Ranks split the experts first. Ranks beyond one for each expert split the features too."""

    expert_degree: int
    hidden_degree: int
    rank: int

    @classmethod
    def of(cls, experts: int, world_size: int, rank: int) -> Sharding:
        if max(experts, world_size) % min(experts, world_size):
            raise ValueError(
                f"cannot shard {experts} experts over {world_size} ranks: expected one number to divide the other"
            )
        return cls(min(experts, world_size), max(world_size // experts, 1), rank)

    @classmethod
    def of_group(cls, experts: int, group: dist.ProcessGroup | None) -> Sharding:
        return cls.of(experts, dist.get_world_size(group), dist.get_rank(group))

    @property
    def expert_shard(self) -> int:
        return self.rank % self.expert_degree

    @property
    def hidden_shard(self) -> int:
        return self.rank // self.expert_degree

    def add_once(self, down_bias: Tensor) -> Tensor:
        """A bias that all hidden shards hold: one of them adds it, and each copy gets the whole gradient."""
        return down_bias if self.hidden_shard == 0 else down_bias - down_bias.detach()


@torch._disable_dynamo
def expert_parallel(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    local_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    *,
    experts: int,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor]:
    """Runs `experts` experts that are spread over `group`. Every rank calls it, with its own tokens or none.

    Args:
        x: [T, H].
        expert_ids: [T, K], numbering the experts of all ranks. An id outside [0, experts) is skipped.
        expert_weights: [T, K].
        local_experts: `moe_experts` over this rank's weights. It gets the rows that arrived [R, H], in order of
            source rank, with their local ids [R, 1] and weights [R, 1], and returns the weighted rows [R, H].

    Returns:
        The output [T, H], and how many of this rank's slots chose each expert (int32 [E]).
    """
    check_tensor("x", x, shape=("T", "H"), dtypes=COMPUTE_DTYPES)
    expert_ids = checked_choices(x, Routing(expert_ids, expert_weights)).ids
    refuse_transforms("expert parallelism", x, expert_weights)
    exchange = _Exchange(expert_ids, expert_weights.detach(), experts, group)
    rows, row_weights = _ToExperts.apply(autocast(x), expert_weights, exchange)
    rows = local_experts(rows, exchange.local_ids[:, None], row_weights[:, None])
    return _ToTokens.apply(rows, exchange), exchange.counts


class _Exchange:
    """Which rows go where. Making it takes the layer's one wait on the host, for the split sizes."""

    def __init__(
        self, expert_ids: Tensor, expert_weights: Tensor, experts: int, group: dist.ProcessGroup | None
    ) -> None:
        expert_degree, copies, _ = Sharding.of_group(experts, group)
        offsets, row_tokens, row_weights, slot_rows = row_map(expert_ids, expert_weights, experts)
        self.group, self.counts = group, offsets.diff()

        # [2, ranks, local experts]: the rows that we send to each rank, and those that it sends to us.
        counts = self.counts.view(expert_degree, -1).repeat(2, copies, 1)
        dist.all_to_all_single(counts[1], counts[0], group=group)
        self.send_sizes, self.receive_sizes = counts.sum(2).tolist()
        groups = torch.repeat_interleave(counts[1].flatten().long(), output_size=sum(self.receive_sizes))
        self.local_ids = groups % counts.shape[2]

        # Sorted by expert is sorted by rank. Each further hidden shard gets one more copy of all the rows.
        rows = sum(self.send_sizes) // copies
        self.row_tokens, self.row_weights, self.slot_rows = row_tokens[:rows], row_weights[:rows], slot_rows
        if copies > 1:
            self.row_tokens, self.row_weights = self.row_tokens.repeat(copies), self.row_weights.repeat(copies)
            shifted = [torch.where(slot_rows < 0, -1, slot_rows + copy * rows) for copy in range(copies)]
            self.slot_rows = torch.cat(shifted, 1)

    def send(self, rows: Tensor) -> Tensor:
        received = rows.new_empty(sum(self.receive_sizes), *rows.shape[1:])
        dist.all_to_all_single(received, rows, self.receive_sizes, self.send_sizes, group=self.group)
        return received

    def send_back(self, rows: Tensor) -> Tensor:
        """Ends with one spare row, so that a skipped slot's -1 is a valid index even when no row returns."""
        returned = rows.new_empty(sum(self.send_sizes) + 1, *rows.shape[1:])
        dist.all_to_all_single(returned[:-1], rows.contiguous(), self.send_sizes, self.receive_sizes, group=self.group)
        return returned

    def to_experts(self, tokens: Tensor) -> Tensor:
        return self.send(tokens.index_select(0, self.row_tokens))

    def to_tokens(self, rows: Tensor) -> Tensor:
        return dispatch.implementation("combine", rows.device).combine(self.send_back(rows), self.slot_rows, None)


class _ToExperts(torch.autograd.Function):
    """One node for rows and weights, so that all ranks run its two backward collectives in the same order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, expert_weights: Tensor, exchange: _Exchange) -> tuple[Tensor, Tensor]:
        ctx.exchange, ctx.top_k = exchange, expert_weights.shape[1]
        return exchange.to_experts(x), exchange.send(exchange.row_weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, grad_row_weights: Tensor) -> tuple[Tensor, Tensor, None]:
        exchange = ctx.exchange
        grad_x = exchange.to_tokens(grad_rows)
        slot_sums = dispatch.implementation("combine", grad_x.device).slot_sums
        by_copy = slot_sums(exchange.send_back(grad_row_weights[:, None]), exchange.slot_rows, grad_row_weights.dtype)
        return grad_x, by_copy.unflatten(1, (-1, ctx.top_k)).sum(1), None


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.to_tokens(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.to_experts(grad), None
