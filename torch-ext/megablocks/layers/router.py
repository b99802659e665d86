"""The learned router, its selection bias and its z-loss."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._checks import check_tensor, checked_mask, is_dtensor
from ..backend.router import Counting, Losses
from ..functional._balancing import update_selection_bias, z_loss
from . import _linear_gate, _losses, arguments, common
from ._expert_weights import fill
from .arguments import Arguments

__all__ = ["LearnedRouter", "batched_router_zloss", "clear_router_zloss", "update_selection_biases"]

_WHOLE_BATCH = Counting()


class LearnedRouter(nn.Module):
    """A linear map, a score for each expert, and each token's top K.

    Attributes:
        selection_bias: with `moe_selection_bias`, a float32 buffer [E].
        counts: with that, each expert's slots in training since `update_selection_biases`, int64 [E]. It is no
            buffer, since DDP would overwrite it with the first rank's.
    """

    selection_bias: Tensor | None
    counts: Any = None

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        arguments._check(args)
        self.args = args
        self.layer = nn.Linear(
            args.hidden_size, args.moe_num_experts, bias=False, dtype=common.dtype(args), device=args.device
        )
        bias = torch.empty(args.moe_num_experts, dtype=torch.float32, device=args.device)
        self.register_buffer("selection_bias", bias if args.moe_selection_bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        weight = self.layer.weight
        if is_dtensor(weight):  # its shards may all draw the same numbers
            self.args.init_method(whole := torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
            fill(weight, whole)
        else:
            self.args.init_method(weight)
        if (bias := self._buffers.get("selection_bias")) is not None:
            self.counts = torch.zeros_like(bias.zero_(), dtype=torch.int64)

    def jitter(self, x: Tensor) -> Tensor:
        """Multipliers for `x`, uniform within `moe_jitter_eps` of 1."""
        eps = self.args.moe_jitter_eps or 0.0
        return (1 - eps) + 2 * eps * torch.rand(x.shape, dtype=x.dtype, device=x.device)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """From `x` [..., H]: scores [T, E], expert weights [T, K] and int64 expert ids [T, K].

        `mask` [...] is True or 1 at real tokens. The others may hold NaN, and get ids of -1 and zeros.
        """
        args, training, tokens = self.args, self.training, _token_matrix(x, self.args)
        bias = self._buffers.get("selection_bias")
        if mask is not None:
            mask = checked_mask(mask, "x", x)
        if training and args.moe_jitter_eps is not None:
            tokens = tokens * self.jitter(tokens)
        counting, losses = _WHOLE_BATCH if training and bias is not None else None, None
        if training and args.moe_attach_losses:
            counting, losses = _attached(args, x)
        weights, ids, scores, counts, logits = _linear_gate.run(self.layer, tokens, args, bias, mask, counting, losses)

        if args.moe_zloss_weight != 0 and not args.moe_attach_losses:
            _losses.ROUTER_LOGITS.add((logits, None if mask is None else mask.flatten()), self)
        # Checkpointing repeats this in backward. Compiled, that doubles every count, which changes no update.
        if training and bias is not None and (is_dynamo_compiling() or torch._C._current_graph_task_id() == -1):
            self._counts_beside(bias).add_(counts[0])
        if args.uniform_expert_assignment:
            in_turn = (torch.arange(ids.numel(), device=ids.device) % args.moe_num_experts).view(ids.shape)
            ids = in_turn.where(ids >= 0, -1)
        return scores, weights, ids

    def _counts_beside(self, bias: Tensor) -> Tensor:
        """FSDP moves buffers without telling their module."""
        if self.counts is None or self.counts.device != bias.device:
            is_real = self.counts is not None and not self.counts.is_meta
            self.counts = self.counts.to(bias.device) if is_real else torch.zeros_like(bias, dtype=torch.int64)
        return self.counts

    def _apply(self, *args: Any, **kwargs: Any) -> LearnedRouter:
        before = self._buffers.get("selection_bias")
        super()._apply(*args, **kwargs)
        if before is not None:
            after: Any = self.selection_bias
            if after.dtype != torch.float32:
                self.selection_bias = before.to(after.device, torch.float32)
            self._counts_beside(after)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if (bias := self._buffers.get("selection_bias")) is not None:  # `assign` brings a dtype and a device
            self.selection_bias = bias.float()
            self._counts_beside(bias)


def _attached(args: Arguments, x: Tensor) -> tuple[Counting, Losses]:
    """The balancing loss is a mean over the layers, as it is in the list."""
    scale, sequence = float(args.moe_loss_scale), args.moe_sequence_loss_weight
    losses = Losses(scale * args.moe_loss_weight / args.num_layers, scale * sequence, scale * args.moe_zloss_weight)
    if sequence == 0:
        return _WHOLE_BATCH, losses
    if x.dim() < 3:
        expected = "S, B" if args.moe_sequence_first else "B, S"
        raise ValueError(f"x: moe_sequence_loss_weight expects shape [{expected}, H], got {list(x.shape)}")
    first = args.moe_sequence_first
    return Counting(math.prod(x.shape[1:-1] if first else x.shape[:-2]), first), losses


@torch.no_grad()
def update_selection_biases(model: nn.Module, rate: float = 1e-3, *, group: dist.ProcessGroup | None = None) -> None:
    """`functional.update_selection_bias` for each router in `model` that has a bias. It starts their counts again.

    Args:
        group: the ranks that hold the same routers. All of them call this, after each optimizer step.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a module, got {type(model).__name__}")
    if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            "group: expected the ranks that hold the same routers, such as torch.distributed.group.WORLD, got None. "
            "By its own counts alone, each rank's bias would drift from the others'."
        )
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for router in model.modules():
        if isinstance(router, LearnedRouter) and (bias := router._buffers.get("selection_bias")) is not None:
            alike.setdefault((bias.shape, bias.device, bias.dtype), []).append((bias, router._counts_beside(bias)))
    if not alike:
        raise ValueError("model: expected a layer that was built with moe_selection_bias=True, got none")
    for pairs in alike.values():
        biases, counts = map(list, zip(*pairs))
        update_selection_bias(stacked := torch.stack(biases), torch.stack(counts), rate, group=group)
        torch._foreach_copy_(biases, stacked.unbind())
        torch._foreach_zero_(counts)


def batched_router_zloss(args: Arguments) -> Tensor | int:
    """A vector with the weighted z-loss of each router call since `clear_router_zloss`."""
    if args.moe_zloss_weight == 0:
        warnings.warn("the router z-loss was asked for, but moe_zloss_weight is 0", stacklevel=2)
        return 0
    if args.moe_attach_losses:
        return 0
    entries = _losses.ROUTER_LOGITS.entries()
    if not entries:
        raise ValueError("no router with a nonzero moe_zloss_weight has run since clear_router_zloss()")
    _losses.warn_if_detached("z-loss", [logits for logits, _ in entries])
    losses = args.moe_zloss_weight * torch.stack([z_loss(logits, mask=mask) for logits, mask in entries])
    _losses.ROUTER_LOGITS.ignore_repeats_under(losses)
    return losses.to(torch.float32 if args.moe_zloss_in_fp32 else entries[0][0].dtype)


def clear_router_zloss() -> None:
    _losses.ROUTER_LOGITS.entries().clear()


def _token_matrix(x: Tensor, args: Arguments) -> Tensor:
    """`x` [..., H] as [T, H]."""
    if not isinstance(x, Tensor) or not (shape := x.shape) or shape[-1] != args.hidden_size:
        check_tensor("x", x)
        raise ValueError(f"x: expected shape [..., {args.hidden_size}], got {list(x.shape)}")
    return x if len(shape) == 2 else x.reshape(-1, args.hidden_size)
