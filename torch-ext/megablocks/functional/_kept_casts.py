"""The casts of dense weights that the native FP8 pass keeps for backward, as results of an operator.

The chooser may run a call in 16 bits, and then makes no casts. But the shapes of an operator's results cannot depend on
its choice, or a compiled graph would not serve every number of tokens. So the casts are there wherever the choice could
be FP8, and are blank where it was not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import dispatch, native, settings
from ..backend.casts import cast_bytes
from ..backend.operands import Layer, Projection
from ..backend.passes import unpack
from ..backend.reference import fp8_gemm


def are_promised(x: Tensor, layer: Layer) -> bool:
    dense = fp8_gemm.serves(layer, x.dtype) and isinstance(layer.up.weight, Tensor) and x.dtype == torch.bfloat16
    return dense and x.is_cuda and dispatch.is_hopper(x.device) and dispatch.has_compiled_library()


def are_blank(operands: Sequence[Any]) -> bool:
    x, routing, _, layer = unpack(operands)
    if not are_promised(x, layer):
        return False
    conditions: dict[str, Any] = {"major": 9, "training": True, "batch_invariant": settings.batch_invariant}
    return not native.serves(x) or native.choose(x, routing._replace(counts=None), layer, **conditions) != "fp8"


def new_casts(projection: Projection) -> Tensor:
    return projection.weight.new_empty(len(projection.parts) * cast_bytes(projection.weight.shape), dtype=torch.uint8)


def as_promised(operands: Sequence[Any], thin: Sequence[Any]) -> Sequence[Any]:
    """`thin` is what the pass kept of the two projections."""
    x, _, _, layer = unpack(operands)
    if thin[0] is not None or not are_promised(x, layer):
        return thin
    if are_blank(operands):
        return [new_casts(each) for each in layer[:2]]
    cast = dispatch.implementation("cast_fp8", x.device).cast_fp8  # the native pass declined, but its backward may not
    return [torch.cat([cast(part) for part in each.parts]) for each in layer[:2]]
