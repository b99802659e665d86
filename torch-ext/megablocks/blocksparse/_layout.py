"""Checks layouts, and turns them into the indices that kernels read.

A cell is a flat position in a layout. `ids` (int32, the layout's shape) gives each cell's block or -1, and
`cells` (int32 [n]) each block's cell.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, INTEGER_DTYPES, WIDE_UNSIGNED, check_int, check_tensor, readable
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend._placement import MAX_ROWS

MOVABLE_DTYPES = (*COMPUTE_DTYPES, *INTEGER_DTYPES, torch.bool)
_LAYOUT_DTYPES = (*MOVABLE_DTYPES, *WIDE_UNSIGNED)
MAX_SIDE = 2**14

Cache = Optional[dict]
Plan = tuple[Tensor, ...]


@custom_op(add_op_namespace_prefix("index_layout"), mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def index_layout(layout: Tensor, blocks: int | None, name: str) -> tuple[Tensor, Tensor]:
    """Returns (ids, cells), after one wait for the device. `blocks` is the number of ones to insist on."""
    present = layout.bool()
    counts = _running_counts(present)
    finish_check = start_check(name, layout, present, counts, blocks)
    ids = _ids(present, counts)
    cells = None if blocks is None else _cells(counts, blocks)
    ones = finish_check()
    return ids, _cells(counts, ones) if cells is None else cells


@index_layout.register_fake
def _(layout: Tensor, blocks: int | None, name: str) -> tuple[Tensor, Tensor]:
    ones = torch.library.get_ctx().new_dynamic_size() if blocks is None else blocks
    return layout.new_empty(layout.shape, dtype=torch.int32), layout.new_empty(ones, dtype=torch.int32)


def start_check(name: str, layout: Tensor, present: Tensor, counts: Tensor, blocks: int | None) -> Callable[[], int]:
    """Checks a layout, given it as booleans and running counts that end in its number of ones.

    Returns the function that waits for the verdict, and raises or gives that number. It does not wait for what is
    queued between the two calls, so the device has work while the host goes on.
    """
    layout = readable(layout)
    summary = counts[-1:] if present is layout else torch.cat([counts[-1:], (layout != present).any().view(1)])
    summary = summary.to("cpu", non_blocking=layout.is_cuda)
    arrival = torch.cuda.current_stream(layout.device).record_event() if layout.is_cuda else None

    def finish() -> int:
        if arrival is not None:
            arrival.synchronize()
        ones, *others = summary.tolist() if len(counts) else [0]
        if any(others):
            raise ValueError(f"{name}: expected only zeros and ones, got {layout[layout != present][0].item()}")
        if blocks not in (None, ones):
            raise ValueError(f"{name}: expected a one for each of the {blocks} blocks of its tensor, got {ones}")
        return int(ones)

    return finish


def ids_of(present: Tensor) -> Tensor:
    """For a boolean layout, without a wait."""
    return _ids(present, _running_counts(present))


def cells_of(present: Tensor, blocks: int) -> Tensor:
    """For a boolean layout that is known to have `blocks` ones, without a wait."""
    return _cells(_running_counts(present), blocks)


def _running_counts(present: Tensor) -> Tensor:
    return present.flatten().cumsum(0, dtype=torch.int32)


def _ids(present: Tensor, counts: Tensor) -> Tensor:
    return (counts * present.flatten() - 1).view(present.shape)


def _cells(counts: Tensor, blocks: int) -> Tensor:
    numbers = torch.arange(blocks, dtype=torch.int32, device=counts.device)
    return torch.searchsorted(counts, numbers, right=True, out_int32=True)


def planned(cache: Cache, build: Callable[..., Plan], layouts: Sequence[Tensor | None], *settings: Any) -> Plan:
    """`build(*layouts, *settings)`, or what `cache` holds from an earlier call with these very layouts.

    A plan is stale once a layout, or a layout that it handed to the caller, has been written to.
    """
    if cache is not None and not isinstance(cache, dict):
        raise TypeError(f"layout_cache: expected a dict or None, got {type(cache).__name__}")
    if cache is None or torch.compiler.is_compiling():
        return build(*layouts, *settings)
    key = (build, settings, torch.is_inference_mode_enabled())
    _, plan, stamp = cache.get(key, (None, (), None))
    if stamp != _stamp(*layouts, *plan):
        plan = build(*layouts, *settings)
        cache[key] = (layouts, plan, _stamp(*layouts, *plan))  # holding the layouts keeps their `id` from reuse
    return plan


def _stamp(*tensors: Tensor | None) -> list[tuple[int, int]]:
    return [(id(each), 0 if each is None or each.is_inference() else each._version) for each in tensors]


def check_block_size(side: int, hint: int | None) -> None:
    check_int("sparsity_block_size", side, 1, MAX_SIDE)
    if hint is not None:
        check_int("triton_block_size", hint, 1)


def check_compressed(name: str, x: Tensor, side: int, dtypes: Sequence[torch.dtype] = MOVABLE_DTYPES) -> None:
    check_tensor(name, x, shape=("n", side, side), dtypes=dtypes)


def check_layout(
    name: str, layout: Tensor, device: torch.device | None, shape: Sequence[int | str] = ("B", "R", "C")
) -> None:
    check_tensor(name, layout, shape=shape, dtypes=_LAYOUT_DTYPES, device=device)
    check_cells(name, layout.numel())


def check_cells(name: str, cells: int) -> None:
    if cells > MAX_ROWS:
        raise ValueError(f"{name}: expected a layout of at most {MAX_ROWS} cells, got {cells}")
