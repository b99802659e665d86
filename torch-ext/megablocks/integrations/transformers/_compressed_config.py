"""Which `quantization_config`s of compressed-tensors describe weights that we read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...backend.int4 import GROUP_SIZES
from ...backend.reference._scaled import FP8_BLOCK

_FORMATS = {"int": ("pack-quantized",), "float": ("float-quantized", "naive-quantized")}


def check_config(config: Mapping[str, Any]) -> None:
    _expect("quantization_status", config.get("quantization_status"), "compressed")
    for key in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        _expect(key, config.get(key) or None, None)
    if not config.get("config_groups"):
        raise ValueError("quantization_config: expected config_groups, got none")
    for name, group in config["config_groups"].items():
        if not (isinstance(group, Mapping) and group.get("weights")):
            raise ValueError(f"quantization_config: expected a scheme with weights for {name}, got {group!r}")
        _check_weights(f"{name}.weights", group["weights"])
        _expect(f"{name}.format", group.get("format") or config.get("format"), *_FORMATS[group["weights"]["type"]])


def _check_weights(name: str, weights: Mapping[str, Any]) -> None:
    _expect(f"{name}.(type, num_bits)", (weights.get("type"), weights.get("num_bits")), ("float", 8), ("int", 4))
    _expect(f"{name}.symmetric", weights.get("symmetric", True), True)
    _expect(f"{name}.actorder", weights.get("actorder") or None, None, "weight", "static")  # others permute the columns
    strategy = weights.get("strategy")
    if weights["type"] == "int":
        _expect(f"{name}.strategy", strategy, "group")
        _expect(f"{name}.group_size", weights.get("group_size"), *GROUP_SIZES)
    else:
        _expect(f"{name}.strategy", strategy, "block", "channel", "tensor")
        if strategy == "block":
            _expect(f"{name}.block_structure", list(weights.get("block_structure") or ()), [FP8_BLOCK, FP8_BLOCK])


def _expect(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"quantization_config: expected {' or '.join(map(repr, choices))} for {name}, got {value!r}")
