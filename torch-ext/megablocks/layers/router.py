"""The learned router and its z-loss."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn

from .._autocast import autocast_dtype
from .._checks import COMPUTE_DTYPES, check_tensor
from ..functional._activations import runs_class_forward
from ..functional._route import route_with_scores
from . import _losses, arguments, common
from ._expert_weights import fill
from ._invariant import dense_products
from .arguments import Arguments

__all__ = ["LearnedRouter", "batched_router_zloss", "clear_router_zloss"]


class LearnedRouter(nn.Module):
    """A linear map, a softmax over all experts, and each token's top K."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        arguments._check(args)
        self.args = args
        self.layer = nn.Linear(
            args.hidden_size, args.moe_num_experts, bias=False, dtype=common.dtype(args), device=args.device
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        weight = self.layer.weight
        if hasattr(weight, "to_local"):  # a DTensor's shards may all draw the same numbers
            self.args.init_method(whole := torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
            fill(weight, whole)
        else:
            self.args.init_method(weight)

    def jitter(self, x: Tensor) -> Tensor:
        """Multipliers for `x`, uniform within `moe_jitter_eps` of 1."""
        eps = self.args.moe_jitter_eps or 0.0
        return (1 - eps) + 2 * eps * torch.rand(x.shape, dtype=x.dtype, device=x.device)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `x` [..., H]: scores [T, E], expert weights [T, K] and int64 expert ids [T, K]."""
        args = self.args
        x = _token_matrix(x, args)
        _check_input_of(self.layer, x)
        if self.training and args.moe_jitter_eps is not None:
            x = x * self.jitter(x)
        with dense_products():
            logits = self.layer(x)
        if args.moe_zloss_weight != 0:
            _losses.ROUTER_LOGITS.add(logits, self)
        # CUDA's autocast gives a softmax in float32.
        widened = logits.is_cuda and logits.dtype == autocast_dtype(logits.device)
        weights, ids, scores = route_with_scores(
            logits,
            args.moe_top_k,
            normalize=args.moe_normalize_expert_weights or False,
            dtype=torch.float32 if widened else None,
        )
        if args.uniform_expert_assignment:
            ids = (torch.arange(ids.numel(), device=ids.device) % args.moe_num_experts).view(ids.shape)
        return scores, weights, ids


def batched_router_zloss(args: Arguments) -> Tensor | int:
    """A vector with the weighted z-loss of each router call since `clear_router_zloss`."""
    if args.moe_zloss_weight == 0:
        warnings.warn("the router z-loss was asked for, but moe_zloss_weight is 0", stacklevel=2)
        return 0
    logits = _losses.ROUTER_LOGITS.entries()
    if not logits:
        raise ValueError("no router with a nonzero moe_zloss_weight has run since clear_router_zloss()")
    _losses.warn_if_detached("z-loss", logits)
    losses = args.moe_zloss_weight * torch.stack([_losses.mean_squared_logsumexp(call) for call in logits])
    _losses.ROUTER_LOGITS.ignore_repeats_under(losses)
    return losses.to(torch.float32 if args.moe_zloss_in_fp32 else logits[0].dtype)


def clear_router_zloss() -> None:
    _losses.ROUTER_LOGITS.entries().clear()


def _check_input_of(layer: nn.Module, x: Tensor) -> None:
    """Only a plain `nn.Linear` says what it takes. A hook or a wrapper may move and cast its input."""
    if type(layer) is nn.Linear and runs_class_forward(layer):
        weight = layer.weight
        dtypes = (weight.dtype,) if autocast_dtype(x.device) is None else COMPUTE_DTYPES
        check_tensor("x", x, dtypes=dtypes, device=weight.device)


def _token_matrix(x: Tensor, args: Arguments) -> Tensor:
    """`x` [..., H] as [T, H]."""
    check_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] != args.hidden_size:
        raise ValueError(f"x: expected shape [..., {args.hidden_size}], got {list(x.shape)}")
    return x if x.dim() == 2 else x.reshape(-1, args.hidden_size)
