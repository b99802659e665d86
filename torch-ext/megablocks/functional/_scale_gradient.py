"""The identity, with a scaled gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._transforms import refuse_transforms


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.scale, None


def scale_gradient(x: Tensor, scale: float | None) -> Tensor:
    """`x` itself, whose gradient is multiplied by `scale` on its way back. None stands for 1."""
    if scale is None or scale == 1:
        return x
    refuse_transforms("scale_gradient", x)
    return ScaleGradient.apply(x, scale)
