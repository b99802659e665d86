"""What our transformers quantizers share. Importing this module imports transformers.

An experts module keeps its class, and with it its gate, its biases and its norm. Only its weights are exchanged.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._experts import NAME
from ._weights import check_packed, is_packed, projections


def exchange_parameters(module: Any, old: list[str], new: Mapping[str, Tensor]) -> None:
    for name in old:
        delattr(module, name)
    for name, tensor in new.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    module._is_hf_initialized = True  # or transformers looks for the old ones, to fill them


def pack_experts(experts: Any, tensors: Mapping[str, Tensor]) -> None:
    """No other implementation can read these tensors, so the module gets a config of its own, which names ours."""
    exchange_parameters(experts, list(projections(experts).values()), tensors)
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = NAME
    experts._apply = _MovesWithoutCasting(experts, list(tensors))


class _MovesWithoutCasting:
    """A module's `_apply`, under which the named parameters keep their dtypes. `to(dtype)` would cast FP8 codes too."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        self.module: Any = weakref.ref(module)  # a cycle would keep a deleted model's weights in memory
        self.names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), self.names)

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        module = self.module()

        def move(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            packed = any(tensor is module._parameters.get(name) for name in self.names)
            return tensor.to(converted.device) if packed and converted.dtype != tensor.dtype else converted

        return type(module)._apply(module, move, *args, **kwargs)


def dense_weight(experts: Any, projection: str) -> Tensor:
    """As [E, out, in]."""
    weight = getattr(experts, projection)
    return weight.mT if experts.is_transposed else weight


class PlainConfig(QuantizationConfigMixin):
    """A `quantization_config` as it was read."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)


class ExpertsQuantizer(HfQuantizer):
    """Loads checkpoints that are quantised already. A subclass makes room for their tensors before loading."""

    requires_calibration = True
    shardable = False
    quantization_config: Any

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.frozen: dict[str, list[str]] = {}  # the names of the parameters that were exchanged, by their module's

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if not self.shardable and getattr(model, "_device_mesh", None) is not None:
            raise ValueError("distributed_config: expected None, as these packed experts cannot be sharded on loading")
        for name, parameters in self.frozen.items():
            module = model.get_submodule(name)
            for key in parameters:
                parameter = getattr(module, key).requires_grad_(False)
                if not (parameter.is_meta or hasattr(parameter, "_is_hf_initialized")):  # offloaded, or loaded
                    raise ValueError(f"checkpoint: expected a tensor for {name}.{key}, got none")
            if is_packed(module):
                check_packed(name, module)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Or `Trainer` insists on adapters, although everything but the packed weights can be trained as it is."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True
