"""Warns of a model that is set to our experts and has none that we run, and refuses packed ones that we cannot.

transformers accepts any registered name for any model, and tells the implementation nothing. So three of its methods
get a check at their end: those that finish building a model, quantising it and changing its implementation.
"""

from __future__ import annotations

import functools
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...layers._hub_host import has_experts_interface
from ._experts import NAME
from ._families import is_converted, our_forward
from ._weights import check_packed, is_packed


def watch_models() -> None:
    _follow(PreTrainedModel, "post_init", _built)
    _follow(HfQuantizer, "postprocess_model", _quantized)
    _follow(PreTrainedModel, "set_experts_implementation", _switched)


def _follow(cls: type, name: str, check: Callable[..., None]) -> None:
    """Makes the method call `check` with its own arguments. Once, even if the hub's copy is loaded beside pip's."""
    method = getattr(cls, name)
    if hasattr(method, "_megablocks_checks"):
        return

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        check(*args, **kwargs)
        return result

    checked._megablocks_checks = True  # type: ignore[attr-defined]
    setattr(cls, name, checked)


def _built(model: Any, *_: Any, **__: Any) -> None:
    if _asks_for_us(model) and not _is_part(model):
        _warn_if_unused(model)


def _quantized(quantizer: Any, model: Any, *_: Any, **__: Any) -> None:
    if _asks_for_us(model):
        _check_packed_experts(model)
        _warn_if_unused(model)


def _switched(model: Any, experts_implementation: Any, *_: Any, **__: Any) -> None:
    names = experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
    if NAME in names:
        _check_packed_experts(model)
        _warn_if_unused(model)


def _asks_for_us(model: Any) -> bool:
    return any(_is_set_to_us(module) for module in model.modules() if isinstance(module, PreTrainedModel))


def _is_set_to_us(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) == NAME


def _is_part(model: Any) -> bool:
    """Whether another model's constructor is building this one. A vision tower inherits the setting, and is dense."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)


def _check_packed_experts(model: Any) -> None:
    for name, module in model.named_modules():
        if is_packed(module) and has_experts_interface(module) and _is_set_to_us(module):
            check_packed(name, module)


def _warn_if_unused(model: Any) -> None:
    for module in model.modules():
        if has_experts_interface(module) and _is_set_to_us(module):
            return
    outside = list(filter(our_forward, model.modules()))
    if any(map(is_converted, outside)):
        return
    remedy = " Call megablocks.integrations.transformers.convert(model) once it is loaded." if outside else ""
    warnings.warn(
        f'experts_implementation="{NAME}" has no effect on {type(model).__name__}: none of its modules runs through '
        f"transformers' experts interface, so the model keeps its own code.{remedy}",
        stacklevel=4,
    )
