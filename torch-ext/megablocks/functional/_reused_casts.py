"""A module's FP8 casts, kept from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._transforms import is_eager
from ..backend import settings
from ..backend.casts import CastWeight, is_cast_of
from ..backend.cuda.cast_fp8 import has_kernels
from ._quantize import quantize_fp8


def hides_changes(module: torch.nn.Module) -> bool:
    """FSDP fills a parameter from its shards and leaves its version as it was, so its casts must not be reused."""
    return getattr(module, "_is_fsdp_managed_module", False)


class ReusedCasts:
    """Gives weights as `quantize_fp8(trainable=True)` does, and casts one again only when its cast is too old."""

    def __init__(self) -> None:
        self.kept: dict[int, tuple[Any, torch.Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReusedCasts, ()  # a copy of the module has other weights

    def __call__(self, weights: Sequence[Any]) -> Sequence[Any]:
        """They come back as they are where casts would not be read, and to a tracer, which cannot see a cast's age.

        Under batch invariance a cast runs in FP8 and a dense weight does not, so then no call gets casts.
        """
        if settings.batch_invariant or not is_eager(weights) or not (weights[-1].is_cpu or weights[-1].is_cuda):
            return weights
        if weights[-1].is_cuda and (torch.cuda.is_current_stream_capturing() or not has_kernels(weights[-1])):
            return weights
        return [weight if weight is None else self._cast(index, weight) for index, weight in enumerate(weights)]

    def _cast(self, index: int, weight: torch.Tensor) -> CastWeight:
        """`weight` may be a new view of its parameter in each call."""
        view = weight.shape, weight.stride(), weight.storage_offset(), torch.is_inference_mode_enabled()
        kept_view, casts = self.kept.pop(index, (None, None))
        if casts is None or kept_view != view or not is_cast_of(casts, weight):
            del casts  # its memory can serve the new one
            casts = quantize_fp8(weight, trainable=True).scales
        self.kept[index] = view, casts
        return CastWeight(weight, casts)
