"""A transformers quantizer that keeps the experts of a compressed-tensors checkpoint as they are stored.

The checkpoint's own index tells which matrices are quantised. Those of experts are stacked and joined as their dense
weights would be. Any other, such as attention's, is expanded once it is loaded.

Importing this module imports transformers and registers the quantizer.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import register_quantization_config, register_quantizer

from ...layers._hub_host import has_experts_interface
from ._quantizer import ExpertsQuantizer, PlainConfig, dense_weight, exchange_parameters, pack_experts
from ._weights import check_packed, packed_weight, projections, read_weights

METHOD = __name__  # a name is registered once, and the hub's copy of this package may be loaded beside pip's
_SUFFIXES = ("", "_packed", "_scale", "_shape")  # of `weight`, in the names of a quantised matrix's tensors
_DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Matrix(NamedTuple):
    """One quantised matrix of the checkpoint."""

    key: str  # which its dense weight would have there
    forms: dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and dtype, by suffix
    converter: Any  # transformers' rule for joining it with others, or None


@register_quantization_config(METHOD)
class CompressedConfig(PlainConfig):
    def to_dict(self) -> dict[str, Any]:
        """What `save_pretrained` writes is an ordinary compressed-tensors checkpoint, which loads without us."""
        return {**super().to_dict(), "quant_method": "compressed-tensors"}


@register_quantizer(METHOD)
class CompressedQuantizer(ExpertsQuantizer):
    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        matrices = _matrices_by_parameter(model, checkpoint_files)
        self.stacked: set[tuple[str, ...]] = set()  # the source patterns of the experts' converters
        for name, module in model.named_modules():
            if has_experts_interface(module) and any(f"{name}.{p}" in matrices for p in projections(module).values()):
                self._make_room_in_experts(name, module, matrices)
        if not self.stacked:
            raise ValueError("checkpoint: expected quantised experts that transformers stacks, got none")

        self.expanded: dict[str, nn.Parameter] = {}  # the other modules' dense weights, as yet without values
        for key, found in matrices.items():
            matrix, (name, parameter) = found[0], key.rsplit(".", 1)
            if matrix.converter is not None or parameter != "weight":
                raise ValueError(f"{matrix.key}: expected a quantised matrix of an expert or a whole module, got {key}")
            module = model.get_submodule(name)
            self.expanded[name] = module.weight
            tensors = {f"weight{suffix}": _empty(*form) for suffix, form in matrix.forms.items()}
            exchange_parameters(module, ["weight"], tensors)
            self.frozen[name] = list(tensors)
            self._describe_as_dense(name, matrix.key.removesuffix(".weight"))
        self._drop_activation_scales(model)

    def _make_room_in_experts(self, name: str, experts: Any, matrices: dict[str, list[Matrix]]) -> None:
        tensors, shapes = {}, []
        for projection in projections(experts).values():
            key, shape = f"{name}.{projection}", dense_weight(experts, projection).shape
            parts, found = 2 if projection == "gate_up_proj" else 1, matrices.pop(key, [])
            _check_stack(key, found, parts * shape[0], experts.is_transposed)
            for suffix, (each, dtype) in found[0].forms.items():
                tensors[projection + suffix] = _empty((shape[0], parts * each[0], *each[1:]), dtype)
            self.stacked.add(tuple(found[0].converter.source_patterns))
            shapes.append(shape)
        pack_experts(experts, tensors)
        self.frozen[name] = list(tensors)
        check_packed(name, experts)
        for weight, shape in zip(read_weights(experts), shapes):
            _check_shape(name, weight.shape, shape)

    def _describe_as_dense(self, *names: str) -> None:
        config = self.quantization_config
        config.ignore = list(dict.fromkeys([*(getattr(config, "ignore", None) or ()), *names]))

    def _drop_activation_scales(self, model: Any) -> None:
        """Fixed scales of activations are not used. A saved checkpoint lacks them, and must not promise them."""
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, r"\.(in|out)put_(scale|zero_point)$"}
        for group in self.quantization_config.config_groups.values():
            for key in ("input_activations", "output_activations"):
                if group.get(key) and not group[key].get("dynamic"):
                    group[key] = None

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        updated: list[Any] = []
        for each in weight_conversions:
            stacks = isinstance(each, loading.WeightConverter) and tuple(each.source_patterns) in self.stacked
            updated += [_for_suffix(each, suffix) for suffix in _SUFFIXES] if stacks else [each]
        return updated

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        super()._process_model_after_weight_loading(model)
        for name, dense in self.expanded.items():
            module = model.get_submodule(name)
            values = module.weight_packed if hasattr(module, "weight_packed") else module.weight
            scales = module.weight_scale
            if values.is_meta:
                raise ValueError(f"device_map: expected {name} on a device, to be expanded there, got it offloaded")
            weight = packed_weight(values[None], scales.reshape(1, *scales.shape, *[1] * (2 - scales.dim())))
            _check_shape(name, weight.shape[1:], dense.shape)
            exchange_parameters(module, self.frozen[name], {"weight": weight.dequantize(0).to(dense.dtype)})
            module.weight.requires_grad_()


def _matrices_by_parameter(model: Any, files: Sequence[str] | None) -> dict[str, list[Matrix]]:
    """The quantised matrices, under the name of the model's parameter that each is a part of."""
    transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern: dict[str | None, Any] = {pattern: each for each in converters for pattern in each.source_patterns}
    index, matrices = dict(_index(files)), collections.defaultdict(list)
    quantised = (key for key, (_, dtype) in index.items() if not key.endswith(".weight") or dtype.startswith("F8_"))
    names = (re.fullmatch(r"(.*\.weight)(_packed|_scale)?", key) for key in quantised)
    for key in dict.fromkeys(match[1] for match in names if match):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if name not in parameters:  # such as a layer for speculative decoding
            continue
        stored = {suffix: index[key + suffix] for suffix in _SUFFIXES if key + suffix in index}
        complete = ("" in stored) != ("_packed" in stored) and "_scale" in stored
        if not complete or any(dtype not in _DTYPES for _, dtype in stored.values()):
            raise ValueError(f"{key}: expected FP8 values or packed INT4 ones, and their scales, got {stored}")
        forms = {suffix: (shape, _DTYPES[dtype]) for suffix, (shape, dtype) in stored.items()}
        matrices[name].append(Matrix(key, forms, by_pattern.get(pattern)))
    return matrices


def _index(files: Sequence[str] | None) -> Iterator[tuple[str, tuple[tuple[int, ...], str]]]:
    """Each tensor's name, shape and dtype. Only the files' headers are read."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(f"checkpoint: expected safetensors files, got {files}")
    for file in files:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                tensor = tensors.get_slice(key)
                yield key, (tuple(tensor.get_shape()), tensor.get_dtype())


def _check_stack(name: str, matrices: Sequence[Matrix], count: int, transposed: bool) -> None:
    if len(matrices) != count:
        raise ValueError(f"{name}: expected all {count} of its matrices to be quantised, got {len(matrices)}")
    first = matrices[0]
    steps = [(type(step), getattr(step, "dim", None)) for step in getattr(first.converter, "operations", ())]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    if transposed or steps not in ([stack], [stack, join]):
        raise ValueError(f"{name}: expected matrices that transformers only stacks and joins, got another layout")
    for matrix in matrices:
        if not all(shape for shape, _ in matrix.forms.values()):
            raise ValueError(f"{matrix.key}: expected tensors of one dimension or more, to join, got {matrix.forms}")
        if matrix.forms != first.forms:
            raise ValueError(f"{matrix.key}: expected arrays like {first.key}'s, {first.forms}, got {matrix.forms}")


def _check_shape(name: str, shape: torch.Size, expected: torch.Size) -> None:
    if shape != expected:
        raise ValueError(f"{name}: expected tensors for weights {list(expected)}, got them for {list(shape)}")


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _for_suffix(converter: Any, suffix: str) -> Any:
    """`converter`, for the tensors whose names have exactly this suffix."""
    sides = (converter._original_source_patterns, converter._original_target_patterns)
    end = r"(?!\w)"  # transformers strips a lookahead from a target, but in later releases no `$`
    sources, targets = ([pattern.removesuffix("$") + suffix + end for pattern in side] for side in sides)
    copy = loading.WeightConverter(sources, targets, [_Stack(), *converter.operations[1:]])
    copy.scope_prefix, copy.base_model_prefix = converter.scope_prefix, converter.base_model_prefix
    return copy


class _Stack(loading.MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return _Unstack()


class _Unstack(loading.SplitModulelist):
    """transformers' own drops every dimension of size one, which scales have."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        first = next(iter(input_dict.values()))
        shape = (first[0] if isinstance(first, list) else first).shape[1:]
        split: Any = super().convert
        return {key: each.reshape(shape) for key, each in split(input_dict, *args, **kwargs).items()}
