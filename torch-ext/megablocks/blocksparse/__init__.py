"""Operations on batches of block-sparse matrices, in the compressed format of the `blksprs` package.

A dense tensor [B, R * b, C * b] has a layout [B, R, C] of zeros and ones. Its compressed tensor [n, b, b] holds the
blocks at the ones, in the layout's row-major order.

A call waits for the device to check each layout, unless it finds the layout in `layout_cache`: a dict that starts
empty and that the calls fill. `triton_block_size` is accepted and has no effect.
"""

from ._arithmetic import build_sparsity_layout_matmul, build_sparsity_layout_matmul_fast, matmul, softmax, softmax_fused
from ._conversions import build_sparsity_layout, from_stk, to_dense, to_sparse, to_stk
from ._moves import merge, repeat, repeat_interleave, split, transpose

__all__ = [
    "build_sparsity_layout",
    "build_sparsity_layout_matmul",
    "build_sparsity_layout_matmul_fast",
    "from_stk",
    "matmul",
    "merge",
    "repeat",
    "repeat_interleave",
    "softmax",
    "softmax_fused",
    "split",
    "to_dense",
    "to_sparse",
    "to_stk",
    "transpose",
]
