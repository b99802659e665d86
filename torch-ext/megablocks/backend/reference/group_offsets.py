"""From the sizes of consecutive groups of rows to the offsets (int32 [G + 1]) that the grouped GEMMs take."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .row_map import clear_spare_rows


def group_offsets(sizes: Tensor, rows: int, out: Tensor | None) -> Tensor:
    """Also zeroes the spare rows of `out` [rows, N]. Bad sizes fail an assertion, and no offset passes `rows`."""
    sizes = sizes.long()
    ends = torch.where((sizes < 0) | (sizes > rows), rows + 1, sizes).cumsum(0)
    fit = (ends[-1] <= rows).to("cpu" if sizes.is_mps else sizes.device)  # MPS has no assertions in torch 2.10
    torch._assert_async(fit, "batch_sizes or counts: expected sizes of 0 or more that sum to at most the rows")
    offsets = F.pad(ends.clamp(max=rows).int(), (1, 0))
    if out is not None:
        clear_spare_rows(out, offsets)
    return offsets


def send_offsets(values: list[int], device: torch.device) -> Tensor:
    """Offsets that the host knows, without waiting for the device."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=device.type == "cuda").to(device, non_blocking=True)
