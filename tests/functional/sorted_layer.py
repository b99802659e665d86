"""Random arguments for `grouped_experts`, and its formula: each row is a token that has one slot."""

import torch

from tests.functional.experts_layer import formula, make_layer

COUNTS = [40, 0, 131, 7]


def sorted_layer(device, counts=COUNTS, spare=5, weighted=True, dtype=torch.float16, **options):
    """The spare rows are NaN."""
    used = sum(counts)
    layer = make_layer(device, used + spare, experts=len(counts), top_k=1, dtype=dtype, **options)
    rows, weights, _ = layer.pop("x"), layer.pop("expert_weights")[:, 0], layer.pop("expert_ids")
    rows[used:] = weights[used:] = torch.nan
    layer.update(rows=rows, counts=torch.tensor(counts, device=device))
    return {**layer, "row_weights": weights} if weighted else layer


def sorted_formula(rows, counts, row_weights=None, **layer):
    ids = torch.bucketize(torch.arange(len(rows)), counts.cpu().long().cumsum(0), right=True).to(rows.device)
    weights = rows.new_ones(len(rows)) if row_weights is None else row_weights
    return formula(rows, ids[:, None], weights[:, None], **layer)
