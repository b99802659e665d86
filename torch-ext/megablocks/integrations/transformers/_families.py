"""The families whose experts are outside transformers' interface: a `forward` for each, over its own parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._autocast import autocast_dtype
from ...functional import moe_experts
from ...grouped_gemm.ops import gmm
from ...layers._hub_host import has_experts_interface
from ._experts import _activation, _full_name
from ._precision import in_precision


def _llama4_block(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The routing weight scales an expert's input. So each slot goes in as a token, with one choice."""
    x = hidden_states.reshape(-1, self.hidden_dim)
    scores, logits = self.router(x)
    weights, ids = scores.topk(getattr(self.router, "top_k", self.top_k))  # the other scores are zero
    routed = self.experts(x[:, None] * weights[..., None], ids[..., None])
    return self.shared_expert(x).add_(routed.squeeze(1) if ids.shape[1] == 1 else routed.sum(1)), logits


def _llama4_experts(self: Any, slots: Tensor, ids: Tensor) -> Tensor:
    ones = torch.ones_like(ids, dtype=slots.dtype)
    return _run(self, slots, ids, ones, self.gate_up_proj.mT, self.down_proj.mT, activation=_activation(self.act_fn))


def _dbrx(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    mlp, hidden = self.mlp, self.hidden_size
    gate, up, down = (weight.view(-1, self.ffn_hidden_size, hidden) for weight in (mlp.w1, mlp.v1, mlp.w2))
    x, activation = hidden_states.reshape(-1, hidden), _activation(mlp.activation_fn)
    out = _run(self, x, top_k_index, top_k_weights, up, down.mT, w_gate=gate, activation=activation)
    return out.view(hidden_states.shape[0], -1, hidden)


def _longcat(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The ids past the routed experts, which `moe_experts` skips, are experts that return their input."""
    routed = self.num_routed_experts
    share = top_k_weights.masked_fill(top_k_index < routed, 0).sum(1, keepdim=True)
    out = (hidden_states * share).to(hidden_states.dtype)
    if not routed:
        return out
    weights = self.gate_up_proj[:routed], self.down_proj
    return out + _run(self, hidden_states, top_k_index, top_k_weights, *weights, activation=_activation(self.act_fn))


def _step3p7(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    plain = self.limit == math.inf and "_apply_gate" not in self.__dict__
    between = {"activation": _activation(self.act_fn)} if plain else {"activation": self._apply_gate, "gate": None}
    return _run(self, hidden_states, top_k_index, top_k_weights, self.gate_up_proj, self.down_proj, **between)


def _jetmoe(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
    return gmm(inputs, self.weight, torch.tensor(expert_size, device="cpu"), trans_b=True)


def _aria(self: Any, input: Tensor, tokens_per_expert: Tensor) -> Tensor:
    return gmm(input, self.weight, tokens_per_expert)


def _run(self: Any, x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor, **options: Any) -> Tensor:
    """`moe_experts` in the weights' dtype or autocast's, with the result in `x`'s."""
    tokens = x if autocast_dtype(x.device) is not None else x.to(w_up.dtype)
    (w_gate, w_up, w_down), precision = in_precision(self, (options.pop("w_gate", None), w_up, w_down))
    return moe_experts(tokens, ids, weights, w_up, w_down, w_gate=w_gate, precision=precision, **options).to(x.dtype)


# By exact name, so that a subclass's own `forward` is never replaced.
_FORWARDS: dict[str | None, Any] = {
    f"transformers.models.{model}.modeling_{model}.{name}": forward
    for model, name, forward in [
        ("llama4", "Llama4TextMoe", _llama4_block),
        ("llama4", "Llama4TextExperts", _llama4_experts),
        ("dbrx", "DbrxExperts", _dbrx),
        ("longcat_flash", "LongcatFlashExperts", _longcat),
        ("step3p7", "Step3p7Experts", _step3p7),
        ("jetmoe", "JetMoeParallelExperts", _jetmoe),
        ("aria", "AriaGroupedExpertsGemm", _aria),
    ]
}


def our_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What can stand in for this module's `forward`. Later releases move some families into the interface."""
    forward = None if has_experts_interface(module) else _FORWARDS.get(_full_name(type(module)))
    if forward is _llama4_block and _llama4_experts not in map(our_forward, module.get_submodule("experts").modules()):
        return None  # a quantizer has put in experts of its own
    return forward


def has_precision(module: nn.Module) -> bool:
    """False for the families whose modules are single products."""
    return our_forward(module) not in (_jetmoe, _aria)


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds a module's own `forward`. accelerate keeps it aside, to move tensors around it."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def is_converted(module: nn.Module) -> bool:
    return getattr(getattr(module, forward_slot(module)), "func", None) in _FORWARDS.values()
