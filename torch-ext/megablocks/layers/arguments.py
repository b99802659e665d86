"""The settings of a layer."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_int
from ..functional._exchanges import check_exchange
from ..functional._expert_checks import MAX_EXPERTS, check_precision
from ..functional._route import check_number, checked_scoring, checked_selection

__all__ = ["DEFAULT_ACTIVATION_FN", "Arguments", "InitFn", "from_megatron"]

InitFn = Callable[[Tensor], Any]

DEFAULT_ACTIVATION_FN = functools.partial(F.gelu, approximate="tanh")
_DEFAULT_INIT = functools.partial(nn.init.normal_, mean=0.0, std=0.02)

# MegaBlocks removed these in 0.6. Clients still pass them, with these values.
_REMOVED = {
    "moe_weight_parallelism": False,
    "weight_parallel_group": None,
    "quantize_inputs_num_bits": -1,
    "quantize_rematerialize_num_bits": -1,
    "quantize_scatter_num_bits": -1,
}


def _default_device() -> int | torch.device:
    device = torch.get_default_device()
    return torch.cuda.current_device() if device.type != "meta" and torch.cuda.is_available() else device


@dataclasses.dataclass
class Arguments:
    """Fields may change until a layer is built from them. The layer keeps this object as `args`."""

    hidden_size: int = 1024
    ffn_hidden_size: int = 4096
    num_layers: int = 1  # MoE layers in the whole model, for the balancing loss
    bias: bool = True
    return_bias: bool = True
    activation_fn: Any = DEFAULT_ACTIVATION_FN

    moe_num_experts: int = 1
    moe_top_k: int = 1
    moe_capacity_factor: float = 1  # for MoE; 0 drops nothing
    moe_normalize_expert_weights: float | None = None  # the p of a p-norm
    moe_loss_weight: float = 0.1
    moe_jitter_eps: float | None = None
    moe_lbl_in_fp32: bool = False

    moe_expert_model_parallelism: bool = False
    expert_parallel_group: dist.ProcessGroup | None = None
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None

    memory_optimized_mlp: bool = False
    mlp_type: str = "mlp"
    mlp_impl: str = "grouped"

    fp16: bool = True  # wins over bf16
    bf16: bool = False
    device: int | str | torch.device = dataclasses.field(default_factory=_default_device)
    init_method: InitFn = _DEFAULT_INIT
    output_layer_init_method: InitFn = _DEFAULT_INIT

    uniform_expert_assignment: bool = False

    shared_expert: bool = False
    fc_cls: Any = nn.Linear
    fc_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    remat_act_fn: bool = True  # has no effect
    shared_expert_hidden_size: int | None = None
    shared_expert_weighted_sum: bool = False

    moe_zloss_weight: float = 0
    moe_zloss_in_fp32: bool = False

    moe_weight_parallelism: bool = False
    weight_parallel_group: dist.ProcessGroup | None = None
    quantize_inputs_num_bits: int = -1
    quantize_rematerialize_num_bits: int = -1
    quantize_scatter_num_bits: int = -1

    expert_parallel_exchange: str = "all_to_all"
    expert_parallel_max_tokens: int | None = None  # on any rank; "all_gather" pads to it
    expert_parallel_max_load: float | None = None  # for "all_gather": a rank's slots, over their mean

    moe_scoring: str = "softmax"  # these five are keywords of `functional.route`
    moe_routing_scale: float = 1.0
    moe_num_groups: int = 1
    moe_top_groups: int | None = None
    moe_group_top_k: int = 2
    moe_selection_bias: bool = False
    moe_router_in_fp32: bool = False

    moe_attach_losses: bool = False  # the router's backward pass adds their gradients, and no list is kept
    moe_loss_scale: float = 1.0  # of the attached losses: whatever the main loss is multiplied by
    moe_sequence_loss_weight: float = 0
    moe_sequence_first: bool = False  # x is [S, ..., H], not [..., S, H]

    precision: str | None = None  # of the routed experts
    reuse_casts: bool = False  # keep the weights' FP8 casts until the weights change

    def __post_init__(self) -> None:
        _refuse_removed(self)
        if self.shared_expert_hidden_size is None:
            self.shared_expert_hidden_size = self.ffn_hidden_size

    # A process group can be neither copied nor pickled. Copies share it.

    def __copy__(self) -> Arguments:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Arguments:
        memo[id(self.expert_parallel_group)] = self.expert_parallel_group
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        group = self.expert_parallel_group
        if group is None or not isinstance(group, dist.ProcessGroup):
            return vars(self)
        if group is not dist.group.WORLD:
            raise TypeError(
                "expert_parallel_group: only the default group can be pickled. Save the layer's state_dict(), or set "
                "args.expert_parallel_group to None while you save, and to the group again after saving and loading."
            )
        return {**vars(self), "expert_parallel_group": None}


def from_megatron(megatron_args: object) -> Arguments:
    """The defaults, overwritten by each attribute of `megatron_args` that has a field's name.

    `precision` is left out: a framework's attribute of that name is the whole model's dtype.
    """
    args = Arguments()
    for field in dataclasses.fields(args):
        if field.name != "precision" and hasattr(megatron_args, field.name):
            setattr(args, field.name, getattr(megatron_args, field.name))
    return args


def _check(args: Arguments) -> None:
    """For the layers' constructors, which are the first to see the fields' final values."""
    _refuse_removed(args)
    check_int("hidden_size", args.hidden_size, 1, 2**31 - 1)
    check_int("ffn_hidden_size", args.ffn_hidden_size, 1, 2**31 - 1)
    check_int("moe_num_experts", args.moe_num_experts, 1, MAX_EXPERTS)
    check_int("moe_top_k", args.moe_top_k, 1, args.moe_num_experts)
    for name in ("moe_capacity_factor", "moe_jitter_eps"):
        if not 0 <= (getattr(args, name) or 0) < math.inf:
            raise ValueError(f"{name}: expected a finite number that is not negative, got {getattr(args, name)}")
    _check_router(args)
    check_precision(args.precision)
    if args.reuse_casts is not False and not (args.reuse_casts is True and args.precision):
        raise ValueError(f"reuse_casts: expected False, or True with precision='fp8', got {args.reuse_casts!r}")
    check_exchange("expert_parallel_exchange", args.expert_parallel_exchange)
    if args.expert_parallel_max_tokens is not None:
        check_int("expert_parallel_max_tokens", args.expert_parallel_max_tokens, 0)
    if (load := args.expert_parallel_max_load) is not None:
        if not 1 <= load < math.inf:
            raise ValueError(f"expert_parallel_max_load: expected a finite number of at least 1, got {load}")
        if args.expert_parallel_exchange != "all_gather":
            raise ValueError(f"expert_parallel_max_load: expected None unless the exchange is 'all_gather', got {load}")
    if not callable(args.activation_fn):
        raise TypeError(f"activation_fn: expected a callable, got {args.activation_fn!r}")


def _check_router(args: Arguments) -> None:
    groups = args.moe_num_groups, args.moe_top_groups, args.moe_group_top_k
    checked_selection(args.moe_num_experts, args.moe_top_k, False, *groups, prefix="moe_")
    checked_scoring("moe_scoring", args.moe_scoring)
    for name in ("moe_routing_scale", "moe_loss_scale", "moe_sequence_loss_weight"):
        check_number(name, getattr(args, name))
    for name in ("moe_selection_bias", "moe_router_in_fp32", "moe_attach_losses", "moe_sequence_first"):
        if not isinstance(getattr(args, name), bool):
            raise TypeError(f"{name}: expected True or False, got {getattr(args, name)!r}")
    for name, off in (("moe_sequence_loss_weight", 0), ("moe_loss_scale", 1)):
        if getattr(args, name) != off and not args.moe_attach_losses:
            raise ValueError(f"{name}: expected {off} unless moe_attach_losses is True, got {getattr(args, name)}")


def _refuse_removed(args: Arguments) -> None:
    for name, off in _REMOVED.items():
        if getattr(args, name) != off:
            raise NotImplementedError(f"{name}: only {off} is supported, got {getattr(args, name)!r}")
