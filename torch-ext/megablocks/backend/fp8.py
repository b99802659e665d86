"""The FP8 format."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor

from .._checks import check_tensor
from .formats import PackedWeight, check_storage
from .reference._scaled import FP8_BLOCK, dequantize_fp8

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


@dataclasses.dataclass(frozen=True, eq=False)
class FP8Weight(PackedWeight):
    """Expert weights [E, out, in] at a byte each, as DeepSeek's and Qwen's checkpoints store them. Nothing is copied.

    Attributes:
        values: contiguous float8_e4m3fn [E, out, in].
        scales: contiguous float32, bfloat16, float16 or float8_e8m0fnu. They multiply the values: one for each block
            of 128 x 128, [E, ceil(out / 128), ceil(in / 128)]; for each row, [E, out, 1]; or for all, [E, 1, 1].
    """

    values: Tensor
    scales: Tensor
    format: ClassVar[int] = 2

    def __post_init__(self) -> None:
        values, scales = self.values, self.scales
        check_tensor("values", values, shape=("E", "out", "in"), dtypes=(torch.float8_e4m3fn,))
        check_tensor("scales", scales, dtypes=SCALE_DTYPES, device=values.device)
        experts, outputs, inputs = values.shape
        blocks, shape = (experts, -(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK)), tuple(scales.shape)
        if shape != blocks and shape != (experts, outputs, 1) and shape != (experts, 1, 1):
            raise ValueError(
                f"scales: expected shape {list(blocks)} (blocks of {FP8_BLOCK} x {FP8_BLOCK}), {[experts, outputs, 1]} "
                f"(rows) or {[experts, 1, 1]} (experts) for values {list(values.shape)}, got {list(shape)}"
            )
        check_storage("values", values, scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale. Where two readings of the shapes fit, they mean the same."""
        (_, outputs, inputs), (_, down, across) = self.values.shape, self.scales.shape
        return outputs if down == 1 else 1 if down == outputs else FP8_BLOCK, inputs if across == 1 else FP8_BLOCK

    def dequantize(self, expert: int) -> Tensor:
        return dequantize_fp8(self.values[expert], self.scales[expert], self.block)
