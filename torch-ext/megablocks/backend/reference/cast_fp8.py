"""A dense weight's casts, in the layout of casts.py."""

from __future__ import annotations

import torch
from torch import Tensor

from ..casts import cast_bytes, sections
from ._scaled import FP8_BLOCK, cast_blocks


def cast_fp8(weight: Tensor) -> Tensor:
    casts = weight.new_zeros(cast_bytes(weight.shape), dtype=torch.uint8)
    codes, transposed, scales = sections(casts, weight.shape)
    for expert, matrix in enumerate(weight):
        codes[expert], scales[expert] = cast_blocks(matrix, FP8_BLOCK)
    transposed.copy_(codes.mT)
    return casts
