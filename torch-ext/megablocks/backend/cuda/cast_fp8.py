"""reference/cast_fp8.py in one kernel, on the GPUs whose passes read the casts."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._ops import ops
from ..dispatch import is_hopper
from ..reference import cast_fp8 as reference


def has_kernels(weight: Tensor) -> bool:
    """For its cast and for its FP8 products."""
    whole = weight.numel() > 0 and weight.shape[1] % 16 == weight.shape[2] % 16 == 0
    return whole and weight.dtype != torch.float16 and is_hopper(weight.device)


def cast_fp8(weight: Tensor) -> Tensor:
    if not has_kernels(weight):
        return reference.cast_fp8(weight)
    weight = weight.bfloat16()  # a wider one's casts are read only under autocast, which rounds it so too
    if (casts := ops.cuda_cast_fp8(weight)) is None:  # it declines odd strides, and when memory runs out
        casts = ops.cuda_cast_fp8(weight.clone(memory_format=torch.contiguous_format))
    return reference.cast_fp8(weight) if casts is None else casts
