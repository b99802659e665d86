"""A weight whose gradient goes into a buffer."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._aliasing import repeats_elements
from .._checks import COMPUTE_DTYPES, check_tensor
from ..backend.casts import CastWeight, master


@dataclasses.dataclass(frozen=True, eq=False)
class AccumulatedWeight:
    """Stands for `weight`. Each backward pass adds its gradient to `into`, unrounded, and autograd gets none.

    Attributes:
        weight: [E, out, in], or its `quantize_fp8(trainable=True)`. It need not require a gradient.
        into: of the same shape, in float32 or in `weight`'s dtype. The two may differ in their strides.
    """

    weight: Tensor | CastWeight
    into: Tensor

    def __post_init__(self) -> None:
        weight, into = master(self.weight), self.into
        check_tensor("weight", weight, shape=("E", "out", "in"), dtypes=COMPUTE_DTYPES)
        dtypes = (torch.float32,) if weight.dtype == torch.float32 else (torch.float32, weight.dtype)
        check_tensor("into", into, shape=weight.shape, dtypes=dtypes, device=weight.device)
        if into.requires_grad:
            raise ValueError("into: expected a tensor that does not require a gradient, got one that does")
        if repeats_elements(into):
            raise ValueError(f"into: expected distinct elements, got an expanded tensor with strides {into.stride()}")


def requiring_gradient(weight: Tensor) -> Tensor:
    """A frozen `weight` as a tensor that requires a gradient, or there might be no backward pass to add one."""
    if torch.compiler.is_compiling():
        return _Anchored.apply(weight, _ANCHOR)
    return weight.detach().requires_grad_()


# A compiler keeps only the part of backward that leads to an input of its graph. This is that input.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Anchored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, anchor: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
