"""reference/cast_fp8.py in one kernel, on the GPUs whose passes read the casts."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._ops import ops
from ..dispatch import is_hopper
from ..reference import cast_fp8 as reference


def cast_fp8(weight: Tensor) -> Tensor:
    if not is_hopper(weight.device) or weight.numel() == 0 or weight.shape[1] % 16 or weight.shape[2] % 16:
        return reference.cast_fp8(weight)
    if weight.itemsize != 2:  # its casts are read only under autocast, which rounds it so too
        weight = weight.bfloat16()
    expert_stride, *strides = weight.stride()
    if min(strides) != 1 or (max(strides) | expert_stride) % 8 or expert_stride == 0 or weight.data_ptr() % 16:
        weight = weight.clone(memory_format=torch.contiguous_format)
    return ops.cuda_cast_fp8(weight)
