"""One batch with everything that the operations take, made in plain PyTorch on the CPU.

Its routing is awkward on purpose: one expert is idle, some slots are skipped, and one token has no expert at all.
"""

import functools

import torch

EXPERTS, TOP_K, IDLE_EXPERT = 6, 4, 2
BLOCK, BLOCK_COLUMNS = 16, 4
CAPACITY = 24
HEADS = (4, 2, 16)  # query heads, key and value heads, and their size
QKV = (HEADS[0] + 2 * HEADS[1]) * HEADS[2]

ALIGNED, AWKWARD = (128, 64), (75, 50)  # (hidden, features)


@functools.cache
def batch(tokens, dtype, sizes=ALIGNED, seed=0):
    """Tensors by name. Their shapes do not depend on the seed."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        routing = _routing(tokens)
        return {
            **routing,
            **_experts(tokens, int(routing["padded_bins"][-1]), dtype, *sizes),
            **_blocks(-(-tokens // 8), dtype, sizes[0]),
            **_transformer(tokens, sizes[0]),
        }


def _routing(tokens):
    logits = torch.randn(tokens, EXPERTS)
    ids = logits.index_fill(1, torch.tensor(IDLE_EXPERT), -torch.inf).topk(TOP_K).indices
    ids[1::5, 1], ids[2::7, 3], ids[3:4] = -1, EXPERTS, -1
    sort_keys = torch.where(ids < 0, EXPERTS, ids)
    bin_ids, indices = sort_keys.flatten().sort(stable=True)
    counts = bin_ids.bincount(minlength=EXPERTS)[:EXPERTS]
    kept, rows = bin_ids < EXPERTS, indices.argsort()
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)])
    int32 = {
        "indices": indices,
        "bin_ids": bin_ids,
        "bins": offsets[1:],
        "offsets": offsets,
        "padded_bins": ((counts + 127) // 128 * 128).cumsum(0),
        "slot_ids": ids.flatten(),
        "slot_rows": torch.where(kept[rows], rows, -1).view(tokens, TOP_K),
        "slot_ranks": torch.where(kept, torch.arange(len(rows)) - offsets[bin_ids], -1)[rows],
        "row_experts": torch.where(kept, bin_ids, -1),
    }
    return {
        "logits": logits,
        "selection_bias": torch.randn(EXPERTS),
        "ids": ids,
        "sort_keys": sort_keys,
        "weights": torch.rand(tokens, TOP_K) + 0.5,
        "counts": counts,
        **{name: tensor.int() for name, tensor in int32.items()},
    }


def _experts(tokens, padded_rows, dtype, hidden, features):
    tensors = {
        "x": torch.randn(tokens, hidden),
        "rows": torch.randn(tokens * TOP_K, hidden),
        "other_rows": torch.randn(tokens * TOP_K, features),
        "slots": torch.randn(tokens, TOP_K, hidden),
        "padded_rows": torch.randn(padded_rows, hidden),
        "binned_rows": torch.randn(EXPERTS, CAPACITY, hidden),
        "per_expert": torch.randn(3, EXPERTS),
        "per_slot": torch.randn(3, tokens * TOP_K),
        "w_up": torch.randn(EXPERTS, 2 * features, hidden) / hidden**0.5,
        "w_gate": torch.randn(EXPERTS, 2 * features, hidden) / hidden**0.5,
        "w_down": torch.randn(EXPERTS, hidden, features) / features**0.5,
        "up_bias": torch.randn(EXPERTS, 2 * features),
        "down_bias": torch.randn(EXPERTS, hidden),
    }
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def _blocks(block_rows, dtype, hidden):
    """Two blocks in each block row. The last block column is empty."""
    columns = torch.rand(block_rows, BLOCK_COLUMNS - 1).topk(2).indices.sort().values
    rows, width = block_rows * BLOCK, BLOCK_COLUMNS * BLOCK
    return {
        "blocks": torch.randn(2 * block_rows, BLOCK, BLOCK).to(dtype),
        "block_rows": torch.arange(block_rows).repeat_interleave(2).short(),
        "block_columns": columns.flatten().short(),
        "block_offsets": 2 * torch.arange(block_rows + 1).int(),
        "layout": torch.zeros(1, block_rows, BLOCK_COLUMNS, dtype=torch.bool).scatter(2, columns[None], True),
        "dense": torch.randn(1, rows, width).to(dtype),
        "left": (torch.randn(rows, hidden) / hidden**0.5).to(dtype),
        "right": torch.randn(hidden, width).to(dtype),
    }


def _transformer(tokens, hidden):
    return {
        "residual": torch.randn(tokens, hidden),
        "qkv": torch.randn(tokens, QKV) / 2,
        "cache": torch.randn(HEADS[1], tokens + 3, 2, HEADS[2]) / 2,
        "token_ids": torch.randint(hidden, (tokens,)),
        "w_qkv": (torch.randn(hidden, QKV) / hidden**0.5).bfloat16(),
        "qkv_bias": torch.randn(QKV).bfloat16(),
        "gain": torch.randn(hidden).bfloat16(),
        "sinks": torch.randn(HEADS[0]).bfloat16(),
    }
