"""The product and the softmax with their gradients, against dense float64 tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megablocks import blocksparse
from tests.blocksparse.compressed import LAYOUT, assert_same_function, compress, expand, random_blocks
from tests.checks import assert_rows_close, dirty_memory, skip_interpreted


def random_layout(shape, density, device):
    return torch.rand(shape, device=device) < density


def check_matmul(layout_x, layout_y, layout, side, dtype):
    x, y = random_blocks(layout_x, side, dtype), random_blocks(layout_y, side, dtype)
    dirty_memory(x.device)
    actual = blocksparse.matmul(x, layout_x, y, layout_y, layout, side)
    assert_same_function(actual, compress(expand(x, layout_x) @ expand(y, layout_y), layout, side), [x, y])


def check_softmax(layout, side, dtype):
    x = random_blocks(layout, side, dtype)
    dirty_memory(x.device)
    actual = blocksparse.softmax(x, layout, side)
    expected = compress(expand(x, layout, -1e300).softmax(2), layout, side)
    assert_same_function(actual, expected, [x], rows=lambda blocks: expand(blocks, layout).to(blocks.dtype))


@pytest.mark.parametrize(
    ("side", "dtype"),
    [
        *((side, torch.float32) for side in (16, 80)),
        *((side, torch.bfloat16) for side in (32, 64, 128)),
        (144, torch.float16),
        (3, torch.float64),
    ],
)
def test_matmul(kernel_device, side, dtype):
    skip_interpreted(kernel_device, dtype == torch.bfloat16)
    layout_x = LAYOUT[::2].to(kernel_device)
    layout_y, layout = random_layout((2, 4, 2), 0.7, kernel_device), random_layout((2, 3, 2), 0.7, kernel_device)
    check_matmul(layout_x, layout_y, layout, side, dtype)


@pytest.mark.parametrize("side", [16, 80])
def test_a_float32_product_keeps_its_precision_and_infinities(kernel_device, side):
    layout = torch.ones(1, 1, 1, device=kernel_device)
    x, y = torch.randn(2, 1, side, side, device=kernel_device)
    x[0, 0, 1] = torch.inf
    actual, expected = blocksparse.matmul(x, layout, y, layout, layout, side), x.double() @ y.double()
    assert torch.equal(actual[0, 0], expected[0, 0].float())
    assert_rows_close(actual[0, 1:], expected[0, 1:], 2e-6)


def test_matmul_with_more_terms_than_a_word_of_bits(kernel_device):
    layout_x, layout_y = random_layout((1, 2, 130), 0.2, kernel_device), random_layout((1, 130, 2), 0.2, kernel_device)
    layout_x[0, 1, [0, 31, 32, 63, 64, 127, 129]] = layout_y[0, [0, 31, 32, 63, 64, 127, 129], 0] = True
    check_matmul(layout_x, layout_y, random_layout((1, 2, 2), 1, kernel_device), 16, torch.float32)


@settings(max_examples=12)
@given(st.tuples(*[st.integers(0, 3)] * 4), st.tuples(*[st.sampled_from([0.6, 1, 0])] * 3))
def test_any_layouts(device, sizes, densities):
    batches, rows, inner, columns = sizes
    shapes = (batches, rows, inner), (batches, inner, columns), (batches, rows, columns)
    layout_x, layout_y, layout = (random_layout(*pair, device) for pair in zip(shapes, densities))
    check_matmul(layout_x, layout_y.int(), layout, 16, torch.float32)
    check_softmax(layout, 16, torch.float32)
    reached = blocksparse.build_sparsity_layout_matmul(layout_x.half(), layout_y)
    assert reached.dtype == torch.bool and torch.equal(reached, (layout_x[..., None] & layout_y[:, None]).any(2))


def test_an_absent_block_hides_a_nan(kernel_device):
    layout_x, layout_y = LAYOUT[:1].to(kernel_device), random_layout((1, 4, 1), 1, kernel_device)
    x, y = random_blocks(layout_x, 16), random_blocks(layout_y, 16).detach()
    expected = (expand(x, layout_x) @ expand(y, layout_y)).view(3, 16, 16)
    y[1] = torch.nan
    assert_rows_close(blocksparse.matmul(x, layout_x, y, layout_y, layout_y[:, :3], 16), expected)


@pytest.mark.parametrize(("side", "dtype"), [(16, torch.float32), (64, torch.bfloat16), (5, torch.float64)])
def test_softmax(kernel_device, side, dtype):
    skip_interpreted(kernel_device, dtype == torch.bfloat16)
    check_softmax(LAYOUT.to(kernel_device), side, dtype)


def test_softmax_of_rows_longer_than_a_program_holds(kernel_device):
    layout = random_layout((1, 2, 1100), 1, kernel_device)
    layout[0, 0, 7:] = False
    check_softmax(layout, 8, torch.float32)


def test_softmax_of_extreme_values(kernel_device):
    """The last block row is much longer than the mean, so its values meet in several steps."""
    layout = torch.zeros(1, 4, 9, dtype=torch.bool, device=kernel_device)
    layout[0, -1] = True
    dense = torch.randn(1, 64, 144, device=kernel_device)
    rows = dense[0, -16:]
    rows[0, :-3], rows[1, 3:], rows[2], rows[3, 100], rows[4, 5] = (
        -torch.inf,
        -torch.inf,
        -torch.inf,
        torch.nan,
        torch.inf,
    )
    rows[5] += 1e4
    rows[6] -= 1e4
    rows[7] += torch.arange(144, device=kernel_device) * 3
    rows[8, :128], rows[8, 128:] = -torch.inf, -1e4
    actual = blocksparse.softmax(compress(dense, layout, 16), layout, 16)
    expected = compress(dense.double().softmax(2), layout, 16)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-30, equal_nan=True)


def test_strided_operands_and_the_gradient_of_a_sum(device):
    layout = random_layout((1, 2, 2), 1, device)
    x = random_blocks(layout, 32)
    left, right = x[:, ::2, ::2], x[:, 16:, 16:].mT
    actual = blocksparse.matmul(blocksparse.softmax(left, layout, 16), layout, right, layout, layout, 16)
    expected = compress(expand(left, layout).softmax(2) @ expand(right, layout), layout, 16)
    assert_rows_close(actual, expected)
    assert_rows_close(*(torch.autograd.grad(each.sum(), x)[0].flatten(1) for each in (actual, expected)))


def test_autocast(device):
    layout = random_layout((1, 2, 2), 1, device)
    x = random_blocks(layout, 64)
    with torch.autocast(device.type, torch.bfloat16):
        product = blocksparse.matmul(x, layout, x.bfloat16(), layout, layout, 64)
        assert product.dtype == torch.bfloat16 and blocksparse.softmax(product, layout, 64).dtype == torch.float32
    assert_rows_close(product, compress(expand(x, layout) @ expand(x, layout), layout, 64))
    assert torch.autograd.grad(product.sum(), x)[0].dtype == torch.float32


def test_second_derivatives():
    layout_x, layout_y, layout = LAYOUT[2:], LAYOUT[::2].mT, random_layout((2, 3, 3), 0.7, "cpu")

    def function(x, y):
        product = blocksparse.matmul(x, layout_x, y, layout_y, layout, 2)
        return blocksparse.to_dense(*blocksparse.repeat_interleave(product, layout, 2, 2), 2)

    inputs = [random_blocks(each, 2, torch.float64) for each in (layout_x, layout_y)]
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_softmax_fused(device):
    layout, cache = random_layout((2, 3, 3), 0.6, device) | torch.eye(3, dtype=torch.bool, device=device), {}
    x = random_blocks(layout, 16)
    absent = expand(torch.ones_like(x), layout) == 0
    expected = compress(expand(x, layout).masked_fill(absent, -torch.inf).softmax(2), layout, 16)
    assert_rows_close(blocksparse.softmax_fused(x, layout, 16, cache), expected)
    assert cache


def test_the_fast_layout_of_a_product_asks_only_for_a_block_in_the_row_and_in_the_column(device):
    x = torch.tensor([[[1, 0], [0, 0], [0, 1]]], device=device)
    y = torch.tensor([[[1, 0, 0], [0, 0, 1]]], device=device)
    fast = blocksparse.build_sparsity_layout_matmul_fast(x, y)
    assert fast.dtype == torch.bool and fast.tolist() == [[[1, 0, 1], [0, 0, 0], [1, 0, 1]]]
    assert blocksparse.build_sparsity_layout_matmul(x, y).tolist() == [[[1, 0, 0], [0, 0, 0], [0, 0, 1]]]
    with pytest.raises(ValueError, match="sparsity_layout_y: expected shape"):
        blocksparse.build_sparsity_layout_matmul_fast(x, x)
