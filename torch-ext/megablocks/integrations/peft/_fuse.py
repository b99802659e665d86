"""Gives the wrappers of a model's experts our class, now and whenever peft adds an adapter to it.

Importing this module imports peft and extends two methods of `LoraModel`. They change only for a model that was fused.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import peft
from packaging.version import Version
from peft.tuners.lora import LoraModel, layer
from torch import nn

from ..._checks import COMPUTE_DTYPES
from ...layers._hub_host import has_experts_interface
from ..transformers._families import forward_slot, our_forward
from ..transformers._setup import unknown_flags, unknown_options
from ..transformers._weights import projections
from ._wrapper import ParamWrapper, is_dense, stand_in

if Version(peft.__version__) < Version("0.19.1"):  # A and B had each other's roles until then
    raise ImportError(f"fuse_adapters() needs peft 0.19.1 or later, got {peft.__version__}: pip install -U peft")

_MARK = "_megablocks_fuses_adapters"
_STORED = "_megablocks_stored_parameters"


def fuse(model: Any) -> None:
    experts = {name: each for name, each in model.named_modules() if has_experts_interface(each) or our_forward(each)}
    for name, module in experts.items():
        _check_targets_were_found(model, name, module)
    _adopt_wrappers(model, experts.values())
    for module in experts.values():
        setattr(module, _MARK, True)


def _packed_projections(experts: Any) -> list[str]:
    names = projections(experts).values() if has_experts_interface(experts) else ()
    return [name for name in names if not is_dense(experts, name)]


def _check_targets_were_found(model: Any, name: str, experts: Any) -> None:
    """peft trains on without a target that it did not find, and takes FP8 codes for the weights themselves."""
    configs = () if hasattr(experts, _MARK) else getattr(model, "peft_config", {}).values()
    targets = tuple(f".{target}" for config in configs for target in getattr(config, "target_parameters", None) or ())
    wrappers = [each for each in _wrappers(model) if each.get_base_layer() is experts] if targets else []
    for projection in _packed_projections(experts):
        key = f"{name.replace('.base_layer', '')}.{projection}"
        was_dense = not hasattr(experts, projection) and any(each.parameter_name == projection for each in wrappers)
        if f".{key}".endswith(targets) and not was_dense:
            raise ValueError(
                f"model: expected fuse_adapters(model) before peft adds an adapter to packed experts, got it after: "
                f"peft could not see the weights {key}"
            )


def _wrappers(model: Any) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, layer.ParamWrapper))


def _adopt_wrappers(model: Any, experts: Any) -> None:
    """Everything is checked before the first wrapper changes."""
    owners, options, adopted, left = set(experts), unknown_options(), [], {}
    for wrapper in _wrappers(model):
        owner = wrapper.get_base_layer()
        if owner not in owners or type(wrapper) is ParamWrapper or hasattr(wrapper, _MARK):
            continue
        target = f"{type(owner).__name__}.{wrapper.parameter_name}"
        if (obstacle := _obstacle(wrapper, owner, options)) is None:
            adopted.append(wrapper)
        elif wrapper.parameter_name in _packed_projections(owner):
            raise ValueError(f"{target}: expected an adapter that can be fused, as it is packed, but {obstacle}")
        else:
            left[wrapper] = f"{target} ({obstacle})"

    for wrapper in adopted:
        wrapper.__class__ = ParamWrapper
        if forward_slot(wrapper) != "forward":  # accelerate has bound the old class's
            setattr(wrapper, forward_slot(wrapper), ParamWrapper.forward.__get__(wrapper))
    for wrapper in [*adopted, *left]:
        setattr(wrapper, _MARK, True)
    if left:
        reasons = "; ".join(dict.fromkeys(left.values()))
        warnings.warn(f"These adapters stay with peft, which merges them in each call: {reasons}", stacklevel=4)


def _obstacle(wrapper: Any, experts: Any, options: dict[str, Any]) -> str | None:
    if not has_experts_interface(experts):
        return "the module is outside transformers' experts interface"
    if wrapper.parameter_name not in projections(experts).values():
        return "it is not one of the two weights"
    # The factors go down as a keyword, which any forward that we do not know might drop.
    while wrapper is not experts:
        if type(wrapper) not in (layer.ParamWrapper, ParamWrapper) or not _has_class_forward(wrapper):
            return f"a {type(wrapper).__name__} has a class or a forward that is not peft's own"
        wrapper = wrapper.base_layer
    if "experts_interface" not in type(experts).forward.__code__.co_freevars or not _has_class_forward(experts):
        return "the module's forward is replaced"
    if flags := unknown_flags(experts, options):
        return f"the module depends on {', '.join(flags)}"
    return None


def _has_class_forward(module: Any) -> bool:
    return getattr(getattr(module, forward_slot(module)), "__func__", None) is type(module).forward


def _look_dense(experts: Any, model: Any) -> None:
    """peft finds a target among a module's parameters, and sizes the adapter by it.

    Their order decides how the wrappers nest, and so the saved keys. It is that of a dense module. The true parameters
    wait on the module, so that a copy which peft makes meanwhile has its own.
    """
    dtype = next(each.dtype for each in model.parameters() if each.dtype in COMPUTE_DTYPES)
    stored, shown = experts._parameters, {}
    for name in projections(experts).values():
        dense = is_dense(experts, name)
        shown[name] = stored[name] if dense else nn.Parameter(stand_in(experts, name, dtype), requires_grad=False)
        if f"{name}_bias" in stored:
            shown[f"{name}_bias"] = stored[f"{name}_bias"]
        if not dense and name in stored:  # FP8 codes, which peft would have frozen
            stored[name].requires_grad_(False)
    setattr(experts, _STORED, stored)
    experts._parameters = shown | {name: each for name, each in stored.items() if name not in shown}


def _marked(model: Any) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if _MARK in vars(each) and not isinstance(each, layer.ParamWrapper)}


_inject_adapter, _check_merge_allowed = LoraModel.inject_adapter, LoraModel._check_merge_allowed


@functools.wraps(_inject_adapter)
def _inject_and_fuse(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    packed = {name: each for name, each in _marked(model).items() if _packed_projections(each)}
    for whole, name in itertools.product(self.peft_config[adapter_name].modules_to_save or (), packed):
        if f".{whole}." in f".{name}.":
            raise ValueError(f"modules_to_save: expected modules that can be trained, got {whole!r}: {name} is packed")
    try:
        for experts in packed.values():
            _look_dense(experts, model)
        _inject_adapter(self, model, adapter_name, *args, **kwargs)
    finally:
        marked = _marked(model).values()  # `layer_replication` puts copies in the layers' places
        for experts in (*packed.values(), *marked):
            experts._parameters = vars(experts).pop(_STORED, experts._parameters)
    if marked:
        _adopt_wrappers(model, marked)


@functools.wraps(_check_merge_allowed)
def _check_packed_too(self: Any) -> None:
    """Before anything merges: a refusal halfway would have unloaded the adapters of the modules before it."""
    _check_merge_allowed(self)
    for module in self.modules():
        if isinstance(module, ParamWrapper):
            module.check_mergeable()


LoraModel.inject_adapter = _inject_and_fuse  # type: ignore[method-assign, assignment]
LoraModel._check_merge_allowed = _check_packed_too  # type: ignore[method-assign, assignment]
