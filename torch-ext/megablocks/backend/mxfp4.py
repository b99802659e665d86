"""The MXFP4 format."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor

from .._checks import check_tensor
from .formats import PackedWeight, check_storage
from .reference._mxfp4 import BLOCK, dequantize


@dataclasses.dataclass(frozen=True, eq=False)
class MXFP4Weight(PackedWeight):
    """Expert weights [E, out, in] at 4.25 bits each, as gpt-oss checkpoints store them. Nothing is copied.

    Attributes:
        blocks: contiguous uint8 [E, out, in / 32, 16]. A byte holds two E2M1 values, the first in its low half.
        scales: contiguous uint8 [E, out, in / 32]. A block's values are multiplied by `2 ** (scale - 127)`.
    """

    blocks: Tensor
    scales: Tensor
    format: ClassVar[int] = 1

    def __post_init__(self) -> None:
        blocks, scales = self.blocks, self.scales
        check_tensor("blocks", blocks, shape=("E", "out", "in / 32", BLOCK // 2), dtypes=(torch.uint8,))
        check_tensor("scales", scales, shape=blocks.shape[:3], dtypes=(torch.uint8,), device=blocks.device)
        check_storage("blocks", blocks, scales)

    @property
    def values(self) -> Tensor:
        return self.blocks

    @property
    def shape(self) -> torch.Size:
        experts, outputs, blocks = self.scales.shape
        return torch.Size((experts, outputs, blocks * BLOCK))

    def dequantize(self, expert: int) -> Tensor:
        return dequantize(self.blocks[expert], self.scales[expert])
