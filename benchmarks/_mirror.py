"""One process as rank 0 of any number, to count its bytes and to time its own work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor


@contextlib.contextmanager
def mirrored_ranks(ranks: int, experts: int) -> Iterator[list[int]]:
    """Each peer sends what it is sent, with the ids turned so that its experts become ours.

    So this rank does a mean rank's work, though its results mean nothing. Gives the bytes of each collective so far.
    """
    sent: list[int] = []

    @functools.cache
    def first_experts(sizes: tuple[int, ...], device: torch.device) -> Tensor:
        firsts = torch.arange(ranks, dtype=torch.int32) * max(experts // ranks, 1)
        return firsts.repeat_interleave(torch.tensor(sizes))[:, None].to(device)

    def all_to_all(out: Tensor, rows: Tensor, sizes: list[int] | None = None, *_: Any, **options: Any) -> None:
        sent.append(rows.nbytes)
        out.copy_(rows)
        if sizes is not None and rows.dtype == torch.int32:  # K ids, then the bits of K weights
            out[:, : out.shape[1] // 2].sub_(first_experts(tuple(sizes), out.device)).remainder_(experts)

    place = {"get_world_size": lambda group=None: ranks, "get_rank": lambda group=None: 0}
    with mock.patch.multiple(dist, all_to_all_single=all_to_all, **place):
        yield sent
