"""Tokens to and from the messages in which they travel as FP8."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.functional._fp8_rows import pack_rows, unpack_rows
from tests.checks import skip_interpreted

LEVELS = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def travelled(x):
    return unpack_rows(pack_rows(x), x.shape[1], x.dtype)


@given(st.integers(0, 3), st.sampled_from([1, 75, 128, 640, 2200]), st.sampled_from([1e-8, 1.0, 1e6]), st.booleans())
def test_each_value_goes_to_the_nearest_level(kernel_device, tokens, hidden, size, transposed):
    x = size * torch.randn(tokens, hidden) * torch.randn(tokens, hidden).mul(2).exp()
    actual = travelled((x.T.contiguous().T if transposed else x).to(kernel_device)).cpu()
    for block, result in zip(x.double().split(128, 1), actual.split(128, 1)):
        scale = block.abs().amax(1, keepdim=True) / 448
        least = ((block / scale).abs()[..., None] - LEVELS).abs().amin(2) * scale
        assert ((result - block).abs() - least).abs().le(1e-6 * block.abs()).all()


def test_ties_go_to_the_even_code(kernel_device):
    x = torch.cat([(LEVELS[1:] + LEVELS[:-1]) / 2, torch.tensor([448, 0])]).float() * torch.tensor([[1.0], [-1.0]])
    assert torch.equal(travelled(x.to(kernel_device)).cpu(), x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_second_cast_changes_nothing(kernel_device, dtype):
    skip_interpreted(kernel_device, dtype == torch.bfloat16)
    x = torch.randn(5, 300).to(kernel_device, dtype)
    assert torch.equal(pack_rows(travelled(x)), pack_rows(x))


def test_zeros_stay_and_what_is_not_finite_spoils_its_block_alone(kernel_device):
    x = torch.zeros(3, 256, device=kernel_device)
    x[0, 3], x[1, 130] = torch.nan, -torch.inf
    expected = torch.zeros_like(x)
    expected[0, :128] = expected[1, 128:] = torch.nan
    torch.testing.assert_close(travelled(x), expected, rtol=0, atol=0, equal_nan=True)


def test_operators(device):
    x = torch.randn(3, 200, device=device)
    torch.library.opcheck(pack_rows, (x,))
    torch.library.opcheck(unpack_rows, (pack_rows(x), 200, torch.bfloat16))
