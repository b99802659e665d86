"""Expert parallelism: the ordinary pass, between two halves of an exchange.

    tokens, ids, weights --to the ranks--> rows --the local experts--> a partial sum for each row --back, sum--> tokens

A row carries all K of its token's ids and weights, and the receiver skips those of other ranks' experts. So the way
back is a plain sum, and backward keeps none of the returned rows. Each half's gradient is the other half.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from .._autocast import autocast
from .._checks import check_int, check_tensor
from .._transforms import eager_apply, function_result, refuse_transforms
from ..backend.operands import Routing
from ..backend.reference._precision import wide_dtype
from ._accumulated import AccumulatedWeight
from ._capacity import count_slots
from ._exchanges import EXCHANGES, Exchange, Needs, Sharding, check_exchange
from ._expert_checks import check_out, check_precision, checked_choices
from ._fp8_rows import pack_rows, unpack_rows
from ._moe_experts import _Weight, moe_experts

_POWERS_OF_TWO = tuple(2.0**-bits for bits in range(1, 17))


def sharded_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_up: _Weight,
    w_down: _Weight,
    *,
    group: dist.ProcessGroup | None = None,
    exchange: str = "all_to_all",
    max_tokens: int | None = None,
    max_rows: int | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`moe_experts` for experts that are spread over `group`. Every rank calls it, with its own tokens or none.

    Each rank passes the weights of L experts, and rank r's have the ids from `r * L` on. Their gradients are sums over
    the tokens of all ranks.

    Args:
        group: by default, all ranks.
        exchange: "all_to_all" sends a token once to each rank that it needs, and waits once on the host. "all_gather"
            sends it to all and never waits. It needs the same number of tokens on every rank, or `max_tokens`.
        max_tokens: a bound on any rank's tokens, to which "all_gather" pads them.
        max_rows: a bound on the slots that this rank's experts get from all ranks. "all_to_all" counts them itself.
        options: the other keywords of `moe_experts`, for this rank's experts. With `precision="fp8"`, which all
            ranks must then pass, `x` travels as FP8.
    """
    check_precision(precision := options.get("precision"))
    parts = [part for part in _parts(w_up) if isinstance(part, Tensor)]
    if not parts or parts[0].dim() < 3:
        check_tensor("w_up", w_up, shape=("E", "out", "in"))
    if not parts[0].shape[0]:
        raise ValueError("w_up: expected at least 1 expert on each rank, got 0")
    # A rank outside a group has a number for it, and a compiler has a stand-in.
    if not (group is None or torch.compiler.is_compiling() or isinstance(group, (dist.ProcessGroup, int))):
        raise TypeError(f"group: expected a ProcessGroup, such as a mesh's get_group(), got {type(group).__name__}")
    if max_rows is not None:
        check_int("max_rows", max_rows, 0)
    trains = wants_gradient(w_up, w_down, *options.values())
    ids = checked_choices(x, Routing(expert_ids, expert_weights)).ids
    if out is not None:
        wanted = trains or x.requires_grad or expert_weights.requires_grad
        check_out(out, autocast(x), wanted and torch.is_grad_enabled())

    def local_experts(rows: Tensor, ids: Tensor, weights: Tensor, slots: int | None) -> Tensor:
        bound = max_rows if slots is None else slots if max_rows is None else min(slots, max_rows)
        return moe_experts(rows, ids, weights, w_up, w_down, max_rows=bound, **options)

    spread = Spread(parts[0].shape[0] * dist.get_world_size(group), group, exchange, max_tokens, precision is not None)
    matrices = [each if x.dim() == 2 else each.unsqueeze(0).flatten(0, -2) for each in (x, ids, expert_weights)]
    result, _ = run_sharded(matrices[0], matrices[1], matrices[2], local_experts, spread, trains=trains)
    result = result if x.dim() == 2 else result.view(x.shape)
    return result if out is None else out.copy_(result.detach())


def _parts(weight: Any) -> list[Any]:
    """`weight` and, if it is a dataclass, all that lies within. Each tensor has the experts as its first dimension."""
    fields = () if isinstance(weight, Tensor) else getattr(type(weight), "__dataclass_fields__", ())
    return [weight, *(part for name in fields for part in _parts(getattr(weight, name)))]


def wants_gradient(*weights: Any) -> bool:
    parts = [part for weight in weights for part in _parts(weight)]
    parts += [part for each in weights if isinstance(each, nn.Module) for part in each.parameters()]  # an activation's
    return any(part.requires_grad if isinstance(part, Tensor) else type(part) is AccumulatedWeight for part in parts)


class Spread(NamedTuple):
    """Where the experts of all ranks are, and how tokens reach them."""

    experts: int
    group: dist.ProcessGroup | None
    exchange: str = "all_to_all"
    max_tokens: int | None = None
    fp8: bool = False  # tokens travel as FP8, unless they are float64. Results and gradients never do


def foldable(gradient_scale: float | None, x: Tensor) -> float:
    """`gradient_scale` if `run_sharded` can apply it without changing a bit, else 1. float16 could underflow."""
    exact = gradient_scale in _POWERS_OF_TWO and autocast(x[:0]).dtype != torch.float16
    return gradient_scale if gradient_scale and exact and torch.is_grad_enabled() else 1.0


def run_sharded(
    x: Tensor, ids: Tensor, weights: Tensor, local_experts: Callable[..., Tensor], spread: Spread, **options: Any
) -> tuple[Tensor, Any]:
    """`_run`. A compiler is kept out of the exchange whose shapes are data."""
    check_exchange("exchange", spread.exchange)
    return (_run if spread.exchange == "all_gather" else _run_eagerly)(
        x, ids, weights, local_experts, spread, **options
    )


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    local_experts: Callable[..., Tensor],
    spread: Spread,
    *,
    trains: bool,
    gradient_scale: float = 1.0,
    meanwhile: Callable[[], None] | None = None,
    count: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output [T, H], and with `count` how many of this rank's slots chose each expert (int32 [E]).

    Args:
        local_experts: `moe_experts` over this rank's weights. It gets the rows that arrived [R, H], in order of source
            rank and token, their local ids and weights [R, K], and the number of slots that are not skipped, or None.
        trains: whether anything within `local_experts` needs a gradient.
        gradient_scale: from `foldable`, for all that lies within `local_experts`. The routing weights travel
            multiplied by it, and the sums of the results and of x's gradient divide it out. That takes no pass.
        meanwhile: called while the tokens travel.
    """
    ids = checked_choices(x, Routing(ids, weights)).ids
    refuse_transforms("expert parallelism", x, weights)
    experts, group, kind, max_tokens, fp8 = spread
    sharding, tokens, x = Sharding.of_group(experts, group), x.shape[0], autocast(x)
    wide = wide_dtype(x.dtype)
    ids = ids.long().clamp(-1, experts).to(torch.int64 if wide == torch.float64 else torch.int32).contiguous()
    weights = weights.to(wide)
    if max_tokens is not None:
        check_int("max_tokens", max_tokens, 0)
        if tokens > max_tokens:
            raise ValueError(f"x: expected at most max_tokens={max_tokens} tokens, got {tokens}")
        if kind == "all_gather" and tokens < max_tokens:
            padding = (0, 0, 0, max_tokens - tokens)
            x, ids, weights = F.pad(x, padding), F.pad(ids, padding, value=-1), F.pad(weights, padding)

    # A token's ids and the bits of its weights are one message.
    scaled = weights.detach() if gradient_scale == 1 else weights.detach() * gradient_scale
    routing = torch.cat([ids, scaled.view(ids.dtype)], 1)
    needs = Needs(*[torch.is_grad_enabled() and each for each in (x.requires_grad, weights.requires_grad, trains)])
    first, overlap, detached = sharding.first_expert(experts), meanwhile is not None, x.detach()
    fp8 = fp8 and wide == torch.float32
    messages = pack_rows(detached) if fp8 else detached
    exchange = EXCHANGES[kind](x, ids, routing, experts, group, needs, fp8)

    # After a wait on the host the GPU has little to do until `local_experts` has launched. Keep this stretch short.
    arriving = exchange.to_experts(messages, overlap), exchange.send_routing(overlap)
    if meanwhile is not None:
        meanwhile()
    rows, (local_ids, row_weights) = arriving[0].wait(), arriving[1].wait().tensor_split(2, 1)
    local_ids, row_weights = local_ids - first, row_weights.view(wide)
    if fp8:
        rows = unpack_rows(rows, x.shape[1], x.dtype)
        del messages, arriving  # before the experts' buffers are made

    if torch.is_grad_enabled() and any(exchange.needs):
        # A rank that needs less than another must still take part in its backward pass.
        anchor = None if exchange.needs == needs else x.new_empty(0, requires_grad=True)
        tie = _Arrival.apply if torch.compiler.is_compiling() else _tie_eagerly
        arrived = tie(x, weights, anchor, rows, row_weights, exchange, 1 / gradient_scale)
        rows = arrived[0] if exchange.needs.x else rows
        row_weights = arrived[1] if exchange.needs.weights or anchor is not None else row_weights
    results = local_experts(rows, local_ids, row_weights, exchange.slots)
    if not torch.compiler.is_compiling():
        _send_gradient_early(results, rows, exchange)
    out = _Return.apply(results, exchange, 1 / gradient_scale)

    counts = exchange.counts
    if count and counts is None:
        counts = count_slots(ids, weights, experts)
    return out if out.shape[0] == tokens else out[:tokens], counts


_run_eagerly = torch._disable_dynamo(_run)


def _send_gradient_early(results: Tensor, rows: Tensor, exchange: Exchange) -> None:
    """If one node of ours made `results` from `rows`, it sends their gradient before it makes the up projection's.

    That is their whole gradient, since the node is then all that reads them.
    """
    node: Any = results.grad_fn
    is_ours = isinstance(results.grad_fn, FunctionCtx)
    if is_ours and rows.requires_grad and node.next_functions[0] == (rows.grad_fn, 0):
        node.while_sending = exchange.while_sending


def _first_derivative_only(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """torch's `once_differentiable` cuts the graph, so `autograd.grad` would leave our share out in silence."""

    @functools.wraps(backward)
    def wrapper(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        with torch.no_grad():
            results = backward(ctx, *grads)
        return tuple(each if each is None else _NoDerivative.apply(each, *grads) for each in results)

    return wrapper


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("megablocks cannot give a second derivative through expert parallelism")


class _Arrival(torch.autograd.Function):
    """Ties what arrived to what was sent. It is one node, so that all ranks run its collectives in the same order."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        anchor: Tensor | None,
        rows: Tensor,
        row_weights: Tensor,
        exchange: Exchange,
        factor: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.exchange, ctx.factor = exchange, factor
        return rows.view_as(rows), row_weights.view_as(row_weights)

    @staticmethod
    @_first_derivative_only
    def backward(ctx: Any, grad_rows: Tensor, grad_row_weights: Tensor) -> tuple[Tensor | None, ...]:
        exchange, grad_x, grad_weights = ctx.exchange, None, None
        if exchange.needs.x:
            returned = exchange.returned
            if returned is None:
                returned = exchange.send_back(grad_rows).wait()
            else:
                exchange.returned = None
            grad_x = exchange.sum_by_token(returned, ctx.factor)
        if exchange.needs.weights:  # a skipped slot's is zero, so this too is a sum
            grad_weights = exchange.sum_by_token(exchange.send_back(grad_row_weights).wait(), 1)
        return grad_x, grad_weights, None, None, None, None, None


_tie_eagerly = eager_apply(_Arrival)


class _Return(torch.autograd.Function):
    """A checkpoint runs forward again when a saved tensor is first read, and stops at the last that it saves.

    Ranks that need different gradients save different tensors. One saved here keeps their collectives in step.
    """

    @staticmethod
    def forward(ctx: Any, results: Tensor, exchange: Exchange, factor: float) -> Tensor:
        ctx.exchange = exchange
        if exchange.may_differ:
            ctx.save_for_backward(results.new_empty(0))
        return function_result(exchange.sum_by_token(exchange.send_back(results).wait(), factor))

    @staticmethod
    @_first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.exchange.absent:
            raise RuntimeError(
                "expert parallelism: expected every rank in the backward pass, "
                f"but ranks {ctx.exchange.absent} ran forward with gradients disabled"
            )
        if ctx.exchange.may_differ:
            _ = ctx.saved_tensors
        if ctx.exchange.returned is not None:  # from a pass that stopped at the weights
            ctx.exchange.returned = None
        return ctx.exchange.to_experts(grad).wait(), None, None
