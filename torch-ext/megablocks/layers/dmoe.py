"""The dropless MoE layer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops, stk
from .._checks import check_tensor
from . import dmlp_registry, mlp, moe, mpu, router
from .arguments import Arguments

__all__ = ["ParallelDroplessMLP", "dMoE", "promote_scalar"]


class dMoE(moe.MoE):
    """`MoE` without a capacity: every token reaches all the experts that it chose."""

    def _init_experts_mlp(self, args: Arguments) -> nn.Module:
        return ParallelDroplessMLP(args)


class ParallelDroplessMLP(moe.ParallelMLP):
    """`dMoE`'s experts, on one rank or spread over a group.

    `mlp_impl` matters only when `self.mlp` has to be called: it says whether that takes a topology or counts.
    """

    sparse_forward_once = grouped_forward_once = moe.ParallelMLP.forward_once
    _unfused_methods = ("permute_and_compute", "grouped_permute_and_compute", "sparse_permute_and_compute")
    _counting_methods = ("forward_fn", "forward_once", "grouped_forward_once", "sparse_forward_once")

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.hidden_size, self.ffn_hidden_size = args.hidden_size, mpu.features_per_rank(args)
        self.blocking = mlp._BLOCK
        self._block_columns = -(-self.ffn_hidden_size // self.blocking)  # of one expert
        self.transpose_sort_end_bit = max((int(self.num_experts * self._block_columns) - 1).bit_length(), 1)

    def forward_once(self, x: Tensor, expert_weights: Tensor, top_experts: Tensor) -> tuple[Tensor, Tensor]:
        once = self.sparse_forward_once if self.args.mlp_impl == "sparse" else self.grouped_forward_once
        return once(x, expert_weights, top_experts)

    def permute_and_compute(
        self,
        x: Tensor,
        tokens_per_expert: Tensor,
        indices: Tensor,
        bin_ids: Tensor,
        expert_weights: Tensor | None,
        bins: Tensor,
        expert_capacity: int,
        top_k: int,
    ) -> Tensor:
        compute = (
            self.sparse_permute_and_compute if self.args.mlp_impl == "sparse" else self.grouped_permute_and_compute
        )
        return compute(x, tokens_per_expert, indices, bin_ids, expert_weights, bins, expert_capacity, top_k)

    def grouped_permute_and_compute(
        self,
        x: Tensor,
        tokens_per_expert: Tensor,
        indices: Tensor,
        bin_ids: Tensor,
        expert_weights: Tensor | None,
        bins: Tensor,
        expert_capacity: int,
        top_k: int,
    ) -> Tensor:
        """Gather, `self.mlp(rows, tokens_per_expert)`, scatter. The capacity is ignored."""
        rows = ops.gather(router._token_matrix(x, self.args), indices, bin_ids, bins, top_k)
        return ops.scatter(self.mlp(rows, tokens_per_expert), indices, bin_ids, expert_weights, bins, top_k)

    def sparse_permute_and_compute(
        self,
        x: Tensor,
        tokens_per_expert: Tensor,
        indices: Tensor,
        bin_ids: Tensor,
        expert_weights: Tensor | None,
        bins: Tensor,
        expert_capacity: int,
        top_k: int,
    ) -> Tensor:
        """Padded gather, `self.mlp(rows, topology)`, padded scatter. The capacity is ignored."""
        padded_bins = self._padded_bins(tokens_per_expert)
        rows = ops.padded_gather(router._token_matrix(x, self.args), indices, bin_ids, bins, padded_bins, top_k)
        rows = self.mlp(rows, self.topology(rows, padded_bins))
        return ops.padded_scatter(rows, indices, bin_ids, expert_weights, bins, padded_bins, top_k)

    def indices_and_padded_bins(self, top_experts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """`(indices, bin_ids, bins, padded_bins, tokens_per_expert)`."""
        indices, bin_ids, bins, tokens_per_expert = self.indices_and_bins(top_experts)
        return indices, bin_ids, bins, self._padded_bins(tokens_per_expert), tokens_per_expert

    def topology(self, x: Tensor, padded_bins: Tensor) -> stk.Matrix:
        """The blocks where the padded rows `x` meet their own expert's features, which are padded to whole blocks."""
        check_tensor("x", x, shape=("P", "H"))
        if x.shape[0] % self.blocking:
            raise ValueError(f"x: expected a multiple of {self.blocking} rows, got {x.shape[0]}")
        rows, columns = x.shape[0] // self.blocking, self._block_columns
        size = (x.shape[0], self._local_experts * columns * self.blocking)
        data = torch.empty(rows * columns, self.blocking, self.blocking, dtype=x.dtype, device="meta")
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=x.device) * columns
        column_indices = ops.topology(padded_bins, self.blocking, rows, columns)
        row_indices = stk.ops.row_indices(size, data, offsets, column_indices)
        return stk.Matrix(size, data, row_indices, column_indices, offsets)

    def sparse_transpose(
        self, size: Sequence[int], row_indices: Tensor, column_indices: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A matrix's `(column_indices_t, offsets_t, block_offsets_t)`."""
        return stk._topology.transpose(row_indices, column_indices, size[1] // self.blocking)

    def _padded_bins(self, tokens_per_expert: Tensor) -> Tensor:
        return promote_scalar(ops.inclusive_cumsum(ops.round_up(tokens_per_expert, self.blocking), 0))

    def _init_mlp(self, args: Arguments) -> nn.Module:
        return dmlp_registry.get(args)

    def _capacity(self, tokens: int) -> int:
        return 0

    def _has_capacity(self) -> bool:
        return False


def promote_scalar(x: Tensor) -> Tensor:
    return x.view(1) if x.dim() == 0 else x
