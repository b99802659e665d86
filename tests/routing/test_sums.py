import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks import routing
from tests.checks import assert_rows_close, dirty_memory

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
FLOAT8 = torch.float8_e4m3fn


def check_moe_sum(x, out):
    expected = torch.zeros(out.shape, device=x.device)
    for k in range(x.shape[1]):
        expected += x[:, k].float()
    assert routing.moe_sum(x, out) is None
    assert torch.equal(out, expected.to(out.dtype))


@pytest.mark.parametrize("dtype, out_dtype", [*zip(FLOATS, FLOATS), FLOATS[1:], FLOATS[::-2]])
@pytest.mark.parametrize(
    "shape", [(0, 2, 8), (3, 0, 8), (3, 2, 0), (1, 1, 1), (33, 4, 2880), (9, 8, 72), (5, 19, 1025)]
)
def test_moe_sum_is_exact(device, shape, dtype, out_dtype):
    out = torch.full(shape[::2], torch.nan, device=device, dtype=out_dtype)
    check_moe_sum(torch.randn(shape, device=device, dtype=dtype), out)


@given(st.permutations(range(3)), st.booleans(), st.integers(0, 8), st.sampled_from(FLOATS))
def test_moe_sum_honours_strides(device, order, transposed, start, dtype):
    x = torch.randn(24, 24, 24, device=device, dtype=dtype).permute(order)[:11, 1::4, start : start + 16]
    base = torch.full((32, 32), torch.nan, device=device, dtype=dtype)
    check_moe_sum(x, (base.T if transposed else base)[:11, 8:24])
    assert base.isnan().sum() == 32 * 32 - 11 * 16


def test_moe_sum_over_its_input(kernel_device):
    x = torch.randn(3000, 4, 64, device=kernel_device)
    check_moe_sum(x, x.view(-1, 64)[-3000:])


def some_rows(tokens, top_k, hidden, device, dtype):
    """Rows and weights with NaN wherever a slot is skipped, and the float64 terms of the sum."""
    positions = torch.randperm(tokens * top_k + 3, device=device)[3:].view(tokens, top_k)
    rows, weights = torch.randn(tokens * top_k + 3, hidden, device=device), torch.randn(tokens, top_k, device=device)
    skipped = torch.rand(tokens, top_k, device=device) < 0.2
    rows[positions[skipped]], weights[skipped] = torch.nan, torch.nan
    rows = rows.to(dtype)
    terms = rows.double()[positions].masked_fill(skipped[..., None], 0)
    dirty_memory(device)
    return rows, weights, positions.masked_fill(skipped, -1), terms


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens, top_k, hidden", [(0, 2, 8), (3, 0, 8), (33, 6, 264), (7, 2, 1025), (5, 9, 256)])
def test_reduce_fused(device, tokens, top_k, hidden, dtype):
    rows, weights, positions, terms = some_rows(tokens, top_k, hidden, device, dtype)
    assert_rows_close(routing.reduce_fused(rows, None, positions.int()), terms.sum(1))
    factors, out = torch.rand(2 * len(rows), device=device)[::2], rows.new_full((hidden, tokens), torch.nan).T
    terms = terms * weights.nan_to_num()[..., None]
    assert_rows_close(routing.reduce_fused(rows, weights, positions), terms.sum(1))
    assert routing.reduce_fused((rows, factors), weights, positions, out=out) is out
    assert_rows_close(out, (terms * factors[positions, None]).sum(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT8])
@pytest.mark.parametrize("top_k, hidden", [(3, 77), (4, 272), (6, 512)])
def test_reduce_fused_to_float8(device, top_k, hidden, dtype):
    rows, weights, positions, terms = some_rows(21, top_k, hidden, device, dtype)
    out = routing.reduce_fused(rows, weights, positions, "e4m3", torch.tensor([100.0], device=device))
    exact = 100 * (terms * weights.nan_to_num()[..., None]).sum(1)
    assert out.dtype == FLOAT8 and exact.abs().max() > 500
    torch.testing.assert_close(out.double(), exact.clamp(-448, 448), rtol=2**-4, atol=2e-3)


def test_reduce_fused_of_no_rows(device):
    positions = torch.full((3, 2), -1, device=device)
    assert routing.reduce_fused(torch.empty(0, 8, device=device), None, positions).tolist() == [[0] * 8] * 3
