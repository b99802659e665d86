"""A `ParallelMLP` whose experts are spread over a group: what it runs within the exchange, and beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..functional._activations import fused_function, runs_class_forward
from ..functional._expert_parallel import Spread, foldable, run_sharded
from ..functional._scale_gradient import scale_gradient
from . import mpu
from ._invariant import dense_products
from ._overrides import can_fuse, overrides_any

if TYPE_CHECKING:
    from .moe import ParallelMLP

METHODS = ("forward_fn", "parallel_forward_once")  # in which a client may have an exchange of its own


def run(
    layer: ParallelMLP, x: Tensor, ids: Tensor, weights: Tensor, count: bool, meanwhile: Callable[[], None] | None
) -> tuple[Tensor, Any]:
    """The output [T, H], and with `count` how many of this rank's slots chose each expert."""
    (x, ids, weights), args, mlp = layer._matrices(x, ids, weights), layer.args, layer.mlp
    copies, max_tokens = mpu.hidden_sharding_degree(args), args.expert_parallel_max_tokens
    # MegaBlocks' rule: it passes slots for tokens here, so K counts twice.
    capacity, bound = layer._capacity(ids.numel() * copies), None
    if args.expert_parallel_max_load is not None:
        bound = math.ceil(args.expert_parallel_max_load * (max_tokens or x.shape[0]) * layer.top_k * copies)

    # The exchange scales all gradients within, whatever a rank runs there. Only the fused pass on our own weights
    # can leave it at that. Anything else scales its weights' gradients itself, and undoes the exchange's share.
    scale = foldable(getattr(mlp, "gradient_scale", None), x)
    fuses = can_fuse(mlp) and not overrides_any(layer, layer._unfused_methods)
    folds = scale != 1 and fuses and not overrides_any(mlp, ("scale_grad",))
    folds = folds and fused_function(mlp._activation()) is not None
    undone = 1.0 if folds else scale
    fused = mlp._projections(x, not folds) if fuses else None  # before the exchange's wait

    def local_experts(rows: Tensor, ids: Tensor, weights: Tensor, slots: int | None) -> Tensor:
        rows, weights = scale_gradient(rows, undone), scale_gradient(weights, undone)
        if fuses or slots is None:
            out, _ = layer._run_local(rows, ids, weights, capacity, False, bound if slots is None else slots, fused)
        else:
            out = _run_by_slot(layer, rows, ids, weights, capacity, slots)
        return scale_gradient(out, 1 / undone)

    route = args.expert_parallel_group, args.expert_parallel_exchange, max_tokens, args.precision is not None
    spread = Spread(layer.num_experts, *route)
    trains = any(weight.requires_grad for weight in mlp.parameters())
    options = {"trains": trains, "gradient_scale": scale, "meanwhile": meanwhile, "count": count}
    return run_sharded(x, ids, weights, local_experts, spread, **options)


def _run_by_slot(layer: ParallelMLP, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, slots: int) -> Tensor:
    """Under MegaBlocks, a client's code gets one row for each slot of its own experts, and none to skip."""
    (indices, bin_ids, bins, _), top_k = layer._sort_local_slots(ids), ids.shape[1]
    rows = ops.gather(x, indices, bin_ids, bins, top_k)[:slots]
    rows, _ = layer._run_local(rows, bin_ids[:slots, None], weights.flatten()[indices[:slots], None], capacity)
    return ops.scatter(F.pad(rows, (0, 0, 0, ids.numel() - slots)), indices, bin_ids, None, bins, top_k)


def can_overlap(experts: nn.Module) -> bool:
    """Whether calling `experts` would run our own exchange and nothing else. A compiler orders the work itself."""
    if torch.compiler.is_compiling() or not getattr(experts, "_is_parallel", False):
        return False
    return runs_class_forward(experts) and not overrides_any(experts, ("forward", *METHODS))


def run_beside(
    experts: nn.Module, shared_expert: nn.Module, x: Tensor, routed: Sequence[Tensor], options: dict[str, Any]
) -> tuple[Any, Tensor]:
    """The results of both. The shared expert runs while the tokens travel."""
    shared = []

    def meanwhile() -> None:
        with dense_products():
            shared.append(shared_expert(x))

    return experts(x, *routed, _meanwhile=meanwhile, **options), shared[0]
