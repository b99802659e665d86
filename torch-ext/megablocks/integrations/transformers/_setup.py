"""The calls that make transformers use us. transformers is optional, so they import it themselves."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from typing import Any

from torch import Tensor, nn

from ...layers._hub_host import has_experts_interface
from ._compressed_config import check_config
from ._experts import FLAGS, NAME, experts_forward
from ._families import forward_slot, has_precision, is_converted, our_forward
from ._precision import mark


def register() -> None:
    """Makes `experts_implementation="megablocks"` valid in transformers. Calling it again changes nothing.

    From then on, a model that gets this setting and has no experts that it applies to gives a warning, and a
    checkpoint that was saved after `quantize_experts` loads.
    """
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError("register() needs transformers 5.17 or later: pip install -U transformers") from error
    from . import _quantize  # noqa: F401
    from ._no_effect import watch_models

    unknown = unknown_options()
    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, functools.partial(_unless_flagged, registry, unknown) if unknown else experts_forward)
    watch_models()


def unknown_options() -> dict[str, Any]:
    """The flags of transformers' experts interface that we do not know, with their defaults."""
    from transformers.integrations.moe import use_experts_implementation

    options = inspect.signature(use_experts_implementation).parameters
    known = ("experts_class", "experts_interface", *FLAGS)
    return {name: option.default for name, option in options.items() if name not in known}


def unknown_flags(experts: Any, defaults: dict[str, Any]) -> list[str]:
    """Those of `unknown_options` that this module depends on."""
    return [name for name, value in defaults.items() if not hasattr(experts, name) or getattr(experts, name) != value]


def _unless_flagged(registry: Any, defaults: dict[str, Any], experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`experts_forward` on a transformers with flags that we do not know. It needs them all at their `defaults`."""
    flags = unknown_flags(experts, defaults)
    if not flags:
        return experts_forward(experts, *args, **kwargs)
    warnings.warn(
        f"{type(experts).__name__} depends on {', '.join(flags)}, which this version of megablocks does not know. "
        "It runs on transformers' grouped_mm.",
        stacklevel=1,
    )
    return registry["grouped_mm"](experts, *args, **kwargs)


def convert(model: Any) -> Any:
    """Puts a loaded model on our experts, in place, and returns it. Its `state_dict` is unchanged.

    Experts on transformers' interface get `experts_implementation="megablocks"`, and the others a `forward` of ours.
    """
    if not (hasattr(model, "named_modules") and hasattr(model, "set_experts_implementation")):
        raise TypeError(f"model: expected a transformers model, got {type(model).__name__}")
    outside = {name: (module, forward) for name, module in model.named_modules() if (forward := our_forward(module))}
    inside = any(map(has_experts_interface, model.modules()))
    if not outside and not inside:
        raise ValueError(f"model: expected experts that megablocks can run, got none in {type(model).__name__}")
    if outside and (getattr(model, "tp_size", None) or 1) > 1:
        raise NotImplementedError(f"convert() does not support {type(model).__name__} with tp_size={model.tp_size}")
    for name, (module, _) in outside.items():
        current = getattr(module, forward_slot(module))
        if getattr(current, "__func__", None) is not type(module).forward and not is_converted(module):
            raise ValueError(f"model: expected {name} to have the forward of its class, got {current}")

    for module, forward in outside.values():
        setattr(module, forward_slot(module), functools.partial(forward, module))
    if inside:
        register()
        model.set_experts_implementation(NAME)
    return model


def set_precision(model: Any, precision: str | None, *, reuse_casts: bool = False) -> Any:
    """`convert(model)`, with the `precision` of `moe_experts` for its routed experts. Its `state_dict` is unchanged.

    Args:
        reuse_casts: keep the FP8 casts of dense weights, at two bytes a parameter, until an optimizer steps.
    """
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise ValueError(f"precision: expected None or 'fp8', got {precision!r}")
    if reuse_casts is not False and not (reuse_casts is True and precision):
        raise ValueError(f"reuse_casts: expected False, or True with precision='fp8', got {reuse_casts!r}")
    if precision and isinstance(model, nn.Module) and not all(map(has_precision, model.modules())):
        raise NotImplementedError(f"set_precision() does not support {type(model).__name__}: its experts run on gmm")
    for module in convert(model).modules():
        if has_experts_interface(module) or is_converted(module):
            mark(module, precision, reuse_casts)
    return model


def keep_mxfp4(config: Any) -> Any:
    """Returns a copy of a gpt-oss MXFP4 checkpoint's `config`, for `from_pretrained(..., config=...)`.

    The model loaded with it keeps its experts in MXFP4, as the checkpoint stores them, and runs them on our kernels.
    """
    model_type = getattr(config, "model_type", None)
    if model_type != "gpt_oss":
        raise ValueError(f"config: expected a GptOssConfig, got {type(config).__name__}")
    register()
    from ._mxfp4 import METHOD

    quantization = dict(getattr(config, "quantization_config", None) or {})
    method = quantization.get("quant_method")
    if method not in ("mxfp4", METHOD):
        raise ValueError(f"config: expected the quant_method 'mxfp4' in its quantization_config, got {method!r}")
    for key, value in quantization.items():
        if value and key not in ("quant_method", "modules_to_not_convert"):
            raise ValueError(f"config: expected plain MXFP4, got {key}={value!r} in its quantization_config")
    config = copy.deepcopy(config)
    config.quantization_config = {**quantization, "quant_method": METHOD}
    return config


def keep_packed(config: Any) -> Any:
    """Returns a copy of a compressed-tensors checkpoint's `config`, for `from_pretrained(..., config=...)`.

    The model loaded with it keeps its experts in FP8 or INT4, as the checkpoint stores them, and runs them on our
    kernels. Its other quantised layers are expanded.
    """
    if not hasattr(config, "get_text_config"):
        raise ValueError(f"config: expected a transformers config, got {type(config).__name__}")
    register()
    from ._compressed import METHOD

    config = copy.deepcopy(config)
    owner = config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
    quantization = getattr(owner, "quantization_config", None) or {}
    quantization = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization
    method = quantization.get("quant_method")
    if method not in ("compressed-tensors", METHOD):
        raise ValueError(
            f"config: expected the quant_method 'compressed-tensors' in its quantization_config, got {method!r}"
        )
    check_config(quantization)
    config.quantization_config = {**quantization, "quant_method": METHOD}
    return config


def quantize_experts(model: Any, format: str, **options: Any) -> Any:
    """Quantises the routed experts of a loaded `model` in place, and returns it. They then run on our kernels.

    Args:
        format: "fp8", "int4" or "mxfp4".
        options: the keywords of `quantize_fp8` or `quantize_int4`.
    """
    if not hasattr(model, "set_experts_implementation"):
        raise ValueError(f"model: expected a transformers model, got {type(model).__name__}")
    register()
    from ._quantize import quantize_in_place

    quantize_in_place(model, format, options)
    wrappers = (each for each in model.modules() if type(each).__name__ == "ParamWrapper")  # peft's, and optional
    if any(has_experts_interface(each.get_base_layer()) for each in wrappers):
        from ..peft._fuse import fuse

        fuse(model)  # peft alone would look for the dense weights
    return model
