"""transformers' experts interface over `moe_experts`.

An experts module describes itself with the flags in `FLAGS`. What happens between its two projections is
`_apply_gate`, or without a gate `act_fn`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._autocast import autocast_dtype
from ...functional import ClampedSwiGLU, moe_experts
from ...functional._activations import runs_class_forward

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


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Stands in for the `forward` of the experts module `self`: [T, H], [T, K], [T, K] to [T, H]."""
    if not getattr(self, "has_post_expert_norm", False):  # transformers 5.17 has no such flag
        return _weighted_sum(self, hidden_states, top_k_index, top_k_weights)
    # The norm acts on each slot's result, before its weight. So each slot goes in as a token, with one choice.
    tokens, top_k = top_k_index.shape
    ids = top_k_index.reshape(-1, 1)
    ones = torch.ones_like(ids, dtype=hidden_states.dtype)
    rows = _weighted_sum(self, hidden_states.repeat_interleave(top_k, 0), ids, ones)
    # A skipped slot's row is zero, but its norm need not be.
    valid_ids = top_k_index.clamp(0, self.down_proj.shape[0] - 1)
    weights = top_k_weights.masked_fill(valid_ids != top_k_index, 0)
    rows = self._apply_post_expert_norm(rows, valid_ids.flatten()).unflatten(0, (tokens, top_k))
    return (rows * weights[..., None]).sum(1).to(hidden_states.dtype)


def _weighted_sum(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w_up, w_down = self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
    if self.is_transposed:
        w_up, w_down = w_up.mT, w_down.mT
    up_bias = down_bias = None
    if self.has_bias:
        up_bias = (self.gate_up_proj_bias if self.has_gate else self.up_proj_bias).to(w_up.dtype)
        down_bias = self.down_proj_bias.to(w_up.dtype)
    activation, gate = _between_projections(self)
    # A float32 norm may feed half-precision experts. As in transformers' own kernels, the weights' dtype wins.
    x = hidden_states if autocast_dtype(hidden_states.device) is not None else hidden_states.to(w_up.dtype)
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
    return experts._apply_gate, None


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
