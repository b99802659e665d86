"""The records that layers keep for the auxiliary losses, and the losses' arithmetic."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._transforms import current_trace, eager_apply, function_result, has_fakes, is_eager, refuse_transforms
from ..backend import dispatch
from ..backend.reference import balance

_UNREAD_LIMIT = 32  # calls of one layer. A step that shares a layer between depths makes fewer


class _Link:
    def __init__(self, previous: _Link | None = None, entry: Any = None) -> None:
        self.previous, self.entry = previous, entry


class Record:
    """A process-wide list with one entry for each forward pass of a layer. Only the client empties it.

    torch.compile specialises on the length of a list that it appends to, so a block that is compiled on its own
    would compile again for each layer. Compiled code adds to a chain instead, which joins the list when that is read.

    Any other tracer gets a list of its own, so that a traced loss finds its entries and a real one never does.
    """

    def __init__(self, advice: str) -> None:
        self._entries: list[Any] = []
        self._chain = _Link()
        self._has_chained = False
        self._trace: object = None
        self._traced: list[Any] = []
        self._unread: dict[int, int] = {}  # by each layer's id, its entries since the list was last read or empty
        self._advice: str | None = advice  # until it has been given

    def add(self, entry: Any, layer: object = None) -> None:
        if is_dynamo_compiling():
            self._chain = _Link(self._chain, entry)
        elif torch._C._current_graph_task_id() == -1:  # else this is activation checkpointing's repeat in backward
            entries = self._current()
            if layer is not None and entries is self._entries:
                self._count_unread(layer)
            entries.append(entry)

    def entries(self) -> list[Any]:
        if is_dynamo_compiling():
            return self._joined()
        self._unread.clear()
        return self._current()

    def _current(self) -> list[Any]:
        trace = current_trace()
        if trace is not self._trace:
            self._trace, self._traced = trace, []
        return self._joined() if trace is None else self._traced

    def _joined(self) -> list[Any]:
        chained = []
        while self._chain.previous is not None:
            if is_dynamo_compiling() or not has_fakes(self._chain.entry):  # a strict export leaves its own behind
                chained.append(self._chain.entry)
            self._chain, self._has_chained = self._chain.previous, True
        self._entries.extend(reversed(chained))
        return self._entries

    def _count_unread(self, layer: object) -> None:
        if not self._entries:
            self._unread.clear()
        count = self._unread[id(layer)] = self._unread.get(id(layer), 0) + 1
        if count >= _UNREAD_LIMIT and self._advice:
            advice, self._advice = self._advice, None
            warnings.warn(
                f"a layer has recorded {count} forward passes for an auxiliary loss that nothing has read, "
                f"and each keeps its tensors alive. {advice}",
                stacklevel=3,
            )

    def ignore_repeats_under(self, loss: Tensor) -> None:
        """Compiled code cannot tell that checkpointing is repeating it. This drops what it adds in backward."""

        def at_start(_: Tensor) -> None:  # the loss is younger than the layers, so its gradient comes first
            self.entries()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: setattr(self, "_chain", _Link()))

        if not torch.compiler.is_compiling() and self._has_chained and loss.requires_grad:
            loss.register_hook(at_start)


BALANCING = Record(  # (tokens_per_expert [E], scores [T, E])
    "Call batched_load_balancing_loss() and clear_load_balancing_loss() in each step, or set moe_loss_weight=0."
)
ROUTER_LOGITS = Record(  # (logits [T, E], mask [T] or None)
    "Call batched_router_zloss() and clear_router_zloss() in each step, or set moe_zloss_weight=0."
)


class _Imbalance(torch.autograd.Function):
    """All tokens get the same gradient, so it is one row with stride 0. Autograd's own would write out all T.

    A tracer gets PyTorch's operators, which a compiler fuses itself. So does a second derivative.
    """

    @staticmethod
    def forward(ctx: Any, eager: bool, counts: Sequence[Tensor], factor: float, dtype: Any, *scores: Tensor) -> Tensor:
        backend = dispatch.implementation("balance", scores[0].device) if eager else balance
        loss, factors = backend.balancing_loss(counts, scores, factor, dtype)
        ctx.save_for_backward(factors, *counts)
        ctx.tokens = scores[0].shape[0]
        ctx.dtype = functools.reduce(torch.promote_types, [layer.dtype for layer in scores])
        return function_result(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, *counts = ctx.saved_tensors
        eager = not torch.is_grad_enabled() and is_eager((grad, factors))
        backend = dispatch.implementation("balance", grad.device) if eager else balance
        rows = backend.balancing_gradient(counts, factors, grad, ctx.dtype)
        return None, None, None, None, *rows.expand(-1, ctx.tokens, -1).unbind()  # autograd narrows what it must


_record_imbalance = eager_apply(_Imbalance)


def imbalance(
    counts: Sequence[Tensor], scores: Sequence[Tensor], top_k: int, weight: float, dtype: torch.dtype
) -> Tensor:
    """`weight * E / (T * K)` times the sum over layers and experts of count * mean score, rounded to `dtype`.

    A token whose scores are all zero is padding, and no part of its layer's T.
    """
    factor = weight * scores[0].shape[1] / top_k
    if is_eager((*scores, *counts)):
        return _record_imbalance(True, counts, factor, dtype, *scores)
    refuse_transforms("the load-balancing loss", scores)
    return _Imbalance.apply(False, counts, factor, dtype, *scores)


def warn_if_detached(loss: str, tensors: Sequence[Tensor]) -> None:
    if not all([t.requires_grad for t in tensors]) and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warnings.warn(
            f"the {loss} of some layers carries no gradient: their router is frozen, or they ran without "
            "autograd, as they do under checkpoint(use_reentrant=True). Pass use_reentrant=False to train on it.",
            stacklevel=3,
        )
