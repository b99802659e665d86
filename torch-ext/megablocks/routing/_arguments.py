"""Checks of the arguments that several routing functions take."""

from __future__ import annotations

import torch
from torch import Tensor

from .._aliasing import repeats_elements
from .._checks import check_int, checked_integers
from ..backend.router import RankShare
from ..ops._limits import MAX_COUNT

SIGNED_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8)  # for ids that may become -1


def check_writable(name: str, tensor: Tensor) -> None:
    if repeats_elements(tensor):
        raise ValueError(f"{name}: expected memory of its own for each element, got strides {tensor.stride()}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: expected a tensor outside autograd, got one that requires a gradient")


def checked_positions(positions: Tensor, tokens: int | str, device: torch.device) -> Tensor:
    """`token_topk_to_pos` as int32. A position too large for that stays past the last row."""
    positions = checked_integers("token_topk_to_pos", positions, shape=(tokens, "K"), device=device)
    return (positions.clamp(-1, MAX_COUNT) if positions.dtype == torch.int64 else positions).int()


def checked_share(experts: int, num_ep_ranks: int, tp_rank: int, num_tp_ranks: int) -> RankShare:
    check_int("num_ep_ranks", num_ep_ranks, 1, experts)
    check_int("num_tp_ranks", num_tp_ranks, 1)
    check_int("tp_rank", tp_rank, 0, num_tp_ranks - 1)
    return RankShare(experts // num_ep_ranks, tp_rank, num_tp_ranks)
