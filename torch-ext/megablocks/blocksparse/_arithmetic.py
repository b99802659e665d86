"""The product and the softmax."""

from __future__ import annotations

import torch
from torch import Tensor

from .._autocast import autocast, autocast_dtype
from .._checks import COMPUTE_DTYPES, check_tensor
from ._block_ops import block_matmul, block_softmax
from ._layout import Cache, Plan, check_block_size, check_compressed, check_layout, index_layout, planned

_MAX_ROW = 2**30  # the softmax counts a row's elements in 32 bits


def matmul(
    x: Tensor,
    sparsity_layout_x: Tensor,
    y: Tensor,
    sparsity_layout_y: Tensor,
    sparsity_layout_output: Tensor,
    sparsity_block_size: int,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> Tensor:
    """The blocks of the batched product `x @ y` that `sparsity_layout_output` names. Follows autocast."""
    check_block_size(sparsity_block_size, triton_block_size)
    check_compressed("x", x, sparsity_block_size, COMPUTE_DTYPES)
    check_compressed("y", y, sparsity_block_size, COMPUTE_DTYPES)
    x, y = autocast(x), autocast(y)
    check_tensor("y", y, dtypes=(x.dtype,), device=x.device)
    shape = _product_shape(sparsity_layout_x, sparsity_layout_y, x.device)
    check_layout("sparsity_layout_output", sparsity_layout_output, x.device, shape)
    layouts = [sparsity_layout_x, sparsity_layout_y, sparsity_layout_output]
    return block_matmul(x, y, *planned(layout_cache, _plan_matmul, layouts, x.shape[0], y.shape[0]))


def build_sparsity_layout_matmul(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """bool [B, R, C]: the blocks of a product that some term reaches."""
    in_x, in_y = _present_in_factors(sparsity_layout_x, sparsity_layout_y)
    return in_x.float() @ in_y.float() > 0


def build_sparsity_layout_matmul_fast(sparsity_layout_x: Tensor, sparsity_layout_y: Tensor) -> Tensor:
    """bool [B, R, C]: where a block row of x and a block column of y both hold a block. No term lies outside it."""
    in_x, in_y = _present_in_factors(sparsity_layout_x, sparsity_layout_y)
    return in_x.any(2, keepdim=True) & in_y.any(1, keepdim=True)


def softmax(
    x: Tensor,
    sparsity_layout: Tensor,
    sparsity_block_size: int,
    flag_fused: bool = True,
    triton_block_size: int | None = None,
    *,
    layout_cache: Cache = None,
) -> Tensor:
    """Along each dense row, over the blocks that are present. `flag_fused` has no effect.

    The result has the dtype of `x`, but at least float32 under autocast.
    """
    check_block_size(sparsity_block_size, triton_block_size)
    check_compressed("x", x, sparsity_block_size, COMPUTE_DTYPES)
    check_layout("sparsity_layout", sparsity_layout, x.device)
    length = sparsity_layout.shape[2] * sparsity_block_size
    if length > _MAX_ROW:
        raise ValueError(f"sparsity_layout: expected rows of at most {_MAX_ROW} elements, got {length}")
    if autocast_dtype(x.device) is not None and x.dtype != torch.float64:
        x = x.float()
    return block_softmax(x, *planned(layout_cache, _plan_softmax, [sparsity_layout], x.shape[0]))


def softmax_fused(x: Tensor, sparsity_layout: Tensor, sparsity_block_size: int, layout_cache: Cache = None) -> Tensor:
    """`softmax`, under its other name in `blksprs`."""
    return softmax(x, sparsity_layout, sparsity_block_size, layout_cache=layout_cache)


def _present_in_factors(layout_x: Tensor, layout_y: Tensor) -> tuple[Tensor, Tensor]:
    _product_shape(layout_x, layout_y, None)
    ids_x, _ = index_layout(layout_x, None, "sparsity_layout_x")
    ids_y, _ = index_layout(layout_y, None, "sparsity_layout_y")
    return ids_x >= 0, ids_y >= 0


def _product_shape(layout_x: Tensor, layout_y: Tensor, device: torch.device | None) -> tuple[int, int, int]:
    check_layout("sparsity_layout_x", layout_x, device)
    batches, rows, inner = layout_x.shape
    check_layout("sparsity_layout_y", layout_y, layout_x.device, (batches, inner, "C"))
    return batches, rows, layout_y.shape[2]


def _plan_matmul(layout_x: Tensor, layout_y: Tensor, layout: Tensor, x_blocks: int, y_blocks: int) -> Plan:
    return (
        *index_layout(layout_x, x_blocks, "sparsity_layout_x"),
        *index_layout(layout_y, y_blocks, "sparsity_layout_y"),
        *index_layout(layout, None, "sparsity_layout_output"),
    )


def _plan_softmax(layout: Tensor, blocks: int) -> Plan:
    """The offsets of the block rows."""
    batches, rows, columns = layout.shape
    starts = torch.arange(batches * rows + 1, dtype=torch.int32, device=layout.device) * columns
    return (torch.searchsorted(index_layout(layout, blocks, "sparsity_layout")[1], starts, out_int32=True),)
