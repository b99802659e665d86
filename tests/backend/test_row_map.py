import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks._checks import COMPUTE_DTYPES, INTEGER_DTYPES
from megablocks.backend import dispatch
from tests.checks import dirty_memory

# (T, K), around where the CUDA sort goes from one block to several, and from one launch to two.
SIZES = [(0, 2), (3, 0), (1, 1), (256, 8), (2049, 1), (19, 300), (7, 1100), (4096, 8), (10923, 3), (24571, 3)]


def check_row_map(ids, weights, experts):
    dirty_memory(ids.device)
    results = dispatch.implementation("row_map", ids.device).row_map(ids, weights, experts)
    offsets, row_tokens, row_weights, slot_rows = (result.cpu().numpy() for result in results)
    assert row_weights.dtype == (numpy.float64 if weights.dtype == torch.float64 else numpy.float32)
    flat = ids.cpu().long().flatten().numpy()
    kept = numpy.flatnonzero((flat >= 0) & (flat < experts))
    slots = kept[numpy.argsort(flat[kept], kind="stable")]
    spare = (0, flat.size - slots.size)
    expected_rows = numpy.full(flat.size, -1)
    expected_rows[slots] = numpy.arange(slots.size)
    assert numpy.array_equal(offsets, numpy.pad(numpy.bincount(flat[kept], minlength=experts).cumsum(), (1, 0)))
    assert numpy.array_equal(slot_rows, expected_rows.reshape(ids.shape))
    assert numpy.array_equal(row_tokens, numpy.pad(slots // max(ids.shape[1], 1), spare))
    assert numpy.array_equal(row_weights, numpy.pad(weights.cpu().double().flatten().numpy()[slots], spare))


@pytest.mark.parametrize("experts", [1, 8, 128, 510, 511, 512, 2**15])
@pytest.mark.parametrize("tokens, top_k", SIZES)
def test_sizes(device, tokens, top_k, experts):
    ids = torch.randint(-1, experts + 2, (tokens, top_k), device=device)
    check_row_map(ids, torch.randn(tokens, top_k, device=device), experts)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [64, 2000])
def test_millions_of_slots(experts):
    ids = torch.randint(experts, (300_001, 7), device="cuda", dtype=torch.int32)
    check_row_map(ids, torch.randn(ids.shape, device="cuda"), experts)


@pytest.mark.parametrize("value", [0, 5, 6, -1, 2**32 + 1])
def test_one_id_everywhere(device, value):
    check_row_map(torch.full((1, 1), value, device=device).expand(3000, 2), torch.randn(3000, 2, device=device), 6)


@given(
    st.integers(1, 2000),
    st.integers(1, 9),
    st.integers(1, 300),
    st.sampled_from(INTEGER_DTYPES),
    st.sampled_from(COMPUTE_DTYPES),
)
def test_any_dtype_and_strides(device, tokens, top_k, experts, id_dtype, weight_dtype):
    ids = torch.randint(-2, experts + 2, (top_k, tokens), device=device).to(id_dtype).T
    weights = torch.randn(tokens, 2 * top_k + 1, device=device, dtype=weight_dtype)[:, 1::2]
    check_row_map(ids, weights, experts)


@pytest.mark.parametrize("columns", [0, 7, 64])
@pytest.mark.parametrize("used", [0, 5, 9000])
def test_clear_spare_rows(device, columns, used):
    rows = torch.ones(9000, columns, device=device, dtype=torch.bfloat16)
    rows[used:] = torch.nan
    offsets = torch.tensor([0, 0, used], device=device, dtype=torch.int32)
    dispatch.implementation("row_map", device).clear_spare_rows(rows, offsets)
    assert (rows[:used] == 1).all() and (rows[used:] == 0).all()
