"""What a format of packed weights must give. csrc/operands.h has the same numbers for the formats."""

from __future__ import annotations

from typing import Any, ClassVar, Union

import torch
from torch import Tensor

DENSE = 0
FORMATS: dict[int, Any] = {}  # the class of each other number


class PackedWeight:
    """Expert weights [E, out, in] as `values` and `scales`. A format is built from those two, and checks them then."""

    format: ClassVar[int]
    scales: Tensor

    def __init_subclass__(cls) -> None:
        FORMATS.setdefault(cls.format, cls)

    @property
    def values(self) -> Tensor:
        raise NotImplementedError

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

    def to(self, device: torch.device | str | int) -> Any:
        return FORMATS[self.format](self.values.to(device), self.scales.to(device))

    def tensors_of(self, other: Any) -> tuple[Any, Tensor | None]:
        """The values and scales of a weight in this format. Anything else passes, with no scales."""
        return (other.values, other.scales) if isinstance(other, FORMATS[self.format]) else (other, None)


Weight = Union[Tensor, PackedWeight]
