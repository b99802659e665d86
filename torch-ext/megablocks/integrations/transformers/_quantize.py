"""Quantises a loaded model's experts, and loads the checkpoint that such a model saves.

Importing this module imports transformers and registers the quantizer.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ...functional import quantize_fp8, quantize_int4, quantize_mxfp4
from ...layers._hub_host import has_experts_interface
from ._experts import NAME
from ._quantizer import ExpertsQuantizer, PlainConfig, dense_weight, pack_experts
from ._weights import projections

_QUANTIZERS: dict[str, Any] = {"fp8": quantize_fp8, "int4": quantize_int4, "mxfp4": quantize_mxfp4}


def quantize_in_place(model: Any, format: str, options: Mapping[str, Any]) -> None:
    """Everything is checked before the first module changes."""
    if getattr(model.config, "quantization_config", None) is not None:
        raise ValueError("model: expected one that is not quantised, got one with a quantization_config")
    quantize, modules = _quantizer(format, options), _experts_of(model)
    for name, experts in modules.items():
        for projection in projections(experts).values():
            if projection not in experts._parameters or getattr(experts, projection).is_meta:
                raise ValueError(f"{name}.{projection}: expected a loaded parameter, got one offloaded or wrapped")
        _empty_tensors(name, experts, quantize)
    for experts in modules.values():
        tensors = {}
        for ours, theirs in projections(experts).items():
            packed = quantize(dense_weight(experts, theirs))
            tensors.update({f"{ours}_values": packed.values, f"{ours}_scales": packed.scales})
        pack_experts(experts, tensors)
    written = {
        key: str(value).removeprefix("torch.") if key == "scale_dtype" else value for key, value in options.items()
    }
    model.config.quantization_config = {"quant_method": NAME, "format": format, **written}
    _require_registration(model.config)


def _require_registration(config: Any) -> None:
    """transformers skips a quant_method that it does not know, and would load the model with random experts.

    It does refuse an unknown implementation. Under this name the setting is saved, and read again on loading.
    """
    config.experts_implementation = NAME


class SavedQuantizer(ExpertsQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        options = self.quantization_config.to_dict()
        del options["quant_method"]
        if "scale_dtype" in options:
            options["scale_dtype"] = getattr(torch, options["scale_dtype"], options["scale_dtype"])
        quantize = _quantizer(options.pop("format", None), options)
        for name, experts in _experts_of(model).items():
            tensors = _empty_tensors(name, experts, quantize)
            pack_experts(experts, tensors)
            self.frozen[name] = list(tensors)
        _require_registration(model.config)


def _quantizer(format: str, options: Mapping[str, Any]) -> Callable[[Tensor], Any]:
    if format not in list(_QUANTIZERS):
        raise ValueError(f"format: expected one of {list(_QUANTIZERS)}, got {format!r}")
    known = [name for name in inspect.signature(_QUANTIZERS[format]).parameters if name not in ("weight", "trainable")]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"options: expected only {known} for {format}, got {unknown}")
    return functools.partial(_QUANTIZERS[format], **options)


def _experts_of(model: Any) -> dict[str, Any]:
    modules = {name: module for name, module in model.named_modules() if has_experts_interface(module)}
    if not modules:
        raise ValueError(f"model: expected one with transformers' experts interface, got a {type(model).__name__}")
    return modules


def _empty_tensors(name: str, experts: Any, quantize: Callable[[Tensor], Any]) -> dict[str, Tensor]:
    """Meta tensors like those that `quantize` would give. Quantising none of the experts tells their form."""
    tensors = {}
    for ours, theirs in projections(experts).items():
        weight = dense_weight(experts, theirs)
        try:
            none = quantize(weight[:0])
        except ValueError as error:
            raise ValueError(f"{name}.{theirs}: {error}") from None
        for part, like in (("values", none.values), ("scales", none.scales)):
            tensors[f"{ours}_{part}"] = like.new_empty(len(weight), *like.shape[1:], device="meta")
    return tensors


if NAME not in AUTO_QUANTIZER_MAPPING:  # the hub's copy of this package may be loaded beside pip's
    register_quantization_config(NAME)(PlainConfig)
    register_quantizer(NAME)(SavedQuantizer)
