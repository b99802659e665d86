"""The two ways in which tokens reach the ranks of their experts. Neither knows of autograd.

Each has the same four steps: `send_routing`, `to_experts` for anything that tokens have, and for anything that the
received rows have, `send_back` and then `sum_by_token`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import COMPUTE_DTYPES
from ..backend import dispatch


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
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError(f"group: expected one that holds rank {dist.get_rank()}, got one without it")
        return cls.of(experts, dist.get_world_size(group), rank)

    @property
    def ranks(self) -> int:
        return self.expert_degree * self.hidden_degree

    @property
    def expert_shard(self) -> int:
        return self.rank % self.expert_degree

    @property
    def hidden_shard(self) -> int:
        return self.rank // self.expert_degree

    def first_expert(self, experts: int) -> int:
        return self.expert_shard * (experts // self.expert_degree)

    def add_once(self, down_bias: Tensor) -> Tensor:
        """A bias that all hidden shards hold: one of them adds it, and each copy gets the whole gradient."""
        return down_bias if self.hidden_shard == 0 else down_bias - down_bias.detach()


class Needs(NamedTuple):
    """What needs a gradient."""

    x: bool
    weights: bool
    experts: bool


class Transfer(NamedTuple):
    """A collective's result, which may still be on its way."""

    tensor: Tensor
    work: Any

    def wait(self) -> Tensor:
        """On a GPU it is the stream that waits."""
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Exchange:
    """One call's plan, made from `x` [T, H], `ids` [T, K] in [-1, E] and `routing` [T, 2K]."""

    needs: Needs  # on any rank. All must agree, or some would wait for a gradient that the others never send
    may_differ = False  # whether some rank may need less than that
    slots: int | None = None  # how many of the received ones are for this rank's experts, if the host knows
    counts: Tensor | None = None  # how many of this rank's slots chose each expert, if the plan needed that
    absent: Sequence[int] = ()  # the ranks that record no graph, and so will not come to a backward pass
    returned: Tensor | None = None  # what `while_sending` brought

    def send_routing(self, async_op: bool) -> Transfer:
        raise NotImplementedError

    def to_experts(self, tokens: Tensor, async_op: bool = False) -> Transfer:
        raise NotImplementedError

    def send_back(self, rows: Tensor, async_op: bool = False) -> Transfer:
        raise NotImplementedError

    def sum_by_token(self, returned: Tensor, factor: float) -> Tensor:
        raise NotImplementedError

    @contextlib.contextmanager
    def while_sending(self, rows: Tensor) -> Iterator[None]:
        """`send_back`, beside the work that is launched within."""
        transfer = self.send_back(rows, async_op=True)
        yield
        self.returned = transfer.wait()


class AllToAll(Exchange):
    """A token goes once to each rank that holds any of its experts. The plan takes one wait on the host, for the sizes.

    The GPU idles from that wait until the next launch, so all that can be done before it is.
    """

    def __init__(
        self, x: Tensor, ids: Tensor, routing: Tensor, experts: int, group: Any, needs: Needs, fp8: bool
    ) -> None:
        sharding, device = Sharding.of_group(experts, group), x.device
        (degree, copies, rank), ranks = sharding, sharding.ranks
        self.group, self.counts = group, dispatch.implementation("primitives", device).histogram(ids.flatten(), experts)

        # The row map of (token, rank) pairs, in which ranks stand for experts.
        targets = _ranks_of_tokens(ids, experts, sharding)
        offsets, row_tokens, _, self.slot_rows = dispatch.implementation("row_map", device).row_map(
            targets, None, ranks
        )
        self.routing = routing.index_select(0, row_tokens)

        # To each rank: its rows, its slots, and what all must know of this one, with a bit for each of four flags.
        digest = _digest(x.shape[1], ids.shape[1], experts, COMPUTE_DTYPES.index(x.dtype), int(fp8))
        flags = needs.x + 2 * needs.weights + 4 * needs.experts + 8 * (not torch.is_grad_enabled())
        messages = offsets.new_full((2, ranks, 3), 16 * digest + flags)
        torch.sub(offsets[1:], offsets[:-1], out=messages[0, :, 0])
        slots_out = messages[0, :, 1].view(copies, degree)
        torch.sum(self.counts.view(degree, -1).expand(copies, -1, -1), 2, dtype=torch.int32, out=slots_out)
        dist.all_to_all_single(messages[1], messages[0], group=group)
        sent, received = messages.tolist()

        self.send_sizes = [message[0] for message in sent]
        self.receive_sizes, slots, about = map(list, zip(*received))
        self.needs, self.slots, self.rows = needs, sum(slots), sum(self.send_sizes)
        self.row_tokens = row_tokens[: self.rows]
        if about.count(about[rank]) < ranks:
            if others := [other for other, each in enumerate(about) if each // 16 != digest]:
                raise ValueError(
                    f"expected the same H, K, number of experts and dtype on every rank, got {x.shape[1]}, "
                    f"{ids.shape[1]}, {experts} and {x.dtype}{' sent as FP8' if fp8 else ''} on rank {rank}, "
                    f"and something else on ranks {others}"
                )
            self.needs = Needs(*[any(each & bit for each in about) for bit in (1, 2, 4)])
            self.may_differ = True
            self.absent = [other for other, each in enumerate(about) if each & 8]

    def send_routing(self, async_op: bool) -> Transfer:
        rows = self.__dict__.pop("routing")[: self.rows]  # backward does not need it
        return self._send(rows, self.receive_sizes, self.send_sizes, async_op)

    def to_experts(self, tokens: Tensor, async_op: bool = False) -> Transfer:
        return self._send(tokens.index_select(0, self.row_tokens), self.receive_sizes, self.send_sizes, async_op)

    def send_back(self, rows: Tensor, async_op: bool = False) -> Transfer:
        return self._send(rows.contiguous(), self.send_sizes, self.receive_sizes, async_op)

    def sum_by_token(self, returned: Tensor, factor: float) -> Tensor:
        factors = None if factor == 1 else returned.new_full((), factor).expand(self.slot_rows.shape)
        return dispatch.implementation("combine", returned.device).combine(returned, self.slot_rows, factors)

    def _send(self, rows: Tensor, receive: list[int], send: list[int], async_op: bool) -> Transfer:
        out = rows.new_empty(sum(receive), rows.shape[1])
        return Transfer(out, dist.all_to_all_single(out, rows, receive, send, group=self.group, async_op=async_op))


def _ranks_of_tokens(ids: Tensor, experts: int, sharding: Sharding) -> Tensor:
    """[T, at most min(K, W) for each hidden shard]: each rank that a token needs, once. Other entries are no rank."""
    degree, copies, _ = sharding
    shards = ids // (experts // degree)  # -1 or `degree` where skipped
    if degree < ids.shape[1]:  # a column for each shard, so that the sum by token has fewer to look through
        table = shards.new_full((ids.shape[0], degree + 1), -1)
        shards = table.scatter_(1, (shards % (degree + 1)).long(), shards)[:, :degree]
    else:
        dispatch.implementation("choices", ids.device).drop_repeats(shards)
    if copies == 1:
        return shards
    skipped = (shards < 0) | (shards >= degree)
    return torch.cat([(shards + copy * degree).masked_fill(skipped, -1) for copy in range(copies)], 1)


def _digest(*sizes: int) -> int:
    """27 bits in which ranks differ if their sizes do."""
    digest = 0
    for size in sizes:
        digest = (digest * 65599 + size) % 134217689
    return digest


class AllGather(Exchange):
    """Every rank gets every token, and the collective that brings the rows back sums them. No shape depends on data."""

    def __init__(
        self, x: Tensor, ids: Tensor, routing: Tensor, experts: int, group: Any, needs: Needs, fp8: bool
    ) -> None:
        self.group, self.ranks, self.routing = group, Sharding.of_group(experts, group).ranks, routing
        # The host cannot learn what other ranks need, so both gradients travel. A compiler drops those without a use.
        recording = torch.is_grad_enabled()
        self.may_differ = recording and not torch.compiler.is_compiling()
        self.needs = Needs(True, True, True) if self.may_differ else needs

        # A collective whose sizes differ hangs or gives garbage. One number, of the same size everywhere, goes first.
        kind = 8 * COMPUTE_DTYPES.index(x.dtype) + 4 * int(any(self.needs)) + 2 * int(self.needs.x)
        kind += int(self.needs.weights)
        mine = ids.new_full((1, 1), _digest(kind, int(fp8), experts, ids.shape[1], *x.shape), dtype=torch.int32)
        torch._assert_async(
            (self.to_experts(mine).wait() == mine).all(),
            "exchange all_gather: expected the same number of tokens (or of max_tokens), H, K, experts, dtype, "
            "precision and need for gradients on every rank",
        )

    def send_routing(self, async_op: bool) -> Transfer:
        return self.to_experts(self.routing, async_op)

    def to_experts(self, tokens: Tensor, async_op: bool = False) -> Transfer:
        out = tokens.new_empty(self.ranks * tokens.shape[0], tokens.shape[1])
        work = _all_gather(out, tokens.contiguous(), group=self.group, async_op=async_op)
        return Transfer(out, work if async_op else None)  # traced by torch 2.11, it returns `out`

    def send_back(self, rows: Tensor, async_op: bool = False) -> Transfer:
        out = rows.new_empty(rows.shape[0] // self.ranks, rows.shape[1])
        work = _reduce_scatter(out, rows.contiguous(), group=self.group, async_op=async_op)
        return Transfer(out, work if async_op else None)

    def sum_by_token(self, returned: Tensor, factor: float) -> Tensor:
        return returned if factor == 1 else returned * factor


def _collective(name: str, older_name: str) -> Any:
    """torch has renamed these, and warns of the older names. A build without torch.distributed has neither."""
    return getattr(dist, name, None) or getattr(dist, older_name, None)


_all_gather = _collective("all_gather_single", "all_gather_into_tensor")
_reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")

EXCHANGES: dict[str, Any] = {"all_to_all": AllToAll, "all_gather": AllGather}


def check_exchange(name: str, value: object) -> None:
    if not isinstance(value, str) or value not in EXCHANGES:
        raise ValueError(f"{name}: expected one of {list(EXCHANGES)}, got {value!r}")
