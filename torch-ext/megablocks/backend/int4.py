"""The INT4 format."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor

from .._checks import check_tensor
from .formats import PackedWeight, check_storage
from .reference._scaled import INT4_WORD, dequantize_int4

GROUP_SIZES = (32, 64, 128)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclasses.dataclass(frozen=True, eq=False)
class INT4Weight(PackedWeight):
    """Expert weights [E, out, in] at four bits each, in compressed-tensors' symmetric layout. Nothing is copied.

    Attributes:
        packed: contiguous int32 [E, out, in / 8]. Column `j` is in the bits from `4 * (j % 8)` up, with 8 added.
        scales: contiguous float32, bfloat16 or float16 [E, out, ceil(in / group)], for groups of 32, 64 or 128 columns.
    """

    packed: Tensor
    scales: Tensor
    format: ClassVar[int] = 3

    def __post_init__(self) -> None:
        packed, scales = self.packed, self.scales
        check_tensor("packed", packed, shape=("E", "out", "in / 8"), dtypes=(torch.int32,))
        shape = (*packed.shape[:2], "in / group")
        check_tensor("scales", scales, shape=shape, dtypes=SCALE_DTYPES, device=packed.device)
        if not self.group_size:
            inputs = self.shape[2]
            raise ValueError(
                f"scales: expected a last dimension of {' or '.join(str(-(-inputs // size)) for size in GROUP_SIZES)} "
                f"(groups of 32, 64 or 128 among {inputs} columns), got shape {list(scales.shape)}"
            )
        check_storage("packed", packed, scales)

    @property
    def values(self) -> Tensor:
        return self.packed

    @property
    def shape(self) -> torch.Size:
        experts, outputs, words = self.packed.shape
        return torch.Size((experts, outputs, words * INT4_WORD))

    @property
    def group_size(self) -> int:
        """The columns that share a scale. Two sizes fit the shapes only where a row is one group."""
        inputs, groups = self.packed.shape[2] * INT4_WORD, self.scales.shape[2]
        for size in GROUP_SIZES:
            if -(-inputs // size) == groups:
                return size
        return 0

    def dequantize(self, expert: int) -> Tensor:
        return dequantize_int4(self.packed[expert], self.scales[expert], self.group_size)
