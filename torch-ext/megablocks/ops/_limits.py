"""The dtypes and sizes that the routing primitives take."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import checked_integers

KEY_DTYPES = (torch.int16, torch.int32, torch.int64)
MAX_COUNT = 2**31 - 1  # counts, bin ends and positions are 32-bit


def check_count(name: str, what: str, count: int, limit: int = MAX_COUNT) -> None:
    if count > limit:
        raise ValueError(f"{name}: expected at most {limit} {what}, got {count}")


def checked_bins(name: str, bins: Tensor, count: int | str, device: torch.device | None = None) -> Tensor:
    """Cumulative ends as int32 [count]. A scalar is one bin, since that is what `inclusive_cumsum` gives for one."""
    if isinstance(bins, Tensor) and bins.dim() == 0:
        bins = bins[None]
    bins = checked_integers(name, bins, shape=(count,), device=device)
    return (bins.clamp(0, MAX_COUNT) if bins.dtype == torch.int64 else bins).int()
