"""`route`: checks its arguments, then runs the gate's operator."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from .._transforms import eager_apply, is_eager
from ..backend import dispatch
from ..backend.router import RankBy, Scoring, Selection, Weighting
from ._expert_checks import MAX_EXPERTS

_SCORINGS = {
    "softmax": Scoring.SOFTMAX.value,
    "sigmoid": Scoring.SIGMOID.value,
    "sqrtsoftplus": Scoring.SQRT_SOFTPLUS.value,
}
_BY_LOGITS, _BY_SCORES, _BY_ROUNDED_SCORES = (each.value for each in RankBy)  # an enum is slow to read


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool | float = False,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    group_top_k: int = 2,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts and weighs them. Differentiable in `logits`.

    Args:
        logits: [..., E].
        top_k: how many experts each token gets, K.
        scoring: "softmax" (over all E), "sigmoid" or "sqrtsoftplus". A chosen expert's weight is its score.
        normalize: True divides a token's weights by their sum, and a number p by their p-norm. Softmax with
            True is the same as taking the top K logits first and their softmax second.
        scale: multiplies the weights, last.
        selection_bias: [E]. Added to the scores to choose experts, but not to weigh them. It gets no gradient.
        num_groups: splits the experts into this many equal, consecutive groups.
        top_groups: experts are chosen from this many best groups alone. None keeps them all.
        group_top_k: a group ranks by the sum of this many (1 or 2) of its best biased scores.
        dtype: of the weights; by default that of `logits`. The arithmetic is in float32 or wider.

    Returns:
        `expert_weights` [..., K] and int64 `expert_ids` [..., K], best first. The lowest id wins a tie, and a
        token's ids are distinct and in range whatever its logits are.
    """
    experts = _check_logits(logits, top_k, dtype)
    weighting = _weighting(scoring, normalize, scale)
    if selection_bias is not None:
        check_tensor("selection_bias", selection_bias, shape=(experts,), dtypes=COMPUTE_DTYPES, device=logits.device)
        selection_bias = selection_bias.detach()
    top_groups = num_groups if top_groups is None else top_groups
    _check_groups(experts, top_k, num_groups, top_groups, group_top_k)
    if top_groups == num_groups:
        top_groups = num_groups = 1
    # Every scoring rises with the logit, and logits still differ where scores have saturated.
    plain = selection_bias is None and num_groups == 1
    rank_by = _BY_LOGITS if plain else _BY_SCORES
    selection = (top_k, rank_by, num_groups, top_groups, min(group_top_k, experts // num_groups))
    matrix = logits if logits.dim() == 2 else logits.reshape(-1, experts)
    weights, ids, _ = _run_gate(matrix, selection_bias, *selection, *weighting, dtype or logits.dtype, False)
    if logits.dim() == 2:
        return weights, ids
    return weights.view(*logits.shape[:-1], top_k), ids.view(*logits.shape[:-1], top_k)


def route_with_scores(
    logits: Tensor, top_k: int, *, normalize: bool | float = False, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """MegaBlocks' router on `logits` [T, E]: `route`'s two results, then the softmax [T, E], also differentiable.

    The ids are the top K of the scores as they are returned, after rounding to `dtype`.
    """
    _check_logits(logits, top_k, dtype)
    if logits.dim() != 2:
        check_tensor("logits", logits, shape=("T", "E"))
    selection = (top_k, _BY_ROUNDED_SCORES, 1, 1, 1)
    return _run_gate(logits, None, *selection, *_weighting("softmax", normalize, 1.0), dtype or logits.dtype, True)


def _check_logits(logits: Tensor, top_k: int, dtype: torch.dtype | None) -> int:
    check_tensor("logits", logits, dtypes=COMPUTE_DTYPES)
    if logits.dim() == 0 or not 0 < logits.shape[-1] <= MAX_EXPERTS:
        raise ValueError(f"logits: expected shape [..., E] with 1 to {MAX_EXPERTS} experts, got {list(logits.shape)}")
    check_int("top_k", top_k, 1, logits.shape[-1])
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise ValueError(f"dtype: expected {' or '.join(map(str, COMPUTE_DTYPES))}, got {dtype}")
    return logits.shape[-1]


def _weighting(scoring: str, normalize: bool | float, scale: float) -> tuple[int, float, float]:
    if not isinstance(normalize, (int, float)) or not normalize >= 0:
        raise ValueError(f"normalize: expected a bool or the positive p of a p-norm, got {normalize!r}")
    check_number("scale", scale)
    return checked_scoring("scoring", scoring), float(normalize), float(scale)


def checked_scoring(name: str, scoring: str) -> int:
    if not isinstance(scoring, str) or scoring not in _SCORINGS:
        raise ValueError(f"{name}: expected one of {list(_SCORINGS)}, got {scoring!r}")
    return _SCORINGS[scoring]


def check_number(name: str, value: float) -> None:
    if not isinstance(value, (int, float)) or not -math.inf < value < math.inf:
        raise ValueError(f"{name}: expected a finite number, got {value!r}")


def _check_groups(experts: int, top_k: int, num_groups: int, top_groups: int, group_top_k: int) -> None:
    check_int("num_groups", num_groups, 1, experts)
    check_int("top_groups", top_groups, 1, num_groups)
    check_int("group_top_k", group_top_k, 1, 2)
    if experts % num_groups:
        raise ValueError(f"num_groups: expected a divisor of the {experts} experts, got {num_groups}")
    check_int("top_k (within the kept groups)", top_k, 1, top_groups * (experts // num_groups))


def _gate(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    rank_by: int,
    groups: int,
    top_groups: int,
    group_top_k: int,
    scoring: int,
    norm: float,
    scale: float,
    dtype: torch.dtype,
    keep_scores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (weights, ids, scores), as backend/reference/gate.py defines them."""
    selection, weighting = Selection(top_k, rank_by, groups, top_groups, group_top_k), Weighting(scoring, norm, scale)
    return dispatch.implementation("gate", logits.device).gate(logits, bias, selection, weighting, dtype, keep_scores)


gate = custom_op(add_op_namespace_prefix("gate"), mutates_args=())(_gate)


@gate.register_fake
def _(logits: Tensor, bias: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, experts), (dtype, keep_scores) = logits.shape, rest[-2:]
    return (
        logits.new_empty(tokens, top_k, dtype=dtype),
        logits.new_empty(tokens, top_k, dtype=torch.int64),
        logits.new_empty(tokens if keep_scores else 0, experts, dtype=dtype),
    )


def _gate_backward(
    grad_weights: Tensor | None,
    grad_scores: Tensor | None,
    logits: Tensor,
    ids: Tensor,
    scoring: int,
    norm: float,
    scale: float,
) -> Tensor:
    backend = dispatch.implementation("gate", logits.device)
    return backend.gate_backward(grad_weights, grad_scores, logits, ids, Weighting(scoring, norm, scale))


gate_backward = custom_op(add_op_namespace_prefix("gate_backward"), mutates_args=())(_gate_backward)


@gate_backward.register_fake
def _(grad_weights: Tensor | None, grad_scores: Tensor | None, logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.weighting, ctx.keep_scores = inputs[7:10], inputs[11]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_weights: Tensor | None, _: None, grad_scores: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors: Any = (grad_weights, grad_scores if ctx.keep_scores else None, *ctx.saved_tensors)
    eager = not torch.is_grad_enabled() and is_eager(tensors) and tensors[2].is_cuda
    return ((_gate_backward if eager else gate_backward)(*tensors, *ctx.weighting),) + (None,) * 11


gate.register_autograd(_backward, setup_context=_save)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _gate(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_record_gate = eager_apply(_Gate)


def _run_gate(logits: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """An eager call on a GPU goes around the operator, whose way to Python and back would take longer than it does."""
    if not (is_eager((logits, bias)) and logits.is_cuda):
        return gate(logits, bias, *rest)
    return (_record_gate if logits.requires_grad else _gate)(logits, bias, *rest)
