"""Ids, positions and counts in uint16, uint32 and uint64, on which torch itself can do little."""

import pytest
import torch

from megablocks import MoE, blocksparse, dMoE, layers, ops, routing
from tests.failure_modes.inputs import BLOCK, batch
from tests.failure_modes.operations import CALLS, named, parameters
from tests.layers.reference import build

UNSIGNED = pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
# In a narrower dtype, these would be the valid id 1.
HUGE = {torch.uint16: 2**15 + 1, torch.uint32: 2**31 + 2**16 + 1, torch.uint64: 2**63 + 2**32 + 1}

# The docs name these operations' dtypes, or ask for signed ones.
SIGNED_ONLY = named(
    *("gpt_oss", "stk.", "blocksparse.from_stk", "routing.mask_indices_by_tp", "routing.inplace_unique"),
    *("megablocks.cumsum", "megablocks.exclusive", "megablocks.inclusive", "megablocks.sort", "megablocks.argsort"),
    *("ops.sort", "ops.inclusive", "ops.exclusive", "gg_ops.unpermute"),
)
WITH_INTEGERS = [
    name
    for name in CALLS
    if name not in SIGNED_ONLY and not all(batch(1, torch.float32)[x].is_floating_point() for x in parameters(name))
]


def unsigned(tensor, dtype, device):
    """What was negative, and so skipped, becomes huge."""
    if tensor.is_floating_point():
        return tensor.to(device)
    values = [HUGE[dtype] if value < 0 else value for value in tensor.flatten().tolist()]
    return torch.tensor(values, dtype=dtype).view(tensor.shape).to(device)


def assert_equal(actual, expected):
    actual, expected = ([out] if isinstance(out, torch.Tensor) else out for out in (actual, expected))
    assert [out.tolist() for out in actual] == [out.tolist() for out in expected]


@UNSIGNED
@pytest.mark.parametrize("name", [*WITH_INTEGERS, "stk.ops.row_indices"])
def test_the_result_is_that_of_signed_integers(name, device, dtype):
    tensors = [batch(21, torch.bfloat16)[parameter] for parameter in parameters(name)]
    expected = CALLS[name](*(tensor.to(device) for tensor in tensors))
    if name == "blocksparse.matmul":  # whose call combines layouts itself
        blocks, layout = tensors
        layouts = (layout, layout.mT, layout[:, :, :1] & layout[:, None, :, 0])
        blocks, left, right, out = (unsigned(tensor, dtype, device) for tensor in (blocks, *layouts))
        actual = blocksparse.matmul(blocks, left, blocks, right, out, BLOCK)
    else:
        actual = CALLS[name](*(unsigned(tensor, dtype, device) for tensor in tensors))
    assert_equal(actual, expected)


@UNSIGNED
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("cls", [MoE, dMoE])
def test_layers(device, cls, fused, dtype):
    experts = build(cls, device).experts
    if not fused:
        experts.mlp.register_forward_hook(lambda *_: None)
    x, weights, ids = torch.randn(9, 16, device=device), torch.rand(9, 2, device=device), torch.randint(-1, 4, (9, 2))
    expected = experts.forward_once(x, weights, ids.to(device))
    assert_equal(experts.forward_once(x, weights, unsigned(ids, dtype, device)), expected)
    assert_equal(experts.indices_and_bins(unsigned(ids, dtype, device)), experts.indices_and_bins(ids.to(device)))


@UNSIGNED
def test_the_hubs_experts(dtype):
    x, weights, ids = torch.randn(9, 16), torch.rand(9, 2), torch.randint(-1, 4, (9, 2))
    rest = (torch.randn(4, 16, 8), torch.randn(4, 4, 16), None, None)
    expected = layers.forward_once(x, weights, ids, *rest, top_k=2, num_experts=4)
    assert_equal(layers.forward_once(x, weights, unsigned(ids, dtype, "cpu"), *rest, top_k=2, num_experts=4), expected)


@UNSIGNED
def test_replica_tables(device, dtype):
    logits, bias = torch.randn(5, 4, device=device), torch.zeros(4, device=device)
    tables = torch.tensor([[0, 4], [1, 1], [2, 2], [3, 3]]), torch.tensor([2, 1, 1, 1])

    def gate(table, counts):
        settings = (2, 0, 0, False, 0, 1.0, 0, 1, 0, 1, "sigmoid")
        return routing.top2_sum_gate(logits, bias, *settings, to_physical_map=table, logical_count=counts)

    assert_equal(gate(*(unsigned(x, dtype, device) for x in tables)), gate(*(x.to(device) for x in tables)))


def test_the_largest_uint16_is_an_ordinary_value(device):
    counts = ops.histogram(torch.tensor([65535, 1, 65535], dtype=torch.uint16).to(device), 2**16)
    assert counts.nonzero().flatten().tolist() == [1, 65535] and counts[-1] == 2


def test_huge_counts_do_not_wrap_into_valid_ones():
    counts, mlp = torch.tensor([2**64 - 1, 2**63, 2, 1], dtype=torch.uint64), build().experts.mlp
    with pytest.raises(ValueError, match="batch_sizes: expected a sum of at most"):
        CALLS["gg_ops.gmm"](torch.ones(3, 2), torch.ones(4, 2, 2), counts)
    with pytest.raises(ValueError, match="tokens_per_expert: expected a sum of at most"):
        mlp(torch.ones(3, 16), counts)
    ends = torch.tensor([1, 2**64 - 1], dtype=torch.uint64)
    assert ops.replicate(torch.tensor([[5, 7]]), ends, 3).tolist() == [[5, 7, 7]]
