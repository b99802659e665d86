"""Operations that reorder or repeat blocks. Each returns the new tensor and its layout, in the old layout's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from .._checks import check_int, readable
from ..backend._permute_ops import gather_rows
from ..backend._placement import MAX_ROWS
from ._block_ops import repeat_matrices, take_blocks
from ._layout import (
    Cache,
    Plan,
    cells_of,
    check_block_size,
    check_cells,
    check_compressed,
    check_layout,
    ids_of,
    index_layout,
    planned,
)


def transpose(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    """Transposes each matrix. The new layout is [B, C, R]."""
    _check(x, sparsity_layout, "sparsity_layout", sparsity_block_size, triton_block_size)
    return _reorder(x.mT, sparsity_layout, layout_cache, _transpose_grid)


def split(
    x: Tensor,
    sparsity_layout: Tensor,
    partitions: int,
    dim: int,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    """Matrix `i * P + p` is the p-th run of columns of matrix i. The new layout is [B * P, R, C / P]."""
    _check(x, sparsity_layout, "sparsity_layout", sparsity_block_size, triton_block_size)
    _check_partitions(partitions, dim, sparsity_layout.shape[2], "block columns")
    return _reorder(x, sparsity_layout, layout_cache, _split_grid, partitions)


def merge(
    x: Tensor,
    sparsity_layout: Tensor,
    partitions: int,
    dim: int,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `split`. The new layout is [B / P, R, C * P]."""
    _check(x, sparsity_layout, "sparsity_layout", sparsity_block_size, triton_block_size)
    _check_partitions(partitions, dim, sparsity_layout.shape[0], "matrices")
    return _reorder(x, sparsity_layout, layout_cache, _merge_grid, partitions)


def repeat(
    x: Tensor,
    sparsity_layout_x: Tensor,
    repeats: Sequence[int],
    sparsity_block_size: int,
    sparsity_layout_output: Tensor | None = None,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    """`dense.repeat(*repeats)`, with three counts. Blocks outside `sparsity_layout_output` are left out."""
    _check(x, sparsity_layout_x, "sparsity_layout_x", sparsity_block_size, triton_block_size)
    if not isinstance(repeats, (tuple, list)):
        raise TypeError(f"repeats: expected three counts, got {type(repeats).__name__}")
    if len(repeats) != 3:
        raise ValueError(f"repeats: expected three counts, got {len(repeats)}")
    for count in repeats:
        check_int("repeats", count, 0, MAX_ROWS)
    shape = tuple(size * count for size, count in zip(sparsity_layout_x.shape, repeats))
    layouts = (sparsity_layout_x, sparsity_layout_output)
    return _repeat(x, *layouts, layout_cache, tuple(repeats), shape, "sparsity_layout_x")


def repeat_interleave(
    x: Tensor,
    sparsity_layout: Tensor,
    repeats: int,
    sparsity_block_size: int,
    triton_block_size: int | Tensor | None = None,
    *,
    sparsity_layout_output: Tensor | None = None,
    layout_cache: Cache = None,
) -> tuple[Tensor, Tensor]:
    """`dense.repeat_interleave(repeats, dim=0)`. Blocks outside `sparsity_layout_output` are left out.

    The fifth argument is `triton_block_size` in `blksprs` 1.6 and `sparsity_layout_output` later. It may be either.
    """
    if isinstance(triton_block_size, Tensor):
        if sparsity_layout_output is not None:
            raise TypeError("sparsity_layout_output: expected it once, got it as the fifth argument and by keyword")
        sparsity_layout_output, triton_block_size = triton_block_size, None
    _check(x, sparsity_layout, "sparsity_layout", sparsity_block_size, triton_block_size)
    check_int("repeats", repeats, 0, MAX_ROWS)
    batches, rows, columns = sparsity_layout.shape
    if sparsity_layout_output is None and layout_cache is None:  # a plan for one use could cost as much as the copy
        check_cells("repeats", max(sparsity_layout.numel(), x.shape[0]) * repeats)
        out = repeat_matrices(x, sparsity_layout, repeats)[0]
        return out, readable(sparsity_layout.detach()).repeat_interleave(repeats, 0).to(sparsity_layout.dtype)
    # A matrix's copies lie in the same order as one matrix that repeats its rows.
    counts, shape = (1, repeats, 1), (batches * repeats, rows, columns)
    return _repeat(x, sparsity_layout, sparsity_layout_output, layout_cache, counts, shape, "sparsity_layout")


def _transpose_grid(grid: Tensor) -> Tensor:
    return grid.mT.contiguous()


def _split_grid(grid: Tensor, partitions: int) -> Tensor:
    return grid.unflatten(2, (partitions, grid.shape[2] // partitions)).transpose(1, 2).flatten(0, 1)


def _merge_grid(grid: Tensor, partitions: int) -> Tensor:
    return grid.unflatten(0, (grid.shape[0] // partitions, partitions)).transpose(1, 2).flatten(2)


def _reorder(
    x: Tensor, layout: Tensor, cache: Cache, move: Callable[..., Tensor], *arguments: int
) -> tuple[Tensor, Tensor]:
    new_layout, sources, targets = planned(cache, _plan_reorder, [layout], x.shape[0], move, *arguments)
    return take_blocks(x, sources, targets, None, x.shape[1]), new_layout


def _plan_reorder(layout: Tensor, blocks: int, move: Callable[..., Tensor], *arguments: int) -> Plan:
    """Moving the grid of ids as the dense tensor would move shows where each block comes from."""
    ids = move(index_layout(layout, blocks, "sparsity_layout")[0], *arguments)
    present = ids >= 0
    sources = ids.flatten().index_select(0, cells_of(present, blocks))
    return present.to(layout.dtype), sources[:, None, None], sources.argsort().int()[:, None, None]


def _repeat(
    x: Tensor,
    layout: Tensor,
    target: Tensor | None,
    cache: Cache,
    counts: tuple[int, ...],
    shape: tuple[int, ...],
    name: str,
) -> tuple[Tensor, Tensor]:
    """A block is a token, and its copies are its slots: the gather reads it once, and the combine sums its gradient."""
    check_cells("repeats", max(math.prod(shape), math.prod(counts)))
    if target is not None:
        check_layout("sparsity_layout_output", target, x.device, shape)
    new_layout, copies, *kept = planned(cache, _plan_repeat, [layout, target], x.shape[0], counts, shape, name)
    blocks = kept[0].shape[0] if kept else copies.numel()
    return gather_rows(x.flatten(1), None, copies, None, blocks).unflatten(1, x.shape[1:]), new_layout


def _plan_repeat(
    layout: Tensor, target: Tensor | None, blocks: int, counts: tuple[int, ...], shape: tuple[int, ...], name: str
) -> Plan:
    """Returns the new layout, the place of each copy of each block or -1, and with a target the cells that remain."""
    present, kept = layout.bool().repeat(counts).reshape(shape), []
    if target is None:
        ids = ids_of(present)
    else:
        present &= index_layout(target, None, "sparsity_layout_output")[0] >= 0
        ids, *kept = index_layout(present, None, "sparsity_layout_output")
    by_copy = ids.view(counts[0], layout.shape[0], counts[1], layout.shape[1], counts[2], layout.shape[2])
    by_cell = by_copy.permute(1, 3, 5, 0, 2, 4).reshape(layout.numel(), math.prod(counts))
    return present.to(layout.dtype), by_cell.index_select(0, index_layout(layout, blocks, name)[1]), *kept


def _check(x: Tensor, layout: Tensor, name: str, side: int, hint: int | None) -> None:
    check_block_size(side, hint)
    check_compressed("x", x, side)
    check_layout(name, layout, x.device)


def _check_partitions(partitions: int, dim: int, size: int, what: str) -> None:
    check_int("partitions", partitions, 1, MAX_ROWS)
    check_int("dim", dim, -3, 2)
    if dim not in (-1, 2):
        raise NotImplementedError(f"dim: expected the last dimension, got {dim}")
    if size % partitions:
        raise ValueError(f"partitions: expected a divisor of the {size} {what}, got {partitions}")
