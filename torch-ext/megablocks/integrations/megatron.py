"""Megatron-Core's experts over `grouped_experts`. Megatron is optional, so the methods import it themselves."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from ..functional import AccumulatedWeight, ClampedSwiGLU, grouped_experts
from ..functional._activations import fused_function

__all__ = ["Experts"]

# Fields of TransformerConfig that ask something of the experts which these do not do. Not every release has them all.
_UNSUPPORTED = (
    "fp8",
    "fp4",
    "use_kitchen",
    "quant_recipe",
    "activation_func_fp8_input_store",
    "activation_func_tanh_clamp_scale",
    "moe_mlp_glu_interleave_size",
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    "cpu_offloading",
    "moe_paged_stash",
    "moe_megakernel_backend",
    "moe_ncclep_zero_copy",
    "moe_virtual_expert_load_balance",
    "moe_training_matches_inference",
    "batch_invariant_mode",
)
_OFFLOADED = ("expert_fc1", "moe_act", "fused_group_mlp")


class Experts(nn.Module):
    """For `MoESubmodules.experts`. It shares its distributed checkpoints with Megatron's own experts.

    The parameters are this module's own: Megatron awaits a parameter's all-gather when its owner is called.

    Attributes:
        weight1: [E, 2F, H], gate first. Without a gate, F for 2F. E and F are this rank's shares.
        weight2: [E, H, F].
        bias1, bias2: [E * 2F] and [E * H], or None. They are flat, as Megatron spares vectors its weight decay.
    """

    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any, name: str | None = None) -> None:
        super().__init__()
        self.activation = _activation(config)
        _refuse_unsupported(config, self.activation)
        self.config, self.num_local_experts = config, num_local_experts
        self.ep_group, self.tp_group, self.dp_group = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp
        ranks, hidden = self.tp_group.size(), config.moe_latent_size or config.hidden_size
        features, remainder = divmod(config.moe_ffn_hidden_size, ranks)
        if remainder:
            raise ValueError(f"moe_ffn_hidden_size: expected a multiple of {ranks}, got {config.moe_ffn_hidden_size}")
        self._parts = 2 if config.gated_linear_unit else 1
        columns = self._parts * features
        self.weight1 = self._new_parameter((num_local_experts, columns, hidden), split=1, stride=self._parts)
        self.weight2 = self._new_parameter((num_local_experts, hidden, features), split=2)
        self.bias1 = self._new_parameter((num_local_experts * columns,)) if config.add_bias_linear else None
        self.bias2 = self._new_parameter((num_local_experts * hidden,)) if config.add_bias_linear else None
        if config.perform_initialization:
            self._initialize()
        self.register_load_state_dict_post_hook(_accept_extra_states)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor) -> tuple[Tensor, None]:
        """From sorted rows [R, H], their counts [E] and their routing weights [R], to (rows [R, H], no bias)."""
        config, experts = self.config, self.num_local_experts
        if config.moe_apply_probs_on_input:
            rows = (rows * permuted_probs[:, None]).to(rows.dtype)
        return grouped_experts(
            rows,
            tokens_per_expert,
            self._operand(self.weight1),
            self._operand(self.weight2),
            row_weights=None if config.moe_apply_probs_on_input else permuted_probs,
            up_bias=None if self.bias1 is None else self.bias1.view(experts, -1),
            down_bias=None if self.bias2 is None else self.bias2.view(experts, -1),
            activation=self.activation,
            gate="concatenated" if config.gated_linear_unit else None,
        ), None

    def backward_dw(self) -> None:
        """Megatron's call for postponed weight gradients. None is postponed."""

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        """Each expert as two linear layers, with their empty `_extra_state`s."""
        from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
        from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

        apart = (metadata or {}).get("singleton_local_shards", False)  # a key for each expert, and for its gate and up
        first, total = self.ep_group.rank() * self.num_local_experts, self.ep_group.size() * self.num_local_experts
        places = {
            expert: (f"experts.{expert}.", sharded_offsets)
            if apart
            else ("experts.", (*sharded_offsets, (len(sharded_offsets), expert, total)))
            for expert in range(first, first + self.num_local_experts)
        }
        state = {}
        for name, parameter in self.named_parameters():
            kind, layer = name[:-1], name[-1]
            parts, split = (self._parts, 0) if layer == "1" else (1, 1 if kind == "weight" else None)
            state[prefix + name] = ShardedTensorFactory(
                f"{prefix}experts.linear_fc{layer}.{kind}",
                parameter,
                functools.partial(self._shards, list(places.values()), parts, split, apart),
                functools.partial(_merged, parameter.shape),
                (0, 0, self.dp_group.rank()),
            )
        for expert, (stem, offsets) in places.items():
            for key in ("linear_fc1._extra_state", "linear_fc2._extra_state"):
                replica = (0, self.tp_group.rank(), self.dp_group.rank())
                empty = make_sharded_object_for_checkpoint(None, prefix + stem + key, offsets, replica)
                state[f"{prefix}expert{expert}.{key}"] = empty
        return state

    def _shards(
        self, places: Any, parts: int, split: int | None, apart: bool, key: str, data: Tensor, replica: Any, flat: Any
    ) -> list[Any]:
        """`data` in the order of its memory. It may be an optimizer's state, whose `key` then has a longer prefix.

        In a checkpoint, all ranks' shares of an expert's gate come before those of its up projection.
        """
        from megatron.core.dist_checkpointing import ShardedTensor

        if flat is not None:
            raise NotImplementedError("megablocks' experts have no checkpoint with a flattened_range")
        prefix, _, name = key.rpartition("experts.")
        rank, ranks, shards = self.tp_group.rank(), self.tp_group.size(), []
        for (stem, offsets), expert in zip(places, data.detach().view(len(places), -1, *data.shape[2:])):
            for part, tensor in enumerate(expert.chunk(parts)):
                suffix = ("_w", "_v")[part] if apart and parts == 2 else ""
                share = (rank, ranks) if apart else (part * ranks + rank, parts * ranks)
                axes = offsets if split is None else (*offsets, (len(offsets) + split, *share))
                place = {"replica_id": replica, "prepend_axis_num": len(offsets)}
                shards.append(ShardedTensor.from_rank_offsets(prefix + stem + name + suffix, tensor, *axes, **place))
        return shards

    def _operand(self, weight: Any) -> Tensor | AccumulatedWeight:
        """`main_grad` is there once Megatron's DistributedDataParallel has wrapped the weight."""
        if self.config.gradient_accumulation_fusion and weight.requires_grad and torch.is_grad_enabled():
            if hasattr(weight, "__fsdp_param__"):  # its buffer exists only during backward
                raise NotImplementedError("megablocks' experts have no gradient_accumulation_fusion in Megatron-FSDP")
            if hasattr(weight, "main_grad"):
                return AccumulatedWeight(_Announced.apply(weight), weight.main_grad)
        return weight

    def _new_parameter(self, shape: tuple[int, ...], split: int = 0, stride: int = 1) -> nn.Parameter:
        """Zeros. Tensor parallelism has cut dimension `split`, in `stride` places."""
        from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

        config = self.config
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        parameter: Any = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=device))
        set_tensor_model_parallel_attributes(parameter, True, split, stride)
        # Whether its replicas are those of the dense layers.
        parameter.allreduce = self.ep_group.size() == 1 and self.tp_group.size() == config.tensor_model_parallel_size
        return parameter

    def _initialize(self) -> None:
        """Matrix by matrix, so that a seed gives the values of Megatron's `SequentialMLP`."""
        from megatron.core.tensor_parallel import layers

        config, ranks = self.config, self.tp_group.size()
        place = {"params_dtype": config.params_dtype, "rank": self.tp_group.rank(), "world_size": ranks}
        for up, down in zip(self.weight1.detach(), self.weight2.detach()):
            matrices = (up, 0, self._parts, config.init_method), (down, 1, 1, config.output_layer_init_method)
            for matrix, split, stride, method in matrices:
                if config.use_cpu_initialization:
                    whole = [size * ranks if dim == split else size for dim, size in enumerate(matrix.shape)]
                    layers._initialize_affine_weight_cpu(
                        matrix, *whole, matrix.shape[split], split, method, stride, **place
                    )
                else:
                    layers._initialize_affine_weight_gpu(matrix, method, split, stride, is_expert=True)


class _Announced(torch.autograd.Function):
    """The weight itself. Its backward follows the experts', and tells Megatron that `main_grad` has the gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor | None:
        if not hasattr(ctx.weight, "grad_added_to_main_grad"):
            return None
        ctx.weight.grad_added_to_main_grad = True
        return torch.empty_like(ctx.weight)  # the hook that starts the reduction wants a gradient, and drops it unread


def _merged(shape: torch.Size, shards: list[Tensor]) -> Tensor:
    return torch.cat(shards).view(shape)


def _activation(config: Any) -> Any:
    from megatron.core import activations
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    function, limit, offset = config.activation_func, config.activation_func_clamp_value, config.glu_linear_offset
    # The gates that are `g * sigmoid(alpha * g)`.
    alpha = {nn.functional.silu: 1.0, quick_gelu: 1.702, activations.quick_gelu: 1.702}.get(function)
    if not config.gated_linear_unit or (limit is None and offset == 0):
        return {activations.squared_relu: "relu2", activations.fast_gelu: "gelu_tanh"}.get(function, function)
    if alpha is not None and offset in (0, 1):
        return ClampedSwiGLU(alpha, math.inf if limit is None else limit, offset)
    raise NotImplementedError(
        "megablocks' experts clamp or offset only silu and quick_gelu, with a glu_linear_offset of 0 or 1, "
        f"got {function} with activation_func_clamp_value={limit} and glu_linear_offset={offset}"
    )


def _refuse_unsupported(config: Any, activation: Any) -> None:
    asked = [f"{name}={value!r}" for name in _UNSUPPORTED if (value := getattr(config, name, None))]
    if (shards := getattr(config, "expert_gtp_weight_remat_size", None) or 1) > 1:
        asked.append(f"expert_gtp_weight_remat_size={shards}")
    if config.add_bias_linear and config.expert_tensor_parallel_size > 1:
        asked.append(f"add_bias_linear with expert_tensor_parallel_size={config.expert_tensor_parallel_size}")
    if config.fine_grained_activation_offloading:
        asked += [f"{name!r} in offload_modules" for name in config.offload_modules if name in _OFFLOADED]
    # The result of a fused activation is never kept, which is all that recomputing it asks for.
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    if "moe_act" in recomputed and fused_function(activation) is None:
        asked.append(f"'moe_act' in recompute_modules with the activation {activation}")
    if asked:
        raise NotImplementedError(f"megablocks' experts do not implement {', '.join(asked)}")


def _accept_extra_states(module: nn.Module, keys: Any) -> None:
    ours = re.compile(r"(^|\.)expert\d+\.linear_fc[12]\._extra_state$")
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not ours.search(key)]
