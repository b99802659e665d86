"""peft's wrapper of one parameter, with a `forward` that leaves the weight as it is. Importing this imports peft.

The wrappers of an experts module nest. Each adds its factors to the keyword `adapters` and calls the next, so the
hooks of every level run, and nothing is left on a module between calls.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from peft.tuners.lora import layer
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from ..._checks import COMPUTE_DTYPES
from ..transformers._experts import NAME, Factors
from ..transformers._weights import projections, read_weights


class ParamWrapper(layer.ParamWrapper):
    """peft knows its wrappers by this name."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        experts: Any = self.get_base_layer()
        on_ours = experts.config._experts_implementation == NAME
        if self.disable_adapters or self.merged or not on_ours or kwargs.get("adapter_names") is not None:
            return super().forward(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        own = tuple(self._factors(name) for name in self.active_adapters if name in self.lora_A)
        kwargs["adapters"] = kwargs.get("adapters", ()) + own
        return self.base_layer(x, *args, **kwargs)

    def _factors(self, name: str) -> Factors:
        """Expert e's rank j is row e * r + j of peft's A, but column j * E + e of its B."""
        first, second = cast("tuple[nn.Linear, nn.Linear]", (self.lora_A[name], self.lora_B[name]))
        a = first.weight.unflatten(0, (self.num_experts, -1))
        b = second.weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        return Factors(self.parameter_name, a, b, self.scaling[name])

    def get_param(self) -> Tensor:
        experts = self.get_base_layer()
        if is_dense(experts, self.parameter_name):
            return super().get_param()
        dtype = next((each.dtype for each in self.lora_A.parameters()), torch.float32)
        return stand_in(experts, self.parameter_name, dtype)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        self.check_mergeable()
        super().merge(*args, **kwargs)
        increment_version(self.get_param())  # peft writes through `.data`, which a reused FP8 cast would not see

    def unmerge(self) -> None:
        if self.merged:
            self.check_mergeable()
        super().unmerge()
        increment_version(self.get_param())

    def check_mergeable(self) -> None:
        if not is_dense(self.get_base_layer(), self.parameter_name):
            raise ValueError(
                f"{self.parameter_name}: expected dense experts to merge an adapter with, got packed ones. "
                "Save the adapter, load it over the model with dense experts, and merge it there."
            )


def is_dense(experts: Any, projection: str) -> bool:
    """A packed weight has other names, or holds its codes under this one."""
    weight = getattr(experts, projection, None)
    return isinstance(weight, Tensor) and weight.dtype in COMPUTE_DTYPES


def stand_in(experts: Any, projection: str, dtype: torch.dtype) -> Tensor:
    """One element, with the shape and the device that a packed weight would have as the module's dense parameter."""
    weight = dict(zip(projections(experts).values(), read_weights(experts)))[projection]
    expanded = torch.zeros((), dtype=dtype, device=weight.device).expand(weight.shape)
    return expanded.mT if experts.is_transposed else expanded
