"""The MoE layer and its load-balancing loss. `dMoE` runs this same forward pass, without a capacity."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import ops
from .._autocast import autocast, is_autocast
from .._checks import check_tensor, checked_integers, checked_mask
from ..backend.operands import Projection
from ..functional._activations import runs_class_forward
from ..functional._balancing import normalized, real_tokens
from ..functional._capacity import count_slots, drop_overflow
from ..functional._moe_experts import run_experts
from . import _losses, _parallel, arguments, common, mlp, mpu, router, sharedexpert_registry
from ._expert_weights import resolve_dtensor
from ._invariant import dense_products
from ._overrides import can_fuse, overrides_any
from .arguments import Arguments

__all__ = [
    "MoE",
    "ParallelMLP",
    "batched_load_balancing_loss",
    "clear_load_balancing_loss",
    "get_load_balancing_loss",
    "save_load_balancing_loss",
]


class MoE(nn.Module):
    """A router and experts that each take a limited number of tokens. `x` is [..., H].

    Returns the output, or `(output, bias)` if `args.bias and args.return_bias`.
    """

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.args = args
        self.router = router.LearnedRouter(args)
        self.experts = self._init_experts_mlp(args)
        self.shared_expert = sharedexpert_registry.get(args) if args.shared_expert else None

    def _init_experts_mlp(self, args: Arguments) -> nn.Module:
        return ParallelMLP(args)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """`mask` [...] is True or 1 at real tokens. The others may hold NaN, give zeros and count in no loss."""
        if not isinstance(x, Tensor):
            check_tensor("x", x)
        gate, experts, shared_expert = self.router, self.experts, self.shared_expert
        own = _runs_only(gate, _ROUTER_FORWARD) and _runs_only(experts, _EXPERTS_FORWARD)
        if mask is not None and not (own and shared_expert is None):  # ours alone never read the padding
            x = x.where(checked_mask(mask, "x", x).unsqueeze(-1), 0)
        given, x = x, autocast(x) if is_autocast(x) else x
        seen = given if x is given or self.args.moe_router_in_fp32 else x
        routed = gate(seen) if mask is None else gate(seen, mask)
        options = {"_own_router": True} if own else {}

        if shared_expert is None:
            out = experts(x, *routed, **options)
            if mask is None or (own and (experts.bias is None or self.args.return_bias)):
                return out
        elif self.args.moe_expert_model_parallelism and _parallel.can_overlap(experts):
            out, shared = _parallel.run_beside(experts, shared_expert, x, routed, options)
        else:
            out = experts(x, *routed, **options)
            with dense_products():
                shared = shared_expert(x)
        out, *bias = out if isinstance(out, tuple) else (out,)
        if shared_expert is not None:
            out = shared_expert.add_experts_sharedexpert(shared, out)
            if bias and self.args.shared_expert_weighted_sum:
                bias = [bias[0] * mlp._routed_share(self.args)]
        if mask is not None:
            out = out.where(mask.bool().unsqueeze(-1), 0)
        return (out, bias[0]) if bias else out


def _runs_only(module: Any, forward: Callable[..., Any]) -> bool:
    return getattr(type(module), "forward", None) is forward and runs_class_forward(module)


class ParallelMLP(nn.Module):
    """`MoE`'s experts, on one rank or spread over a group."""

    mlp: Any  # clients put any module here
    bias: nn.Parameter | None
    _unfused_methods: ClassVar[tuple[str, ...]] = ("permute_and_compute",)
    _counting_methods: ClassVar[tuple[str, ...]] = ("forward_fn", "forward_once")  # their counts may cost a sort

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        arguments._check(args)
        self.args = args
        self.num_experts, self.top_k = args.moe_num_experts, args.moe_top_k
        self.sort_end_bit = max((int(self.num_experts) - 1).bit_length(), 1)
        self._local_experts, self._is_parallel = mpu.experts_per_rank(args), bool(args.moe_expert_model_parallelism)
        self.mlp = self._init_mlp(args)
        bias = torch.zeros(args.hidden_size, dtype=common.dtype(args), device=args.device) if args.bias else None
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))

    def _init_mlp(self, args: Arguments) -> nn.Module:
        if args.mlp_type != "mlp":
            warnings.warn(f"MoE's experts ignore mlp_type={args.mlp_type!r}; dMoE's follow it", stacklevel=2)
        return mlp.MLP(args)

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        scores: Tensor,
        expert_weights: Tensor,
        top_experts: Tensor,
        *,
        _meanwhile: Callable[[], None] | None = None,
        _own_router: bool = False,  # the three are as a `LearnedRouter` gave them
    ) -> Tensor | tuple[Tensor, Tensor]:
        args = self.args
        balances = self.training and args.moe_loss_weight > 0 and not args.moe_attach_losses
        if self._is_parallel and not overrides_any(self, _parallel.METHODS):
            out, counts = _parallel.run(self, x, top_experts, expert_weights, balances, _meanwhile)
        elif self._is_parallel or overrides_any(self, self._counting_methods):
            out, counts = self.forward_fn(x, expert_weights, top_experts)
        else:
            tokens, ids, weights = x, top_experts, expert_weights
            if not _own_router or ids.shape[1] != self.top_k:
                tokens, ids, weights = self._matrices(x, ids, weights)
            elif x.dim() != 2:
                tokens = router._token_matrix(x, args)
            out, counts = self._run_local(tokens, ids, weights, self._capacity(tokens.shape[0]), balances)
            if balances and counts is None:
                counts = count_slots(ids, weights, self._local_experts)
        if balances:
            if not _own_router:
                scores = self._without_skipped(scores, top_experts)
            if args.moe_scoring != "softmax":
                scores = normalized(scores).to(scores.dtype)
            _losses.BALANCING.add((counts, scores), self)
        if x.dim() != 2:
            out = out.view(x.shape)
        if (stored := self.bias) is None:
            return out
        bias = resolve_dtensor(stored)
        if not args.return_bias:
            return out + bias
        # FSDP frees the parameter's memory as soon as this call returns.
        return out, bias.clone() if getattr(self, "_is_fsdp_managed_module", False) else bias

    def forward_fn(self, x: Tensor, expert_weights: Tensor, top_experts: Tensor) -> tuple[Tensor, Tensor]:
        once = self.parallel_forward_once if self._is_parallel else self.forward_once
        return once(x, expert_weights, top_experts)

    def forward_once(self, x: Tensor, expert_weights: Tensor, top_experts: Tensor) -> tuple[Tensor, Tensor]:
        """The output [T, H], and how many slots chose each expert (int32 [E]), dropped ones included."""
        x, ids, weights = self._matrices(x, top_experts, expert_weights)
        out, counts = self._run_local(x, ids, weights, self._capacity(x.shape[0]), count=True)
        return out, count_slots(ids, weights, self._local_experts) if counts is None else counts

    def parallel_forward_once(self, x: Tensor, expert_weights: Tensor, top_experts: Tensor) -> tuple[Tensor, Tensor]:
        """`forward_once` over the expert-parallel group. The counts are of this rank's own tokens."""
        return _parallel.run(self, x, top_experts, expert_weights, True, None)

    def expert_capacity(self, tokens: int) -> int:
        """How many slots an expert takes from a batch of `tokens`. With 0 it takes all."""
        ranks = mpu.get_expert_parallel_world_size(self.args)
        return torch.sym_int((self.args.moe_capacity_factor or 0) * (self.top_k * tokens * ranks / self.num_experts))

    def load_balancing_loss(self, tokens_per_expert: Tensor, expert_scores: Tensor) -> Tensor:
        """This layer's loss, without `moe_loss_weight`."""
        check_tensor("scores", expert_scores, shape=("T", self.num_experts))
        _check_entry(tokens_per_expert, expert_scores, expert_scores.shape[0], self.num_experts)
        return _losses.imbalance([tokens_per_expert], [expert_scores], self.top_k, 1, expert_scores.dtype)

    def indices_and_bins(self, top_expert: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`(indices, bin_ids, bins, tokens_per_expert)`: the int32 routing tensors that `megablocks.ops` takes."""
        return _sort_slots(top_expert, self.num_experts)

    def permute_and_compute(
        self,
        x: Tensor,
        tokens_per_expert: Tensor,
        indices: Tensor,
        bin_ids: Tensor,
        expert_weights: Tensor | None,
        bins: Tensor,
        expert_capacity: int,
        top_k: int,
    ) -> Tensor:
        """The experts without fusion: gather, a call of `self.mlp`, scatter."""
        capacity = expert_capacity or int(tokens_per_expert.max())
        rows = ops.binned_gather(router._token_matrix(x, self.args), indices, bins, capacity, top_k)
        return ops.binned_scatter(self.mlp(rows), indices, expert_weights, bins, top_k)

    def _without_skipped(self, scores: Tensor, ids: Tensor) -> Tensor:
        """Zeros for each token whose ids are all skipped. The loss refuses scores of another shape, if it is taken."""
        if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[0] * self.top_k != ids.numel():
            return scores
        return scores.where(real_tokens(ids.reshape(scores.shape[0], self.top_k), self.num_experts), 0)

    def _capacity(self, tokens: int) -> int:
        return self.expert_capacity(tokens)

    def _has_capacity(self) -> bool:
        return bool(self.args.moe_capacity_factor)

    def _matrices(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As [T, H], [T, K] and [T, K]. A client's router may give the last two in any shape."""
        x = router._token_matrix(x, self.args)
        shape = (x.shape[0], self.top_k)
        for name, tensor in (("top_experts", ids), ("expert_weights", weights)):
            check_tensor(name, tensor, device=x.device)
            if tensor.numel() != shape[0] * shape[1]:
                raise ValueError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
        ids = checked_integers("top_experts", ids)
        if ids.shape != shape or weights.shape != shape:
            ids, weights = ids.reshape(shape), weights.reshape(shape)
        return x, ids, weights

    def _run_local(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        capacity: int,
        count: bool = False,
        max_rows: int | None = None,
        fused: tuple[Projection, Projection] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's experts. With `count` also their counts, if those come as a by-product.

        A caller that knows the experts to be fused may have made their projections already.
        """
        mlp = self.mlp
        if fused is None and (not can_fuse(mlp) or overrides_any(self, self._unfused_methods)):
            indices, bin_ids, bins, sizes = self._sort_local_slots(ids)
            routing = (sizes, indices, bin_ids, weights.flatten(), bins)
            return self.permute_and_compute(x, *routing, capacity, ids.shape[1]), sizes
        counts = None
        # Comparing a traced capacity would bind the number of tokens.
        if (self._has_capacity() and torch.compiler.is_compiling()) or capacity > 0:
            ids, counts = drop_overflow(ids, weights, self._local_experts, capacity)
        up, down = mlp._projections(x) if fused is None else fused
        count, precision = count and counts is None, self.args.precision
        out, found = run_experts(
            x, (ids, weights, None, max_rows), up, down, mlp._activation(), None, None, precision, count=count
        )
        return out, found if counts is None else counts

    def _sort_local_slots(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return _sort_slots(ids, self._local_experts)


# As they were on import, so that one which is patched later is not taken for ours.
_ROUTER_FORWARD, _EXPERTS_FORWARD = router.LearnedRouter.forward, ParallelMLP.forward


def _sort_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Skipped ids sort last, past the last bin."""
    ids = checked_integers("top_experts", ids).flatten().long()
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts).int()
    bin_ids, indices = ops.sort(ids, int(experts).bit_length())
    counts = ops.histogram(ids, experts)
    return indices, bin_ids, ops.inclusive_cumsum(counts, 0).view(-1), counts


def save_load_balancing_loss(loss: Any) -> None:
    _losses.BALANCING.add(loss)


def get_load_balancing_loss() -> list[Any]:
    """The live list of `(tokens_per_expert, scores)`, one for each forward pass in training mode."""
    return _losses.BALANCING.entries()


def clear_load_balancing_loss() -> None:
    _losses.BALANCING.entries().clear()


def batched_load_balancing_loss(args: Arguments) -> Tensor | float:
    """The weighted loss of this pipeline stage's layers, which must each have run once since the list was cleared."""
    if args.moe_loss_weight == 0 or args.moe_attach_losses:
        return 0.0
    entries = get_load_balancing_loss()
    layers = args.num_layers_per_virtual_pipeline_stage
    if layers is None:
        layers = args.num_layers // args.pipeline_model_parallel_size
    if len(entries) != layers or not entries:
        raise ValueError(
            f"expected {layers} load-balancing entries (num_layers={args.num_layers}, "
            f"pipeline_model_parallel_size={args.pipeline_model_parallel_size}, "
            f"num_layers_per_virtual_pipeline_stage={args.num_layers_per_virtual_pipeline_stage}), got {len(entries)}. "
            "num_layers counts MoE layers alone; each adds one entry for each forward pass in training mode, "
            "until clear_load_balancing_loss() is called."
        )
    counts, scores = [entry[0] for entry in entries], [entry[1] for entry in entries]
    for entry in entries:
        _check_entry(entry[0], entry[1], scores[0].shape[0], args.moe_num_experts)
    _losses.warn_if_detached("load-balancing loss", scores)
    dtype = torch.float32 if args.moe_lbl_in_fp32 else scores[0].dtype
    loss = _losses.imbalance(counts, scores, args.moe_top_k, args.moe_loss_weight / args.num_layers, dtype)
    _losses.BALANCING.ignore_repeats_under(loss)
    return loss


def _check_entry(counts: Tensor, scores: Tensor, tokens: int, experts: int) -> None:
    if not isinstance(scores, Tensor) or scores.shape != (tokens, experts):
        check_tensor("scores", scores, shape=(tokens, experts))
    if not isinstance(counts, Tensor) or counts.shape != (experts,) or counts.device != scores.device:
        check_tensor("tokens_per_expert", counts, shape=(experts,), device=scores.device)
