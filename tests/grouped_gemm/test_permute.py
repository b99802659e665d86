"""`permute` and `unpermute`, against indexing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.grouped_gemm import ops
from tests.checks import assert_rows_close


def through_ours(x, ids, probs, scales, kept):
    rows, row_id_map = ops.permute(x, ids, kept)
    return rows, row_id_map, ops.unpermute(rows * scales, row_id_map, probs)


def check(device, tokens, top_k, hidden, dropped, function=through_ours):
    ids, kept = torch.randint(5, (tokens, top_k)), max(tokens * top_k - dropped, min(tokens, 1))
    x, grad = torch.randn(2, tokens, hidden, dtype=torch.float64)
    wide = [each.requires_grad_() for each in (x, 1 + torch.rand(tokens, top_k).double())]
    scales = 1 + torch.rand(kept, hidden).double()
    slots = sorted(range(ids.numel()), key=ids.flatten().tolist().__getitem__)[:kept]
    places = torch.tensor(slots, dtype=torch.long)
    rows = x[places // top_k]
    out = torch.zeros_like(x).index_add(0, places // top_k, rows * scales * wide[1].flatten()[places, None])
    row_id_map = [-1] * ids.numel()
    for row, slot in enumerate(slots):
        row_id_map[slot % top_k * tokens + slot // top_k] = row

    narrow = [each.detach().float().to(device).requires_grad_() for each in wide]
    actual = function(narrow[0], ids.to(device), narrow[1], scales.float().to(device), kept)
    assert torch.equal(actual[0].cpu(), rows.float())
    assert actual[1].tolist() == row_id_map and actual[1].dtype == torch.int32
    assert_rows_close(actual[2], out)
    found, expected = torch.autograd.grad(actual[2], narrow, grad.to(actual[2])), torch.autograd.grad(out, wide, grad)
    assert_rows_close(found[0], expected[0])
    assert_rows_close(found[1].flatten(), expected[1].flatten())


@given(tokens=st.integers(0, 40), top_k=st.integers(1, 4), hidden=st.integers(3, 70), dropped=st.integers(0, 9))
def test_values_and_gradients(device, tokens, top_k, hidden, dropped):
    check(device, tokens, top_k, hidden, dropped)


def test_in_the_kernels(kernel_device):
    check(kernel_device, 9, 2, 24, 3)


def test_compiled(device):
    check(device, 9, 2, 24, 3, torch.compile(through_ours, backend="aot_eager", fullgraph=True))


def test_one_choice_without_probabilities(device):
    x = torch.randn(11, 8).to(device, torch.bfloat16)
    assert torch.equal(ops.unpermute(*ops.permute(x, torch.randint(3, (11,), dtype=torch.int32).to(device), -1)), x)


X, IDS, MAP = torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.long), torch.arange(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (ops.permute, (X[0], IDS), "input_act"),
        (ops.permute, (X, IDS[:2]), "indices"),
        (ops.permute, (X, IDS.float()), "indices"),
        (ops.permute, (X, IDS, 7), "num_out_tokens"),
        (ops.unpermute, (X, MAP.long()), "row_id_map"),
        (ops.unpermute, (X, MAP + 1), "row_id_map"),
        (ops.unpermute, (X, MAP, torch.ones(3, 2)), "row_id_map"),
        (ops.unpermute, (X, MAP, torch.ones(3)), "probs"),
    ],
)
def test_bad_input(function, arguments, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        function(*arguments)
