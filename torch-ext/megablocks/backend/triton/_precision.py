"""The precision in which kernels compute."""

from __future__ import annotations

import torch
import triton.language as tl

# Float32 on the tensor cores, from three TF32 products of each operand's two halves: 21 bits or more of every factor.
SPLIT_FLOAT32 = "ieee" if torch.version.hip else "tf32x3"


def wide(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def dot_precision(dtype: torch.dtype) -> str:
    """TF32 exactly where torch.matmul would use it."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and _has_tf32() else "ieee"


def _has_tf32() -> bool:
    """Of AMD's cards only the MI300 series does, and Triton refuses it for the others."""
    return not torch.version.hip or torch.cuda.get_device_properties().gcnArchName.startswith("gfx942")
