"""Runs peft's LoRA adapters on experts inside our kernels. peft is optional, so `fuse_adapters` imports it itself."""

from __future__ import annotations

from typing import Any

from ..transformers import convert

__all__ = ["fuse_adapters"]


def fuse_adapters(model: Any) -> Any:
    """Puts `model` on our experts, runs their adapters as `LoRAWeight`s, and returns it. peft keeps the parameters.

    It holds for the adapters that the model has, and for those that peft adds later. Only later ones can target packed
    experts. An adapter on experts that cannot be fused stays with peft, and one warning lists all such.

    Args:
        model: a transformers model, or a peft model around one.
    """
    from ._fuse import fuse

    fuse(convert(model))
    return model
