"""The gate under torch: its two operators, and the autograd node of an eager call, which goes around them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from .._transforms import eager_apply, is_eager
from ..backend import dispatch
from ..backend.router import Counting, Losses, Selection, Weighting

NO_LOSSES = Losses()


def run_gate(
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    selection: Selection,
    weighting: Weighting,
    dtype: torch.dtype,
    keep_scores: bool,
    counting: Counting | None = None,
    losses: Losses | None = None,
) -> tuple[Tensor, Tensor, Any, Any]:
    """(weights, ids, scores, counts) from checked arguments, as backend/reference/gate.py defines them.

    `losses` need `counting`, by sequences if they have a weight for those.
    """
    if logits.is_meta or not is_eager((logits, bias, mask)):
        counted = (counting is not None, *(counting or Counting()), losses is not None, *(losses or NO_LOSSES))
        weights, ids, scores, counts = gate(logits, bias, mask, *selection, *weighting, dtype, keep_scores, *counted)
        return weights, ids, scores if keep_scores else None, None if counting is None else counts
    backend = dispatch.implementation("gate", logits.device)
    operands = (bias, selection, weighting, dtype, keep_scores, None, mask, counting)
    return _record(logits, (backend, operands, losses)) if logits.requires_grad else backend.gate(logits, *operands)


def gate_settings(weighting: Weighting, counting: Any, losses: Losses | None) -> tuple[Weighting, bool, Losses]:
    return (weighting, False, NO_LOSSES) if losses is None else (weighting, counting.interleaved, losses)


def differentiate_gate(tensors: tuple[Any, ...], settings: tuple[Any, ...], dtype: torch.dtype | None = None) -> Tensor:
    """The logits' gradient, in `dtype` or theirs.

    `tensors` are the gradients of the weights and the scores, the logits, the ids, and with losses the counts.
    """
    logits = tensors[2]
    if torch.is_grad_enabled() or logits.is_meta or not is_eager(tensors):
        return gate_backward(*tensors, *settings[0], settings[1], *settings[2]).to(dtype or logits.dtype)
    return dispatch.implementation("gate", logits.device).gate_backward(*tensors, *settings, dtype or logits.dtype)


def _save(ctx: Any, logits: Tensor, output: Any, weighting: Weighting, counting: Any, losses: Losses | None) -> None:
    ctx.save_for_backward(logits, output[1], None if losses is None else output[3])
    ctx.settings = gate_settings(weighting, counting, losses)
    ctx.set_materialize_grads(False)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        backend, operands, losses = rest
        output = backend.gate(logits, *operands)
        _save(ctx, logits, output, operands[2], operands[-1], losses)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        return differentiate_gate((grads[0], grads[2], *ctx.saved_tensors), ctx.settings), None


_record = eager_apply(_Gate)


# The operators take the same values, flat. A result that was not asked for has no rows.

_WEIGHTING = "int scoring, float norm, float scale"
_LOSSES = "float batch_loss, float sequence_loss, float z_loss"
_FORWARD = (
    "(Tensor logits, Tensor? bias, Tensor? mask, SymInt top_k, int rank_by, SymInt groups, SymInt top_groups, "
    f"SymInt group_top_k, {_WEIGHTING}, ScalarType dtype, bool keep_scores, bool count, SymInt sequences, "
    f"bool interleaved, bool attach, {_LOSSES}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor? grad_weights, Tensor? grad_scores, Tensor logits, Tensor ids, Tensor? counts, "
    f"{_WEIGHTING}, bool interleaved, {_LOSSES}) -> Tensor"
)


def _unpack(flat: tuple[Any, ...]) -> tuple[Selection, Weighting, torch.dtype, bool, Counting | None, Losses | None]:
    counting, losses = Counting(*flat[11:13]) if flat[10] else None, Losses(*flat[14:]) if flat[13] else None
    return Selection(*flat[:5]), Weighting(*flat[5:8]), flat[8], flat[9], counting, losses


@custom_op(add_op_namespace_prefix("gate"), mutates_args=(), schema=_FORWARD)
def gate(logits: Tensor, bias: Tensor | None, mask: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    *settings, counting, _ = _unpack(flat)
    backend, none = dispatch.implementation("gate", logits.device), (0, logits.shape[1])
    weights, ids, scores, counts = backend.gate(logits, bias, *settings, None, mask, counting)
    scores = weights.new_empty(none) if scores is None else scores
    return weights, ids, scores, ids.new_empty(none, dtype=torch.int32) if counts is None else counts


@gate.register_fake
def _(logits: Tensor, bias: Tensor | None, mask: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    (tokens, experts), (selection, _, dtype, keep_scores, counting, _) = logits.shape, _unpack(flat)
    return (
        logits.new_empty(tokens, selection.top_k, dtype=dtype),
        logits.new_empty(tokens, selection.top_k, dtype=torch.int64),
        logits.new_empty(tokens if keep_scores else 0, experts, dtype=dtype),
        logits.new_empty(0 if counting is None else 1 + counting.sequences, experts, dtype=torch.int32),
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, weighting, _, ctx.keep_scores, counting, losses = _unpack(inputs[3:])
    _save(ctx, inputs[0], output, weighting, counting, losses)
    ctx.others = len(inputs) - 1


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = (grads[0], grads[2] if ctx.keep_scores else None, *ctx.saved_tensors)
    return differentiate_gate(tensors, ctx.settings), *[None] * ctx.others


gate.register_autograd(_backward, setup_context=_setup_context)


@custom_op(add_op_namespace_prefix("gate_backward"), mutates_args=(), schema=_BACKWARD)
def gate_backward(*flat: Any) -> Tensor:
    backend = dispatch.implementation("gate", flat[2].device)
    return backend.gate_backward(*flat[:5], Weighting(*flat[5:8]), flat[8], Losses(*flat[9:]), flat[2].dtype)


gate_backward.register_fake(lambda grad_weights, grad_scores, logits, *rest: logits.new_empty(logits.shape))
