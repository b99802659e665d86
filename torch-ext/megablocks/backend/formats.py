"""What a format of packed weights must give. csrc/operands.h has the same numbers for the formats."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Union

import torch
from torch import Tensor

DENSE = 0
FORMATS: dict[int, Any] = {}  # the class of each other number


class PackedWeight:
    """Expert weights [E, out, in] as `values` and `scales`. A format is built from those two, and checks them then."""

    format: ClassVar[int]
    scales: Tensor

    if TYPE_CHECKING:  # a field of one format and a property of another

        @property
        def values(self) -> Tensor: ...

    def __init_subclass__(cls) -> None:
        FORMATS.setdefault(cls.format, cls)

    @property
    def shape(self) -> torch.Size:
        """[E, out, in]: that of the weights this stands for."""
        raise NotImplementedError

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights, as float32 [out, in]."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def mT(self) -> Transposed:
        return Transposed(self)

    def to(self, device: torch.device | str | int) -> Any:
        return FORMATS[self.format](self.values.to(device), self.scales.to(device))

    def tensors_of(self, other: Any) -> tuple[Any, Tensor | None]:
        """The values and scales of a weight in this format. Anything else passes, with no scales."""
        return (other.values, other.scales) if isinstance(other, FORMATS[self.format]) else (other, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Transposed:
    """`weight` as [E, in, out], which is how the backward products see it. Its bytes stay as they lie."""

    weight: PackedWeight

    @property
    def shape(self) -> torch.Size:
        experts, outputs, inputs = self.weight.shape
        return torch.Size((experts, inputs, outputs))

    def dequantize(self, expert: int) -> Tensor:
        return self.weight.dequantize(expert).T


def check_storage(name: str, values: Tensor, scales: Tensor) -> None:
    """What every format asks of its two tensors. `name` is its word for the values."""
    if not (values.is_contiguous() and scales.is_contiguous()):
        strides = f"{values.stride()} and {scales.stride()}"
        raise ValueError(f"{name} and scales: expected contiguous tensors, got strides {strides}")
    if values.requires_grad or scales.requires_grad:
        raise ValueError(
            f"{'scales' if scales.requires_grad else name}: expected a tensor that does not require a gradient, "
            "got one that does. Packed weights are frozen: pass its detach()."
        )


Weight = Union[Tensor, PackedWeight]
