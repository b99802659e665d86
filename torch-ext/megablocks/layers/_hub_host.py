"""Tells whether a host's router or experts compute gpt-oss's formulas, so that their weights can simply be read."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from ..functional._activations import has_hooks

_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_INTERFACE = "transformers.integrations.moe"
_GPT_OSS_FLAGS = {"has_bias": True, "is_concatenated": False, "is_transposed": True}  # the others are at their defaults


def has_forward(module: Any) -> bool:
    return isinstance(module, nn.Module) and type(module).forward is not nn.Module.forward


def has_experts_interface(module: Any) -> bool:
    """Whether transformers 5 calls `module` as `(x, ids, weights)`, and describes it by flags."""
    return hasattr(module, "is_concatenated")


def must_be_called(module: Any) -> bool:
    """Whether calling `module` may do more than its weights tell: in a hook, a submodule or a formula of its own."""
    if not has_forward(module):
        return False
    # accelerate replaces every `forward` of a model on several devices. Without offloading it only moves the inputs.
    replaced = "forward" in module.__dict__ and getattr(getattr(module, "_hf_hook", None), "offload", True)
    replaced = replaced or type(module).__call__ is not nn.Module.__call__
    if hasattr(module, "down_scales"):  # packed by `quantize_experts`, and so without the weights' usual names
        return True
    if getattr(module, "megablocks_precision", None) is not None:  # by `set_precision`
        return True
    return replaced or has_hooks(module) or len(module._modules) > 0 or departure_from_gpt_oss(module) is not None


def departure_from_gpt_oss(module: Any) -> str | None:
    """What makes one of transformers' modules compute something else than gpt-oss's do. None for any other object."""
    cls = type(module)
    for base in cls.__mro__[1:]:
        if base.__module__ == _GPT_OSS and cls.forward is not base.forward:  # type: ignore[attr-defined]
            return "its own forward"
    if not has_experts_interface(module):
        return None
    gate = cls._apply_gate
    if "_apply_gate" in module.__dict__ or gate.__module__ != _GPT_OSS or hasattr(gate, "__wrapped__"):
        return "its own _apply_gate"
    # The names come from transformers, so that the flags of a later release count too.
    flags = {**sys.modules[_INTERFACE].use_experts_implementation.__kwdefaults__, **_GPT_OSS_FLAGS}
    for name, value in flags.items():
        if name != "experts_interface" and not (hasattr(module, name) and getattr(module, name) == value):
            return f"another {name}"
    return None
