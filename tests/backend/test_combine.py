import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks._checks import COMPUTE_DTYPES
from megablocks.backend import dispatch
from tests.checks import assert_rows_close, dirty_memory


def some_slot_rows(tokens, top_k, device):
    """A permutation with a fifth of the slots skipped, and a mask of the rows that no slot has."""
    slot_rows = torch.randperm(tokens * top_k, device=device).int().view(tokens, top_k)
    skipped = torch.rand(tokens, top_k, device=device) < 0.2
    spare = torch.zeros(tokens * top_k, dtype=torch.bool, device=device)
    spare[slot_rows[skipped]] = True
    return slot_rows.masked_fill(skipped, -1), spare


def check_combine(rows, top_k, weight_dtype):
    device = rows.device
    slot_rows, spare = some_slot_rows(len(rows) // top_k, top_k, device)
    rows[spare] = torch.nan
    terms, weights = rows.double()[slot_rows], None
    if weight_dtype is not None:
        weights = torch.randn(slot_rows.T.shape, device=device, dtype=weight_dtype).T.masked_fill(
            slot_rows < 0, torch.nan
        )
        terms = terms * weights[..., None]
    dirty_memory(device)
    out = dispatch.implementation("combine", device).combine(rows, slot_rows, weights)
    assert out.dtype == rows.dtype
    assert_rows_close(out, terms.masked_fill(slot_rows[..., None] < 0, 0).sum(1))


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("top_k, hidden", [(1, 8), (2, 1025), (4, 2880), (8, 1536), (8, 72), (19, 264)])
def test_combine(device, dtype, top_k, hidden):
    check_combine(torch.randn(13 * top_k, hidden, device=device, dtype=dtype), top_k, dtype)


@pytest.mark.parametrize("dtype, hidden, weighted", [(torch.float16, 264, True), (torch.float32, 35, False)])
def test_every_backend(kernel_device, dtype, hidden, weighted):
    check_combine(torch.randn(13 * 3, hidden, device=kernel_device, dtype=dtype), 3, dtype if weighted else None)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 40), st.integers(0, 2), st.data())
def test_combine_of_any_view(device, tokens, top_k, eighths, view, data):
    dtype, weight_dtype = (
        data.draw(st.sampled_from(COMPUTE_DTYPES)),
        data.draw(st.sampled_from((None, *COMPUTE_DTYPES))),
    )
    base = torch.randn(tokens * top_k, 16 * eighths, device=device, dtype=dtype)
    check_combine((base[:, : 8 * eighths], base[:, 1 : 8 * eighths + 1], base[:, ::2])[view], top_k, weight_dtype)


@pytest.mark.parametrize("tokens, top_k, hidden", [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_nothing_to_combine(device, tokens, top_k, hidden):
    rows = torch.ones(tokens * top_k, hidden, device=device)
    out = dispatch.implementation("combine", device).combine(rows, some_slot_rows(tokens, top_k, device)[0], None)
    assert torch.equal(out, torch.zeros(tokens, hidden, device=device))


def test_combine_rounds_once(device):
    rows = torch.tensor([256.0] + [1.0] * 8, device=device, dtype=torch.bfloat16)[:, None].repeat(1, 8)
    slot_rows = torch.arange(9, device=device, dtype=torch.int32)[None]
    assert (dispatch.implementation("combine", device).combine(rows, slot_rows, None) == 264).all()


@pytest.mark.large
def test_offsets_past_32_bits():
    rows = torch.randn(66_000 * 8, 4096, device="cuda", dtype=torch.bfloat16)
    slot_rows = torch.arange(len(rows), device="cuda", dtype=torch.int32).view(-1, 8)
    out = dispatch.implementation("combine", rows.device).combine(rows, slot_rows, None)
    assert_rows_close(out[-4:], rows[-32:].view(4, 8, -1).double().sum(1))
    offsets = torch.tensor([0, len(rows) - 300, len(rows)], device="cuda", dtype=torch.int32)
    sums = dispatch.implementation("group_sums", rows.device).group_sums(rows, offsets)
    assert_rows_close(sums[1], rows[-300:].double().sum(0))


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("columns", [1, 6, 23, 56, 131])
def test_slot_sums(device, dtype, columns):
    slot_rows, spare = some_slot_rows(70, 6, device)
    partials = torch.rand(420, columns, device=device, dtype=torch.promote_types(dtype, torch.float32))
    partials[spare] = torch.nan
    out = dispatch.implementation("combine", device).slot_sums(partials, slot_rows, dtype)
    assert out.dtype == dtype
    assert_rows_close(out, partials.double().sum(1)[slot_rows].masked_fill(slot_rows < 0, 0))


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES)
@pytest.mark.parametrize("id_dtype", [torch.int64, torch.int8])
def test_slot_sums_add_an_entry_for_each_kept_slots_expert(device, dtype, id_dtype):
    slot_rows, _ = some_slot_rows(70, 6, device)
    partials = torch.rand(420, 23, device=device, dtype=torch.promote_types(dtype, torch.float32)) / 23
    by_expert, ids = torch.rand(70, 11, device=device, dtype=dtype), torch.randint(11, (6, 70), device=device).T
    expected = partials.double().sum(1)[slot_rows] + by_expert.double()[torch.arange(70, device=device)[:, None], ids]
    addends = by_expert, ids.to(id_dtype).masked_fill_(slot_rows < 0, -100)
    out = dispatch.implementation("combine", device).slot_sums(partials, slot_rows, dtype, addends)
    assert_rows_close(out, expected.masked_fill(slot_rows < 0, 0))
