"""The forms in which the benchmarks store a layer's frozen weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

import megablocks

from ._workload import Workload
from .training import FP8_TOLERANCE, TOLERANCE

DENSE = "bfloat16"
# Each name's format, and its keywords for `moe_experts`.
FORMATS: dict[str, tuple[str, dict[str, str]]] = {
    DENSE: (DENSE, {}),
    "mxfp4": ("mxfp4", {}),
    "int4": ("int4", {}),
    "fp8": ("fp8", {}),
    "fp8-precision": ("fp8", {"precision": "fp8"}),
}


class Stored(NamedTuple):
    experts: Callable[..., Tensor]  # `moe_experts` with this form's keywords
    weights: list[Any]  # w_up and w_down
    values: list[Tensor]  # what they stand for
    expert_bytes: float
    tolerance: float


def store(work: Workload, names: Sequence[str], package: ModuleType = megablocks) -> dict[str, Stored]:
    """The workload's weights in each named form. A format that the package does not have is left out."""
    functional, dense = package.functional, [work.w_up.detach(), work.w_down.detach()]

    @functools.cache
    def convert(format: str) -> tuple[list[Any], list[Tensor], float]:
        if format == DENSE:
            return dense, dense, sum(weight.nbytes for weight in dense) / work.shape.experts
        weights = list(map(getattr(functional, f"quantize_{format}"), dense))
        size = sum(tensor.nbytes for weight in weights for tensor in vars(weight).values())
        return weights, list(map(getattr(functional, f"dequantize_{format}"), weights)), size / work.shape.experts

    stored = {}
    for name in names:
        format, options = FORMATS[name]
        if format == DENSE or hasattr(functional, f"quantize_{format}"):
            experts = functools.partial(functional.moe_experts, **options)
            stored[name] = Stored(experts, *convert(format), FP8_TOLERANCE if options else TOLERANCE)
    return stored
