"""`route`: checks its arguments, then runs the gate."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_int, check_tensor, checked_mask
from ..backend.router import Counting, RankBy, Scoring, Selection, Weighting
from ._expert_checks import MAX_EXPERTS
from ._gate_ops import run_gate

_SCORINGS = {
    "softmax": Scoring.SOFTMAX.value,
    "sigmoid": Scoring.SIGMOID.value,
    "sqrtsoftplus": Scoring.SQRT_SOFTPLUS.value,
}
_BY_LOGITS, _BY_SCORES = RankBy.LOGITS.value, RankBy.SCORES.value  # an enum is slow to read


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
    mask: Tensor | None = None,
    full: bool = False,
) -> tuple[Tensor, ...]:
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
        mask: [...], True or 1 at real tokens. Padding may hold NaN. It gets ids of -1, and zeros for all else.
        full: also gives what the balancing losses need.

    Returns:
        `expert_weights` [..., K] and int64 `expert_ids` [..., K], best first. The lowest id wins a tie, and a
        token's ids are distinct and in range whatever its logits are. With `full` there follow all scores [..., E],
        which are differentiable too, and each expert's number of slots, int32 [E].
    """
    experts = check_logits(logits)
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise ValueError(f"dtype: expected {' or '.join(map(str, COMPUTE_DTYPES))}, got {dtype}")
    if not isinstance(full, bool):
        raise TypeError(f"full: expected True or False, got {full!r}")
    if selection_bias is not None:
        check_tensor("selection_bias", selection_bias, shape=(experts,), dtypes=COMPUTE_DTYPES, device=logits.device)
        selection_bias = selection_bias.detach()
    if mask is not None:
        mask = checked_mask(mask, "logits", logits)
    selection = checked_selection(experts, top_k, selection_bias is not None, num_groups, top_groups, group_top_k)
    settings = (selection, checked_weighting(scoring, normalize, scale), dtype or logits.dtype)
    matrix = logits if logits.dim() == 2 else logits.reshape(-1, experts)
    *by_token, counts = run_gate(matrix, selection_bias, mask, *settings, full, Counting() if full else None)
    results = by_token if full else by_token[:2]
    if logits.dim() != 2:
        results = [each.view(*logits.shape[:-1], each.shape[1]) for each in results]
    return (*results, counts[0]) if full else tuple(results)


def check_logits(logits: Tensor, name: str = "logits") -> int:
    """Returns the number of experts."""
    check_tensor(name, logits, dtypes=COMPUTE_DTYPES)
    if logits.dim() == 0 or not 0 < logits.shape[-1] <= MAX_EXPERTS:
        raise ValueError(f"{name}: expected shape [..., E] with 1 to {MAX_EXPERTS} experts, got {list(logits.shape)}")
    return logits.shape[-1]


def checked_selection(
    experts: int, top_k: int, biased: bool, num_groups: int, top_groups: Any, group_top_k: int, *, prefix: str = ""
) -> Selection:
    """`prefix` goes before the arguments' names in an error."""
    check_int(f"{prefix}top_k", top_k, 1, experts)
    top_groups = num_groups if top_groups is None else top_groups
    check_int(f"{prefix}num_groups", num_groups, 1, experts)
    check_int(f"{prefix}top_groups", top_groups, 1, num_groups)
    check_int(f"{prefix}group_top_k", group_top_k, 1, 2)
    if experts % num_groups:
        raise ValueError(f"{prefix}num_groups: expected a divisor of the {experts} experts, got {num_groups}")
    check_int(f"{prefix}top_k (within the kept groups)", top_k, 1, top_groups * (experts // num_groups))
    if top_groups == num_groups:
        top_groups = num_groups = 1
    # Every scoring rises with the logit, and logits still differ where scores have saturated.
    rank_by = _BY_SCORES if biased or num_groups > 1 else _BY_LOGITS
    return Selection(top_k, rank_by, num_groups, top_groups, min(group_top_k, experts // num_groups))


def checked_weighting(scoring: str, normalize: bool | float, scale: float) -> Weighting:
    if not isinstance(normalize, (int, float)) or not normalize >= 0:
        raise ValueError(f"normalize: expected a bool or the positive p of a p-norm, got {normalize!r}")
    check_number("scale", scale)
    return Weighting(checked_scoring("scoring", scoring), float(normalize), float(scale))


def checked_scoring(name: str, scoring: str) -> int:
    if not isinstance(scoring, str) or scoring not in _SCORINGS:
        raise ValueError(f"{name}: expected one of {list(_SCORINGS)}, got {scoring!r}")
    return _SCORINGS[scoring]


def check_number(name: str, value: float) -> None:
    if not isinstance(value, (int, float)) or not -math.inf < value < math.inf:
        raise ValueError(f"{name}: expected a finite number, got {value!r}")
