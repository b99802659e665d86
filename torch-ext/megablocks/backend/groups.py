"""The sizes of consecutive groups of rows, where the host has them."""

from __future__ import annotations

import torch
from torch import Tensor

from . import dispatch


def checked_sizes(name: str, sizes: Tensor, rows: int) -> list[int]:
    values = sizes.tolist()
    if min(values) < 0:
        raise ValueError(f"{name}: expected sizes of 0 or more, got {min(values)}")
    if sum(values) > rows:
        raise ValueError(f"{name}: expected a sum of at most the {rows} rows, got {sum(values)}")
    return values


def send_sizes(name: str, sizes: Tensor, rows: int, device: torch.device) -> Tensor:
    """Checks them, and puts them on `device` without waiting for it."""
    return dispatch.implementation("group_offsets", device).send_offsets(checked_sizes(name, sizes, rows), device)
