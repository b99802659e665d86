"""What a selective-checkpointing policy should save of ours."""

from __future__ import annotations

from typing import Any

from .blocksparse._block_ops import block_matmul
from .functional._expert_ops import experts
from .grouped_gemm._gmm import grouped_product
from .stk._product_ops import dsd, sdd

__all__ = ["ops_to_save"]


def ops_to_save() -> list[Any]:
    """The operators that multiply matrices in a training step's forward pass. The others are cheap to run again.

    `torch.utils.checkpoint.create_selective_checkpoint_contexts` takes the list as it is.
    """
    return [experts, grouped_product, sdd, dsd, block_matmul]
