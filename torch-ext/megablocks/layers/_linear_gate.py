"""A router's linear map and its gate, in the tokens' dtype or in float32.

An eager call of a plain `nn.Linear` makes one autograd node of the two. That takes the host less time, and keeps
neither a float32 copy of the tokens nor a masked one.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autocast import autocast, is_autocast
from .._checks import COMPUTE_DTYPES, check_tensor
from .._transforms import eager_apply, is_eager
from ..backend import dispatch, settings
from ..backend.router import Counting, Losses, RankBy, Selection, Weighting
from ..functional._activations import runs_class_forward
from ..functional._gate_ops import differentiate_gate, gate_settings, run_gate
from ..functional._route import check_logits, checked_selection, checked_weighting
from ._invariant import dense_products
from .arguments import Arguments

_LINEAR_FORWARD = nn.Linear.forward
_BY_LOGITS, _BY_ROUNDED_SCORES = RankBy.LOGITS.value, RankBy.ROUNDED_SCORES.value


def run(
    layer: Any, x: Tensor, args: Arguments, bias: Any, mask: Any, counting: Counting | None, losses: Losses | None
) -> tuple[Any, ...]:
    """(weights, ids, scores, counts, logits) for `x` [T, H]. The last four arguments are `run_gate`'s.

    A plain float32 layer beside 16-bit tokens implies `moe_router_in_fp32`, unless autocast is on.
    """
    autocasts, in_fp32 = is_autocast(x), args.moe_router_in_fp32
    if in_fp32 and autocasts:
        with torch.autocast(x.device.type, enabled=False):
            return run(layer, x, args, bias, mask, counting, losses)
    if bias is not None and bias.requires_grad:
        bias = bias.detach()
    # Only a plain `nn.Linear` says what it takes. A hook or a wrapper may move and cast its input.
    plain = type(layer) is nn.Linear and nn.Linear.forward is _LINEAR_FORWARD and runs_class_forward(layer)
    if plain:
        weight, device = layer.weight, x.device
        dtype = weight.dtype
        if x.dtype != dtype or weight.device != device or type(x) is not Tensor:
            in_fp32 = in_fp32 or (dtype == torch.float32 and x.dtype.itemsize == 2 and not autocasts)
            check_tensor("x", x, dtypes=COMPUTE_DTYPES if autocasts or in_fp32 else (dtype,), device=weight.device)
        fuses = is_eager((x, weight, bias, mask)) and not (settings.batch_invariant or x.is_meta)
        if fuses and layer.bias is None and dtype in COMPUTE_DTYPES:
            x, weight = (autocast(x), autocast(weight)) if autocasts else (x, weight)
            wide = _wide(dtype) if in_fp32 else None
            dtype = wide or (_scores_dtype(x) if autocasts else dtype)
            operands = (bias, *_known_choice(*_fields(args, weight.shape[0], bias)), dtype, True, None, mask, counting)
            return _record(x, weight, (dispatch.implementation("gate", device), wide, operands, losses))

    with dense_products():
        x = _without_padding(x, mask)
        logits = _call_in_fp32(layer, x, plain) if in_fp32 else layer(x)
    check_tensor("logits", logits, shape=(x.shape[0], "E"))
    choice = _choice(*_fields(args, check_logits(logits), bias))
    return *run_gate(logits, bias, mask, *choice, _scores_dtype(logits), True, counting, losses), logits


def _fields(args: Arguments, experts: int, bias: Tensor | None) -> tuple[Any, ...]:
    """`_choice`'s arguments."""
    if bias is not None and bias.shape != (experts,):
        check_tensor("selection_bias", bias, shape=(experts,))
    groups = args.moe_num_groups, args.moe_top_groups, args.moe_group_top_k
    weighing = args.moe_scoring, args.moe_normalize_expert_weights or False, args.moe_routing_scale
    return (experts, args.moe_top_k, bias is not None, *groups), weighing


def _choice(selecting: tuple[Any, ...], weighing: tuple[Any, ...]) -> tuple[Selection, Weighting]:
    selection = checked_selection(*selecting, prefix="moe_")
    if weighing[0] == "softmax" and selection.rank_by == _BY_LOGITS:  # as MegaBlocks ranks
        selection = Selection(selection.top_k, _BY_ROUNDED_SCORES)
    return selection, checked_weighting(*weighing)


_known_choice = functools.lru_cache(_choice)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _scores_dtype(logits: Tensor) -> torch.dtype:
    """CUDA's autocast gives a softmax in float32."""
    widened = logits.is_cuda and is_autocast(logits) and logits.dtype == torch.get_autocast_dtype("cuda")
    return torch.float32 if widened else logits.dtype


def _without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """The weight's gradient is a product with every row, and zero times NaN is NaN."""
    return x if mask is None else x.where(mask.reshape(-1, 1), 0)


def _call_in_fp32(layer: Any, x: Tensor, plain: bool) -> Tensor:
    stored = getattr(getattr(layer, "weight", None), "dtype", torch.float32)
    wide = _wide(stored)
    if plain:
        return F.linear(x.to(wide), layer.weight.to(wide), None if layer.bias is None else layer.bias.to(wide))
    if stored != wide:
        raise ValueError(
            "moe_router_in_fp32: expected a float32 weight in a router.layer that is hooked, wrapped or replaced, "
            f"got {stored}. Call float() on the router."
        )
    return layer(x.to(wide))


class _LinearGate(torch.autograd.Function):
    """The logits are in the dtype `wide`, if that is given. Backward's products are in the weight's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rest: tuple[Any, ...]) -> tuple[Any, ...]:
        backend, wide, operands, losses = rest
        if wide is None:
            logits = F.linear(x, weight)
        elif x.is_cuda and x.dtype == weight.dtype and x.dtype.itemsize == 2:  # their products are exact in float32
            logits = torch.mm(x, weight.t(), out_dtype=wide)
        else:
            logits = F.linear(x.to(wide), weight.to(wide))
        weights, ids, scores, counts = backend.gate(logits, *operands)
        ctx.save_for_backward(x, weight, operands[-2], logits, ids, None if losses is None else counts)
        ctx.settings = gate_settings(operands[2], operands[-1], losses)
        ctx.set_materialize_grads(False)
        return weights, ids, scores, counts, logits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight, mask, *saved), (needs_x, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        dtype = weight.dtype
        grad = differentiate_gate((grads[0], grads[2], *saved), ctx.settings, dtype if grads[4] is None else None)
        if grads[4] is not None:
            grad = (grad + grads[4]).to(dtype)
        rows = _without_padding(x if x.dtype == dtype else x.to(dtype), mask) if needs_weight else None
        return grad.mm(weight) if needs_x else None, None if rows is None else grad.t().mm(rows), None


_record = eager_apply(_LinearGate)
