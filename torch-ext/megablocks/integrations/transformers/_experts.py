"""transformers' experts interface over `moe_experts`.

An experts module describes itself with the flags in `FLAGS`. What happens between its two projections is
`_apply_gate`, or without a gate `act_fn`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._autocast import autocast_dtype
from ...backend.activation import Function
from ...functional import ClampedSwiGLU, LoRAWeight, moe_experts
from ...functional._activations import fused_function, runs_class_forward
from ...functional._adapters import split_adapters
from ._precision import in_precision
from ._weights import projections, read_weights

NAME = "megablocks"
FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm")

# Both tables go by exact name: recognising a model imports nothing, and a subclass's override is never taken for it.
_ACTIVATIONS: dict[str | None, str] = {
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
# The gate functions that are a ClampedSwiGLU: (layout, the attribute that holds alpha, the one that holds the limit).
_CLAMPED_GATES = {
    f"transformers.models.{model}.modeling_{model}._apply_gate": description
    for model, description in {
        "gpt_oss": ("interleaved", "alpha", "limit"),
        "openai_privacy_filter": ("concatenated", "alpha", "limit"),
        "minimax_m3_vl": ("concatenated", "swiglu_alpha", "swiglu_limit"),
    }.items()
}
# Those with no alpha and no offset: (the attribute that holds the limit, whether the function is `act_fn` or SiLU).
_CLAMPED_SILU_GATES = {
    f"transformers.models.{model}.modeling_{model}._apply_gate": description
    for model, description in {
        "deepseek_v4": ("limit", True),
        "glm5_next": ("swiglu_limit", False),
        "hy_v4": ("swiglu_limit", False),
        "hy_v4_vl": ("swiglu_limit", False),
    }.items()
}
# FP8Experts has one function for every family's gate, and releases add branches. These are the names in the known ones.
_FP8_GATE = "transformers.integrations.finegrained_fp8._apply_gate"
_FP8_GATE_ATTRIBUTES = (
    "act_fn",
    "limit",
    "swiglu_limit",
    "swiglu_alpha",
    "limit_after_act",
    "gate_softcap",
    "up_softcap",
)
_FP8_GATE_NAMES = frozenset(
    (*_FP8_GATE_ATTRIBUTES, "torch", "chunk", "clamp", "sigmoid", "tanh", "dtype", "float", "to")
)
_SILU = Function.SILU.value


class Factors(NamedTuple):
    """An adapter, as `LoRAWeight` takes it, on the module's weight of this name."""

    projection: str
    a: Tensor
    b: Tensor
    scale: float


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Sequence[Factors] = ()
) -> Tensor:
    """Stands in for the `forward` of the experts module `self`: [T, H], [T, K], [T, K] to [T, H]."""
    up, down = read_weights(self)
    for projection, a, b, scale in adapters:
        if projection == projections(self)["up"]:
            up = LoRAWeight(up, a, b, scale)
        else:
            down = LoRAWeight(down, a, b, scale)
    return run_module(self, (up, down), hidden_states, top_k_index, top_k_weights)


def run_module(
    self: Any, matrices: tuple[Any, Any], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The module with `matrices` as its `w_up` and `w_down`."""
    if not getattr(self, "has_post_expert_norm", False):  # transformers 5.17 has no such flag
        return _weighted_sum(self, matrices, hidden_states, top_k_index, top_k_weights)
    # The norm acts on each slot's result, before its weight. So each slot goes in as a token, with one choice.
    tokens, top_k = top_k_index.shape
    ids = top_k_index.reshape(-1, 1)
    ones = torch.ones_like(ids, dtype=hidden_states.dtype)
    rows = _weighted_sum(self, matrices, hidden_states.repeat_interleave(top_k, 0), ids, ones)
    # A skipped slot's row is zero, but its norm need not be.
    valid_ids = top_k_index.clamp(0, split_adapters(matrices[1])[0].shape[0] - 1)
    weights = top_k_weights.masked_fill(valid_ids != top_k_index, 0)
    rows = self._apply_post_expert_norm(rows, valid_ids.flatten()).unflatten(0, (tokens, top_k))
    return (rows * weights[..., None]).sum(1).to(hidden_states.dtype)


def _weighted_sum(
    self: Any, matrices: tuple[Any, Any], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w_up, w_down = matrices
    base = split_adapters(w_up)[0]
    dtype = base.dtype if isinstance(base, Tensor) else hidden_states.dtype
    up_bias = down_bias = None
    if self.has_bias:
        up_bias = (self.gate_up_proj_bias if self.has_gate else self.up_proj_bias).to(dtype)
        down_bias = self.down_proj_bias.to(dtype)
    activation, gate = _between_projections(self)
    # A float32 norm may feed half-precision experts. As in transformers' own kernels, the weights' dtype wins.
    x = hidden_states if autocast_dtype(hidden_states.device) is not None else hidden_states.to(dtype)
    (w_up, w_down), precision = in_precision(self, matrices)
    out = moe_experts(
        x,
        top_k_index,
        top_k_weights,
        w_up,
        w_down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        gate=gate,
        precision=precision,
    )
    return out.to(hidden_states.dtype)


def _between_projections(experts: Any) -> tuple[Any, str | None]:
    """The `activation` and `gate` of `moe_experts` that compute what this module does."""
    if not experts.has_gate:
        return _activation(experts.act_fn), None
    # A function set on the instance may be anything, even another module's method.
    name = None if "_apply_gate" in experts.__dict__ else _full_name(type(experts)._apply_gate)
    if name == _DEFAULT_GATE:
        return _activation(experts.act_fn), "concatenated" if experts.is_concatenated else "interleaved"
    if name in _CLAMPED_GATES:
        layout, alpha, limit = _CLAMPED_GATES[name]
        return ClampedSwiGLU(getattr(experts, alpha), getattr(experts, limit)), layout
    activation = None
    if name in _CLAMPED_SILU_GATES:
        limit, has_function = _CLAMPED_SILU_GATES[name]
        activation = _clamped_silu(experts.act_fn if has_function else "silu", getattr(experts, limit))
    elif name == _FP8_GATE and _FP8_GATE_NAMES.issuperset(type(experts)._apply_gate.__code__.co_names):
        activation = _fp8_activation(experts)
    return (experts._apply_gate, None) if activation is None else (activation, "concatenated")


def _fp8_activation(experts: Any) -> Any:
    """None for a branch that the kernels do not have."""
    if getattr(experts, "gate_softcap", None) is not None:
        return None
    if experts.swiglu_alpha is not None:
        return ClampedSwiGLU(experts.swiglu_alpha, experts.limit)
    if experts.limit is None:
        return _activation(experts.act_fn)
    return None if getattr(experts, "limit_after_act", False) else _clamped_silu(experts.act_fn, experts.limit)


def _clamped_silu(act_fn: Any, limit: float | None) -> ClampedSwiGLU | None:
    fusable = limit is not None and limit > 0 and fused_function(_activation(act_fn)) == _SILU
    return ClampedSwiGLU(1.0, limit, 0.0) if fusable else None  # type: ignore[arg-type]


def _activation(act_fn: Any) -> Any:
    """Our name for one of transformers' activation modules. `moe_experts` recognises torch's own by itself."""
    if isinstance(act_fn, nn.Module) and runs_class_forward(act_fn):
        return _ACTIVATIONS.get(_full_name(type(act_fn)), act_fn)
    return act_fn


def _full_name(definition: Any) -> str | None:
    """Of a class or function, unless a decorator has borrowed it. torch.compile misreads a function's __qualname__."""
    if hasattr(definition, "__wrapped__") or not hasattr(definition, "__name__"):
        return None
    return f"{definition.__module__}.{definition.__name__}"
