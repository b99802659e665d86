"""A call of every public operation. Each function's parameters name the tensors of `inputs.batch` that it gets."""

import functools
import inspect

import torch

import megablocks
from megablocks import blocksparse, functional, gg_backend, gg_ops, gpt_oss, ops, routing, stk
from megablocks.backend import kernels
from tests.failure_modes.inputs import BLOCK, BLOCK_COLUMNS, CAPACITY, EXPERTS, HEADS, QKV, TOP_K

YARN = (150000.0, 1 / 32, -0.8, 0.1, 1.35)


def into(out, function, *before):
    """For an operation that writes its result to an argument."""
    function(*before, out)
    return out


def copy(tensor):
    """For an operation to write to. It keeps a tangent."""
    with torch.no_grad():
        return tensor.clone()


def matrix(blocks, block_rows, block_columns, block_offsets):
    size = ((block_offsets.shape[0] - 1) * BLOCK, BLOCK_COLUMNS * BLOCK)
    return stk.Matrix(size, blocks, block_rows, block_columns, block_offsets)


def experts_with_a_callable(x, ids, weights, w_up, w_gate, down_bias):
    return functional.moe_experts(
        x, ids, weights, w_up, w_up.mT, w_gate=w_gate, down_bias=down_bias, activation=torch.tanh
    )


def experts_for_inference(x, ids, weights, w_up, w_down, up_bias):
    with torch.no_grad():
        return functional.moe_experts(x, ids, weights, w_up, w_down, up_bias=up_bias)


def sort_into(slot_ids):
    positions = torch.empty_like(slot_ids)
    return megablocks.sort(slot_ids, 3, torch.empty_like(slot_ids), positions), positions


def unique_groups(ids):
    ids = ids.clamp(max=2)
    routing.inplace_unique_group_indices(ids, EXPERTS)
    return ids


def topk(logits):
    ids, scores = logits.new_empty(len(logits), TOP_K, dtype=torch.int32), logits.new_empty(len(logits), TOP_K)
    gpt_oss.f32_topk(logits, ids, scores, logits.shape[0], EXPERTS, TOP_K)
    return ids, scores


def routing_metadata(slot_ids, weights):
    offsets, ranks = slot_ids.new_empty(EXPERTS + 1), torch.empty_like(slot_ids)
    gpt_oss.expert_routing_metadata(slot_ids, weights, offsets, ranks, slot_ids.shape[0], EXPERTS)
    return offsets, ranks


def scatter_slots(residual, slot_ids, weights, offsets, slot_ranks):
    slots, hidden = slot_ids.shape[0], residual.shape[1]
    out = residual.new_zeros(slots, hidden)
    return gpt_oss.f32_scatter(residual, slot_ids, weights, offsets, slot_ranks, out, hidden, slots, TOP_K)


def project_and_cache(residual, w_qkv, qkv_bias, qkv, cache):
    cache, sizes = copy(cache), (*residual.shape, *HEADS, 3, cache.shape[1])
    return gpt_oss.f32_bf16w_matmul_qkv(residual, w_qkv, qkv_bias, copy(qkv), cache, 0, *sizes, *YARN, 0), cache


def attend(qkv, cache, sinks):
    tokens, stride = qkv.shape[0], 2 * cache.shape[1] * HEADS[2]
    out = qkv.new_empty(tokens, HEADS[0], HEADS[2])
    return gpt_oss.f32_sdpa(qkv, 0, cache, 0, sinks, 0, out, 0, 9, stride, tokens, 3, *HEADS)


def linear(function, sized):
    def call(residual, w_qkv, qkv_bias, qkv):
        return function(residual, w_qkv, qkv_bias, copy(qkv), *((*residual.shape, QKV, 0) if sized else ()))

    return call


def updated_bias(selection_bias, counts):
    functional.update_selection_bias(bias := copy(selection_bias), counts, 0.25)
    return bias


# fmt: off
CALLS = {
    "functional.moe_experts": lambda x, ids, weights, w_up, w_down, up_bias, down_bias:
        functional.moe_experts(x, ids, weights, w_up, w_down, up_bias=up_bias, down_bias=down_bias),
    "functional.moe_experts-callable": experts_with_a_callable,
    "functional.moe_experts-inference": experts_for_inference,
    "functional.grouped_experts": lambda rows, counts, weights, w_up, w_down, down_bias:
        functional.grouped_experts(rows, counts, w_up, w_down, row_weights=weights.flatten(), down_bias=down_bias),
    "functional.route": lambda logits: functional.route(logits, TOP_K, normalize=True),
    "functional.route-groups": lambda logits, selection_bias:
        functional.route(logits, 3, scoring="sigmoid", selection_bias=selection_bias, num_groups=3, top_groups=2),
    "functional.route-full": lambda logits, ids: functional.route(logits, TOP_K, mask=ids[:, 0], full=True),
    "functional.balancing_loss": lambda logits, ids: functional.balancing_loss(logits.sigmoid(), ids),
    "functional.sequence_balancing_loss": lambda logits, ids: functional.sequence_balancing_loss(logits.sigmoid(), ids),
    "functional.z_loss": lambda logits, ids: functional.z_loss(logits, mask=ids[:, 0]),
    "functional.attach_loss": lambda x, logits: functional.attach_loss(x, functional.z_loss(logits)),
    "functional.update_selection_bias": updated_bias,

    "gg_ops.gmm": lambda rows, w_down, counts: gg_ops.gmm(rows, w_down, counts),
    "gg_ops.permute": lambda x, sort_keys: gg_ops.permute(x, sort_keys),
    "gg_ops.unpermute": lambda rows, slot_rows, weights: gg_ops.unpermute(rows, slot_rows.T.flatten(), weights),
    "gg_backend.gmm": lambda rows, other_rows, counts: gg_backend.gmm(rows, other_rows, counts, trans_a=True),

    "megablocks.cumsum": lambda ids: megablocks.cumsum(ids, 0),
    "megablocks.exclusive_cumsum": lambda ids: megablocks.exclusive_cumsum(ids, 1, torch.empty_like(ids)),
    "megablocks.inclusive_cumsum": lambda ids: megablocks.inclusive_cumsum(ids, 1, torch.empty_like(ids)),
    "megablocks.histogram": lambda slot_ids: megablocks.histogram(slot_ids, EXPERTS),
    "megablocks.indices": lambda padded_bins: megablocks.indices(padded_bins, 128, 5, 3),
    "megablocks.replicate_forward": lambda per_expert, bins, per_slot:
        megablocks.replicate_forward(per_expert, bins, torch.empty_like(per_slot)),
    "megablocks.replicate_backward": lambda per_slot, bins, per_expert:
        megablocks.replicate_backward(per_slot, bins, torch.empty_like(per_expert)),
    "megablocks.sort": sort_into,
    "megablocks.argsort": lambda slot_ids: megablocks.argsort(slot_ids),

    "ops.sort": lambda slot_ids: ops.sort(slot_ids, 3),
    "ops.histogram": lambda ids: ops.histogram(ids, EXPERTS),
    "ops.inclusive_cumsum": lambda counts: ops.inclusive_cumsum(counts, 0),
    "ops.exclusive_cumsum": lambda slot_ids: ops.exclusive_cumsum(slot_ids, 0),
    "ops.round_up": lambda bins: ops.round_up(bins, 128),
    "ops.repeat": lambda x: ops.repeat(x, (2, 1)),
    "ops.sum": lambda weights: ops.sum(weights, 1),
    "ops.replicate": lambda per_expert, bins: ops.replicate(per_expert, bins, 200),
    "ops.topology": lambda padded_bins: ops.topology(padded_bins, 128, 5, 3),
    "ops.gather": lambda x, indices, bin_ids, bins: ops.gather(x, indices, bin_ids, bins, TOP_K),
    "ops.scatter": lambda rows, indices, bin_ids, weights, bins:
        ops.scatter(rows, indices, bin_ids, weights.flatten(), bins, TOP_K),
    "ops.padded_gather": lambda x, indices, bin_ids, bins, padded_bins:
        ops.padded_gather(x, indices, bin_ids, bins, padded_bins, TOP_K),
    "ops.padded_scatter": lambda padded_rows, indices, bin_ids, weights, bins, padded_bins:
        ops.padded_scatter(padded_rows, indices, bin_ids, weights.flatten(), bins, padded_bins, TOP_K),
    "ops.binned_gather": lambda x, indices, bins: ops.binned_gather(x, indices, bins, CAPACITY, TOP_K),
    "ops.binned_scatter": lambda binned_rows, indices, weights, bins:
        ops.binned_scatter(binned_rows, indices, weights.flatten(), bins, TOP_K),

    "kernels.gather": lambda x, indices, bin_ids, weights, bins:
        kernels.gather(x, indices, bin_ids, weights.flatten(), bins, TOP_K),
    "kernels.scatter": lambda rows, indices, bin_ids, bins: kernels.scatter(rows, indices, bin_ids, None, bins, TOP_K),
    "kernels.scatter_wgrad": lambda rows, x, indices, bin_ids, bins:
        kernels.scatter_wgrad(rows, x, indices, bin_ids, bins, TOP_K),
    "kernels.padded_gather": lambda x, indices, bin_ids, weights, bins, padded_bins:
        kernels.padded_gather(x, indices, bin_ids, weights.flatten(), bins, padded_bins, TOP_K),
    "kernels.padded_scatter": lambda padded_rows, indices, bin_ids, bins, padded_bins:
        kernels.padded_scatter(padded_rows, indices, bin_ids, None, bins, padded_bins, TOP_K),
    "kernels.padded_scatter_wgrad": lambda padded_rows, x, indices, bin_ids, bins, padded_bins:
        kernels.padded_scatter_wgrad(padded_rows, x, indices, bin_ids, bins, padded_bins, TOP_K),
    "kernels.binned_gather": lambda x, indices, weights, bins:
        kernels.binned_gather(x, indices, weights.flatten(), bins, CAPACITY, TOP_K),
    "kernels.binned_scatter": lambda binned_rows, indices, bins:
        kernels.binned_scatter(binned_rows, indices, None, bins, TOP_K),
    "kernels.binned_scatter_wgrad": lambda binned_rows, x, indices, bins:
        kernels.binned_scatter_wgrad(binned_rows, x, indices, bins, TOP_K),

    "stk.ops.sdd": lambda left, right, blocks, block_rows, block_columns, block_offsets:
        stk.ops.sdd(left, right, matrix(blocks.detach(), block_rows, block_columns, block_offsets)).data,
    "stk.ops.dsd": lambda right, blocks, block_rows, block_columns, block_offsets:
        stk.ops.dsd(matrix(blocks, block_rows, block_columns, block_offsets), right.T),
    "stk.ops.dds": lambda left, blocks, block_rows, block_columns, block_offsets:
        stk.ops.dds(left.T, matrix(blocks, block_rows, block_columns, block_offsets)),
    "stk.ops.mul": lambda blocks, block_rows, block_columns, block_offsets:
        stk.ops.mul(*(matrix(data, block_rows, block_columns, block_offsets) for data in (blocks, -blocks))).data,
    "stk.ops.sum": lambda blocks, block_rows, block_columns, block_offsets:
        stk.ops.sum(matrix(blocks, block_rows, block_columns, block_offsets)),
    "stk.ops.ones_like": lambda blocks, block_rows, block_columns, block_offsets:
        stk.ops.ones_like(matrix(blocks, block_rows, block_columns, block_offsets)).data,
    "stk.ops.to_dense": lambda blocks, block_rows, block_columns, block_offsets:
        stk.ops.to_dense(matrix(blocks, block_rows, block_columns, block_offsets)),
    "stk.ops.to_sparse": lambda dense: stk.ops.to_sparse(dense[0], BLOCK).data,
    "stk.ops.row_indices": lambda block_offsets, block_columns:
        stk.ops.row_indices(None, None, block_offsets, block_columns),

    "blocksparse.build_sparsity_layout": lambda dense: blocksparse.build_sparsity_layout(dense, BLOCK),
    "blocksparse.build_sparsity_layout_matmul": lambda layout:
        blocksparse.build_sparsity_layout_matmul(layout, layout.mT),
    "blocksparse.build_sparsity_layout_matmul_fast": lambda layout:
        blocksparse.build_sparsity_layout_matmul_fast(layout, layout.mT),
    "blocksparse.to_sparse": lambda dense, layout: blocksparse.to_sparse(dense, layout, BLOCK),
    "blocksparse.to_dense": lambda blocks, layout: blocksparse.to_dense(blocks, layout, BLOCK),
    "blocksparse.to_stk": lambda blocks, layout: stk.ops.to_dense(blocksparse.to_stk(blocks, layout, BLOCK)),
    "blocksparse.from_stk": lambda blocks, block_rows, block_columns, block_offsets:
        blocksparse.from_stk(matrix(blocks, block_rows, block_columns, block_offsets)),
    "blocksparse.matmul": lambda blocks, layout:
        blocksparse.matmul(blocks, layout, blocks, layout.mT, layout[:, :, :1] & layout[:, None, :, 0], BLOCK),
    "blocksparse.softmax": lambda blocks, layout: blocksparse.softmax(blocks, layout, BLOCK),
    "blocksparse.softmax_fused": lambda blocks, layout: blocksparse.softmax_fused(blocks, layout, BLOCK),
    "blocksparse.transpose": lambda blocks, layout: blocksparse.transpose(blocks, layout, BLOCK),
    "blocksparse.split": lambda blocks, layout: blocksparse.split(blocks, layout, 2, 2, BLOCK),
    "blocksparse.merge": lambda blocks, layout: blocksparse.merge(blocks, layout, 1, 2, BLOCK),
    "blocksparse.repeat": lambda blocks, layout: blocksparse.repeat(blocks, layout, (2, 1, 2), BLOCK),
    "blocksparse.repeat_interleave": lambda blocks, layout: blocksparse.repeat_interleave(blocks, layout, 3, BLOCK),

    "routing.aux_fi": lambda ids: routing.aux_fi(ids, EXPERTS, TOP_K),
    "routing.group_count": lambda ids: routing.group_count(ids, EXPERTS),
    "routing.mask_indices_by_tp": lambda ids: routing.mask_indices_by_tp(ids, EXPERTS, 2, 1, 2),
    "routing.normalize_weight": lambda weights: routing.normalize_weight(weights),
    "routing.inplace_unique_group_indices": unique_groups,
    "routing.topk_gate": lambda logits: routing.topk_gate(logits, TOP_K),
    "routing.topk_sum_and_topk_group_idx": lambda logits:
        routing.topk_sum_and_topk_group_idx(logits.unflatten(1, (3, 2)), 2, 2),
    "routing.top2_sum_gate": lambda logits, selection_bias:
        routing.top2_sum_gate(logits, selection_bias, 2, 2, 3, True, 1, 2.5, 0, 1, 0, 1, "sigmoid"),
    "routing.get_fused_mapping": lambda ids: routing.get_fused_mapping(ids, EXPERTS, 0, 16, True)[:7],
    "routing.expand_to_fused": lambda x, slot_rows, row_experts: routing.expand_to_fused(x, slot_rows, row_experts),
    "routing.expand_to_fused_with_sf": lambda x, weights, slot_rows, row_experts:
        routing.expand_to_fused_with_sf((x, weights[:, :1]), 128, slot_rows, row_experts),
    "routing.reduce_fused": lambda rows, weights, slot_rows: routing.reduce_fused(rows, weights, slot_rows),
    "routing.moe_sum": lambda slots, x: into(torch.empty_like(x), routing.moe_sum, slots),

    "gpt_oss.bf16_f32_embeddings": lambda token_ids, w_qkv, qkv:
        gpt_oss.bf16_f32_embeddings(token_ids, w_qkv, torch.empty_like(qkv), 0),
    "gpt_oss.f32_bf16w_rmsnorm": lambda residual, gain:
        gpt_oss.f32_bf16w_rmsnorm(residual, gain, torch.empty_like(residual), 1e-5),
    "gpt_oss.f32_bf16w_matmul": linear(gpt_oss.f32_bf16w_matmul, sized=True),
    "gpt_oss.f32_bf16w_matmul_add": linear(gpt_oss.f32_bf16w_matmul_add, sized=True),
    "gpt_oss.f32_bf16w_dense_matmul_qkv": linear(gpt_oss.f32_bf16w_dense_matmul_qkv, sized=False),
    "gpt_oss.f32_bf16w_dense_matmul_attn_output": linear(gpt_oss.f32_bf16w_dense_matmul_attn_output, sized=False),
    "gpt_oss.f32_bf16w_dense_matmul_mlp_gate": linear(gpt_oss.f32_bf16w_dense_matmul_mlp_gate, sized=False),
    "gpt_oss.f32_rope": lambda qkv: gpt_oss.f32_rope(copy(qkv), *YARN, qkv.shape[0], *HEADS, 3, 0),
    "gpt_oss.f32_bf16w_matmul_qkv": project_and_cache,
    "gpt_oss.f32_sdpa": attend,
    "gpt_oss.f32_topk": topk,
    "gpt_oss.expert_routing_metadata": routing_metadata,
    "gpt_oss.f32_scatter": scatter_slots,
}
# fmt: on


def named(*patterns):
    return [name for name in CALLS if name.startswith(patterns)]


# Their result's size is data, so the host has to read it.
WAITING = named("ops.padded_gather", "kernels.padded_gather", "stk.ops.to_sparse", "blocksparse.")
# A few lines of PyTorch, with no operator of ours.
PLAIN_TORCH = [
    *("ops.repeat", "ops.sum", "blocksparse.build_sparsity_layout", "blocksparse.from_stk"),
    *(name for name in named("functional.") if name.endswith(("_loss", "_bias"))),
    *named("stk.ops.mul", "stk.ops.sum", "stk.ops.ones_like", "stk.ops.to_", "stk.ops.row_indices"),
]
FOLLOWING_AUTOCAST = named(
    *("functional.moe_experts", "functional.grouped_experts", "gg_ops.gmm", "gg_backend"),
    *("ops.gather", "ops.scatter", "ops.padded", "ops.binned"),
    *("blocksparse.matmul", "stk.ops.sdd", "stk.ops.dsd", "stk.ops.dds"),
)


@functools.cache
def parameters(name):
    return list(inspect.signature(CALLS[name]).parameters)
