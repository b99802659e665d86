"""Recognises the activations and the gate forms that the kernels fuse."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import check_tensor
from ..backend.activation import Activation, Function, Gate


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """`(clamp(up, -limit, limit) + offset) * g * sigmoid(alpha * g)` with `g = min(gate, limit)`.

    The defaults are gpt-oss's gate. DeepSeek-V4's has an `alpha` of 1 and an `offset` of 0.
    """

    alpha: float = 1.702
    limit: float = 7.0
    offset: float = 1.0

    def __post_init__(self) -> None:
        if not -math.inf < self.alpha < math.inf:
            raise ValueError(f"alpha: expected a finite number, got {self.alpha}")
        if not self.limit > 0:
            raise ValueError(f"limit: expected a positive number, got {self.limit}")
        if self.offset not in (0.0, 1.0):
            raise ValueError(f"offset: expected 1.0 or 0.0, got {self.offset}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return (up.clamp(-self.limit, self.limit) + self.offset) * gate * torch.sigmoid(self.alpha * gate)


_BY_NAME = {
    "silu": Function.SILU.value,
    "gelu": Function.GELU.value,
    "gelu_tanh": Function.GELU_TANH.value,
    "relu": Function.RELU.value,
    "relu2": Function.RELU2.value,
}
# As they were on import, so that one which is patched later is not taken for the original.
_SILU, _RELU, _TORCH_RELU, _GELU, _CLAMPED_CALL = F.silu, F.relu, torch.relu, F.gelu, ClampedSwiGLU.__call__
_MODULE_FORWARDS = (nn.SiLU.forward, nn.ReLU.forward, nn.GELU.forward)
_GELU_NAMES = {"none": "gelu", "tanh": "gelu_tanh"}
_GATES = {"concatenated": Gate.CONCATENATED.value, "interleaved": Gate.INTERLEAVED.value, None: Gate.NONE.value}
_IDENTITY, _SILU_NUMBER = Function.IDENTITY.value, Function.SILU.value  # an enum is slow to read
_CLAMPED_SWIGLU, _CLAMPED_SILU = Function.CLAMPED_SWIGLU.value, Function.CLAMPED_SILU.value
# Making one would cost a decoding step a microsecond.
_PLAIN = [[Activation(function.value, gate.value) for gate in Gate] for function in Function]


def describe(activation: object, gate: str | None, separate_gate: bool) -> Activation:
    """What the kernels do between the two projections. For a callable that they do not know, that is the identity."""
    if activation is _SILU or (type(activation) is str and activation == "silu"):  # the usual one, quickly
        function = _SILU_NUMBER
    else:
        function = fused_function(activation) or _IDENTITY
    if not (gate is None or isinstance(gate, str)) or gate not in _GATES:
        raise ValueError(f"gate: expected one of {list(_GATES)}, got {gate!r}")
    layout = _GATES["concatenated" if separate_gate else gate]
    if not isinstance(activation, ClampedSwiGLU):
        return _PLAIN[function][layout]
    if gate is None and not separate_gate:
        raise ValueError("gate: ClampedSwiGLU expects 'concatenated', 'interleaved' or a w_gate, got None")
    if function == _IDENTITY:
        return _PLAIN[function][layout]
    return Activation(function, layout, activation.alpha, activation.limit)


def fused_function(activation: object) -> int | None:
    """The kernels' number for `activation`, or None for a callable that has to run between the GEMMs."""
    if isinstance(activation, ClampedSwiGLU):
        if type(activation).__call__ is not _CLAMPED_CALL:
            return None
        return _CLAMPED_SWIGLU if activation.offset else _CLAMPED_SILU
    name = _name_of(activation) if callable(activation) else activation
    if name is None and callable(activation):
        return None
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"activation: expected a callable or one of {list(_BY_NAME)}, got {activation!r}")
    return _BY_NAME[name]


def call_unfused(activation: Any, gate: Tensor, up: Tensor | None, features: int) -> Tensor:
    """The activated rows [R, features], by a callable that the kernels do not know. Without a gate, `up` is None."""
    gate = gate.contiguous()  # a copy of a gate: the function may work in place
    if isinstance(activation, ClampedSwiGLU) and up is not None:  # it takes both halves
        activated, up = activation(gate, up.contiguous()), None
    else:
        activated = activation(gate)
    check_tensor("activation's result", activated, shape=(gate.shape[0], features), device=gate.device)
    return (activated if up is None else activated * up).to(gate.dtype).contiguous()


def runs_class_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs the `forward` of its class and nothing else."""
    return type(module).__call__ is nn.Module.__call__ and "forward" not in module.__dict__ and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its `forward`, so that a fused stand-in would lose something."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks) > 0


def _name_of(activation: object) -> str | None:
    approximate = "none"
    if isinstance(activation, nn.Module):
        # A subclass, a patch or a hook may change the result, so those run as they are.
        if type(activation).forward not in _MODULE_FORWARDS or not runs_class_forward(activation):
            return None
        approximate = getattr(activation, "approximate", approximate)
        activation = type(activation)
    elif type(activation) is functools.partial:
        if activation.args or any(key not in ("approximate", "inplace") for key in activation.keywords):
            return None
        approximate = activation.keywords.get("approximate", approximate)
        activation = activation.func
    if activation is _SILU or activation is nn.SiLU:
        return "silu"
    if activation is _RELU or activation is _TORCH_RELU or activation is nn.ReLU:
        return "relu"
    if activation is _GELU or activation is nn.GELU:
        return _GELU_NAMES.get(approximate)
    return None
