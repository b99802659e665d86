"""Where each slot's row lies. The plain, padded and binned layouts differ only in where an expert's rows end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._autocast import autocast
from .._checks import COMPUTE_DTYPES, INTEGER_DTYPES, check_int, check_tensor, checked_integers
from ._permute_ops import MAX_ROWS, gather_rows, place_and_gather, place_slots, scatter_rows, slot_dots


class Placement(NamedTuple):
    """The map between slots and rows, and the three differentiable moves along it."""

    slot_rows: Tensor  # [T, K]
    row_slots: Tensor  # [R]
    shape: tuple[int, ...]  # of the rows, without H: [R], or [E, C] when binned

    def gather(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        _check_tokens(x, weights, self.slot_rows)
        weights = _by_token(weights, self.slot_rows)
        rows = gather_rows(x, weights, self.slot_rows, self.row_slots, self.row_slots.shape[0])
        return rows if len(self.shape) == 1 else rows.unflatten(0, self.shape)

    def scatter(self, x: Tensor, weights: Tensor | None) -> Tensor:
        return scatter_rows(self._rows(x), _by_token(weights, self.slot_rows), self.slot_rows, self.row_slots)

    def weight_grad(self, x: Tensor, grad: Tensor) -> Tensor:
        rows = self._rows(x)
        check_tensor("grad", grad, shape=(self.slot_rows.shape[0], x.shape[-1]), dtypes=COMPUTE_DTYPES, device=x.device)
        return slot_dots(rows, grad, self.slot_rows, self.row_slots, x.dtype).flatten()

    def _rows(self, x: Tensor) -> Tensor:
        check_tensor("x", x, shape=(*self.shape, "H"), dtypes=COMPUTE_DTYPES, device=self.slot_rows.device)
        return x.flatten(0, -2)


def plain(indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Placement:
    """A row for each slot."""
    indices, bins = _check_routing(indices, bins, top_k)
    checked_integers("bin_ids", bin_ids, shape=indices.shape, device=indices.device)
    return _place(indices, bins, bins, (indices.shape[0],), top_k)


def padded_like(
    x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Placement:
    """Each expert's rows of `x` end at `padded_bins`."""
    indices, bins, padded_bins = _check_padded(indices, bin_ids, bins, padded_bins, top_k)
    check_tensor("x", x, shape=("rows", "H"))
    return _place(indices, bins, padded_bins, (x.shape[0],), top_k)


def gather_padded(
    x: Tensor, weights: Tensor | None, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    """There is no `Placement` to make beforehand, because only the device knows the number of rows."""
    indices, bins, padded_bins = _check_padded(indices, bin_ids, bins, padded_bins, top_k)
    slots = indices.unflatten(0, (indices.shape[0] // top_k, top_k))
    _check_tokens(x, weights, slots)
    return place_and_gather(x, _by_token(weights, slots), indices, bins, padded_bins, top_k)[0]


def binned(indices: Tensor, bins: Tensor, capacity: int, top_k: int, name: str = "bin_size") -> Placement:
    """Each expert has `capacity` rows, and drops the slots that do not fit. `name` is the caller's word for it."""
    indices, bins = _check_routing(indices, bins, top_k)
    experts = bins.shape[0]
    if isinstance(capacity, Tensor) and capacity.numel() == 1:  # such as tokens_per_expert.max()
        capacity = capacity.item()
    check_int(name, capacity, 0, MAX_ROWS // experts)
    row_ends = torch.arange(1, experts + 1, dtype=torch.int32, device=bins.device) * capacity
    return _place(indices, bins, row_ends, (experts, capacity), top_k)


def binned_like(x: Tensor, indices: Tensor, bins: Tensor, top_k: int) -> Placement:
    check_tensor("x", x, shape=("E", "C", "H"))
    return binned(indices, bins, x.shape[1], top_k, "x.shape[1]")


def cast(value: Tensor | None) -> Tensor:
    """Follows autocast, and leaves whatever is no tensor to the checks."""
    return autocast(value) if isinstance(value, Tensor) else value  # type: ignore[return-value]


def check_unquantised(num_bits: int) -> None:
    if num_bits != -1:
        raise NotImplementedError(f"num_bits: expected -1 (no quantisation), got {num_bits!r}")


def _check_routing(indices: Tensor, bins: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    indices = checked_integers("indices", indices, shape=("T * top_k",))
    check_int("top_k", top_k, 1, MAX_ROWS)
    slots = indices.shape[0]
    if slots % top_k or slots > MAX_ROWS:
        raise ValueError(f"indices: expected a multiple of top_k = {top_k} entries, at most {MAX_ROWS}, got {slots}")
    return indices, _ends("bins", bins, "E", indices.device)


def _check_padded(
    indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    indices, bins = _check_routing(indices, bins, top_k)
    checked_integers("bin_ids", bin_ids, shape=indices.shape, device=indices.device)
    return indices, bins, _ends("padded_bins", padded_bins, bins.shape[0], indices.device)


def _check_tokens(x: Tensor, weights: Tensor | None, slots: Tensor) -> None:
    """`slots` is any tensor [T, K] on the routing's device."""
    dtypes = COMPUTE_DTYPES + INTEGER_DTYPES if weights is None else COMPUTE_DTYPES
    check_tensor("x", x, shape=(slots.shape[0], "H"), dtypes=dtypes, device=slots.device)


def _by_token(weights: Tensor | None, slots: Tensor) -> Tensor | None:
    if weights is None:
        return None
    check_tensor("weights", weights, shape=(slots.numel(),), dtypes=COMPUTE_DTYPES, device=slots.device)
    return weights.reshape(slots.shape)


def _ends(name: str, ends: Tensor, experts: int | str, device: torch.device) -> Tensor:
    if isinstance(ends, Tensor) and ends.dim() == 0:  # what inclusive_cumsum gives for one expert
        ends = ends.unsqueeze(0)
    ends = checked_integers(name, ends, shape=(experts,), device=device)
    if not ends.shape[0]:
        raise ValueError(f"{name}: expected at least one expert, got none")
    return ends


def _place(indices: Tensor, bins: Tensor, row_ends: Tensor, shape: tuple[int, ...], top_k: int) -> Placement:
    slot_rows, row_slots = place_slots(indices, bins, row_ends, shape[0] if len(shape) == 1 else shape[0] * shape[1])
    return Placement(slot_rows.view(indices.shape[0] // top_k, top_k), row_slots, shape)
