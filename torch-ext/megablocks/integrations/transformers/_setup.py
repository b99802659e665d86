"""The two calls that make transformers use us. transformers is optional, so they import it themselves."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from typing import Any

from torch import Tensor

from ._experts import FLAGS, NAME, experts_forward


def register() -> None:
    """Makes `experts_implementation="megablocks"` valid in transformers. Calling it again changes nothing.

    From then on, a model that gets this setting and has no experts that it applies to gives a warning.
    """
    try:
        from transformers.integrations.moe import ExpertsInterface, use_experts_implementation
    except ImportError as error:
        raise ImportError("register() needs transformers 5.17 or later: pip install -U transformers") from error
    from ._no_effect import watch_models

    options = inspect.signature(use_experts_implementation).parameters
    known = ("experts_class", "experts_interface", *FLAGS)
    unknown = {name: option.default for name, option in options.items() if name not in known}
    ExpertsInterface.register(NAME, functools.partial(_unless_flagged, unknown) if unknown else experts_forward)
    watch_models()


def _unless_flagged(defaults: dict[str, Any], experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`experts_forward` on a transformers with flags that we do not know. It needs them all at their `defaults`."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    flags = [
        name for name, default in defaults.items() if not hasattr(experts, name) or getattr(experts, name) != default
    ]
    if not flags:
        return experts_forward(experts, *args, **kwargs)
    warnings.warn(
        f"{type(experts).__name__} depends on {', '.join(flags)}, which this version of megablocks does not know. "
        "It runs on transformers' grouped_mm.",
        stacklevel=1,
    )
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, *args, **kwargs)


def keep_mxfp4(config: Any) -> Any:
    """Returns a copy of a gpt-oss MXFP4 checkpoint's `config`, for `from_pretrained(..., config=...)`.

    The model loaded with it keeps its experts in MXFP4, as the checkpoint stores them, and runs them on our kernels.
    """
    model_type = getattr(config, "model_type", None)
    if model_type != "gpt_oss":
        raise ValueError(f"config: expected a GptOssConfig, got {type(config).__name__}")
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
