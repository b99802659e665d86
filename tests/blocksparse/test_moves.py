"""The operations that only move blocks, against the same operations on dense tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megablocks import blocksparse, stk
from tests.blocksparse.compressed import LAYOUT, assert_same_function, compress, expand, random_blocks
from tests.checks import assert_rows_close, dirty_memory, skip_interpreted

# name: (the arguments between the layout and the block size, the dense counterpart)
MOVES = {
    "transpose": ((), lambda x: x.mT),
    "split": ((2, -1), lambda x: torch.stack(x.tensor_split(2, dim=2), 1).flatten(0, 1)),
    "merge": ((2, 2), lambda x: torch.cat([x[0::2], x[1::2]], 2)),
    "repeat": (((2, 1, 3),), lambda x: x.repeat(2, 1, 3)),
    "repeat_interleave": ((3,), lambda x: x.repeat_interleave(3, 0)),
}
SIZES = [(16, torch.float32), (80, torch.bfloat16), (3, torch.float64)]


def check_move(name, layout, side, dtype, arguments=None, dense=None, **target):
    arguments, dense = MOVES[name] if dense is None else (arguments, dense)
    x = random_blocks(layout, side, dtype)
    dirty_memory(x.device)
    actual, new_layout = getattr(blocksparse, name)(x, layout, *arguments, side, **target)
    expected_layout = dense(layout) * target.get("sparsity_layout_output", True)
    assert new_layout.dtype == layout.dtype and torch.equal(new_layout, expected_layout)
    assert_same_function(actual, compress(dense(expand(x, layout)), expected_layout, side), [x], exact=True)


def check_conversions(layout, side, dtype):
    x = random_blocks(layout, side, dtype)
    for fill in (0, -2.5):
        dirty_memory(x.device)
        assert_same_function(blocksparse.to_dense(x, layout, side, fill), expand(x, layout, fill), [x], exact=True)
    dense = expand(x, layout, torch.nan).detach().to(dtype).requires_grad_()
    actual = blocksparse.to_sparse(dense, layout, side)
    assert_same_function(actual, compress(dense.double(), layout, side), [dense], exact=True)


@pytest.mark.parametrize(("side", "dtype"), SIZES)
@pytest.mark.parametrize("name", MOVES)
def test_moves(kernel_device, name, side, dtype):
    skip_interpreted(kernel_device, dtype == torch.bfloat16)
    check_move(name, LAYOUT.to(kernel_device), side, dtype)


@pytest.mark.parametrize(("side", "dtype"), [(16, torch.float32), (80, torch.float16), (3, torch.float64)])
def test_conversions(kernel_device, side, dtype):
    check_conversions(LAYOUT[2:].to(kernel_device), side, dtype)


@settings(max_examples=12)
@given(st.tuples(*[st.integers(0, 2)] * 3), st.floats(0, 1), st.sampled_from([torch.bool, torch.int64, torch.float16]))
def test_any_layout(device, shape, density, layout_dtype):
    layout = (
        (torch.rand(2 * shape[2], shape[1], 2 * shape[0], device=device) < density).to(layout_dtype).permute(2, 1, 0)
    )
    check_conversions(layout, 16, torch.float32)
    for name in MOVES:
        check_move(name, layout, 16, torch.float32)


@given(st.tuples(*[st.integers(0, 3)] * 3), st.floats(0, 1))
def test_repeats_keep_only_the_target(device, counts, density):
    layout = LAYOUT.to(device)
    for name, repeats, dense in [
        ("repeat", counts, lambda x: x.repeat(counts)),
        ("repeat_interleave", counts[0], lambda x: x.repeat_interleave(counts[0], 0)),
    ]:
        target = torch.rand(dense(layout).shape, device=device) < density
        check_move(name, layout, 16, torch.float32, (repeats,), dense, sparsity_layout_output=target)
        check_move(name, layout, 16, torch.float32, (repeats,), dense)


@pytest.mark.parametrize("batches", [1, 2, 37])
@pytest.mark.parametrize("cache", [None, {}])
def test_repeat_interleave_of_uneven_and_empty_matrices(kernel_device, batches, cache):
    layout = (torch.rand(batches, 2, 2) < torch.rand(batches, 1, 1)).to(kernel_device)
    layout[0, 0, 0] = True
    check_move("repeat_interleave", layout, 16, torch.float32, layout_cache=cache)


def test_strided_tensors_and_the_gradient_of_a_sum(kernel_device):
    layout = LAYOUT.to(kernel_device)
    dense = torch.randn(4, 64, 96, device=kernel_device)[:, :, 1::2].mT.requires_grad_()
    x = blocksparse.to_sparse(dense, layout, 16)
    assert torch.equal(x, compress(dense, layout, 16))
    assert torch.equal(torch.autograd.grad(x.sum(), dense)[0], expand(torch.ones_like(x), layout).float())
    assert torch.equal(blocksparse.to_dense(x.mT, layout, 16), expand(x.mT, layout).float())
    assert torch.equal(blocksparse.repeat(x.mT, layout, (2, 1, 1), 16)[0], x.mT.repeat(2, 1, 1))


@pytest.mark.parametrize(("dtype", "fill"), [(torch.bool, True), (torch.int64, 2**60 + 1)])
def test_masks_and_indices_move_too(kernel_device, dtype, fill):
    layout = LAYOUT.to(kernel_device)
    x = torch.randint(2, (int(layout.sum()), 4, 4), device=kernel_device).to(dtype)
    dense = blocksparse.to_dense(x, layout, 4, fill)
    assert torch.equal(compress(dense, layout, 4), x) and (compress(dense, ~layout, 4) == fill).all()
    assert torch.equal(blocksparse.repeat(x, layout, (2, 1, 1), 4)[0], x.repeat(2, 1, 1))


def test_the_gradient_of_copies_is_rounded_once(device):
    x = torch.ones(1, 16, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    copies, _ = blocksparse.repeat_interleave(x, torch.ones(1, 1, 1, device=device), 9, 16)
    grad = torch.ones_like(copies)
    grad[0] = 256
    assert (torch.autograd.grad(copies, x, grad)[0] == 264).all()


def test_build_sparsity_layout(device):
    dense = torch.zeros(2, 6, 9, device=device)
    dense[0, 2, 3], dense[1, 3, 8], dense[1, 0, 0], dense[0, 5, 5] = -1e-30, torch.nan, torch.inf, -0.0
    layout = blocksparse.build_sparsity_layout(dense, 3)
    assert layout.dtype == torch.bool and layout.shape == (2, 2, 3)
    assert layout.nonzero().tolist() == [[0, 0, 1], [1, 0, 0], [1, 1, 2]]
    assert blocksparse.build_sparsity_layout(dense[:, :0], 3).shape == (2, 0, 3)


def test_stk_shares_the_data(device):
    layout = LAYOUT.to(device)
    x = random_blocks(layout, 16)
    matrix = blocksparse.to_stk(x, layout, 16)
    matrix.validate()
    assert matrix.data is x and matrix.row_indices.dtype == torch.int16
    other = torch.randn(64, 48, device=device)
    assert_rows_close(stk.ops.dsd(matrix, other), expand(x, layout).flatten(0, 1) @ other.double())
    for source, expected in [(matrix, layout.view(1, 12, 4)), (matrix.view(4, 48, 64), layout)]:
        data, found = blocksparse.from_stk(source)
        assert data is x and torch.equal(found, expected)


@pytest.mark.large
def test_past_two_to_the_31_elements():
    layout = torch.ones(1, 32, 32, dtype=torch.bool, device="cuda")
    x = random_blocks(layout, 128, torch.bfloat16).detach()
    copies, layouts = blocksparse.repeat_interleave(x, layout, 130, 128)
    assert copies.numel() > 2**31 and torch.equal(copies[-len(x) :], x)
    copies[-len(x) :] = x = -x
    expected = expand(x, layout)
    assert torch.equal(blocksparse.to_dense(copies, layouts, 128)[-1:].double(), expected)
    assert torch.equal(expand(blocksparse.transpose(copies, layouts, 128)[0][-len(x) :], layout), expected.mT)
    assert_rows_close(
        expand(blocksparse.softmax(copies, layouts, 128)[-len(x) :], layout).bfloat16(), expected.softmax(2)
    )
    product = blocksparse.matmul(copies, layouts, copies, layouts, layouts, 128)[-len(x) :]
    assert_rows_close(product, compress(expected @ expected, layout, 128))


def test_the_fifth_argument_of_repeat_interleave_is_a_layout_or_a_block_size(device):
    layout, target = LAYOUT.to(device), torch.rand(8, 3, 4, device=device) < 0.5
    x, repeated = random_blocks(layout, 16), layout.repeat_interleave(2, 0)
    for fifth, expected in ((target, repeated & target), (16, repeated), (None, repeated)):
        out, out_layout = blocksparse.repeat_interleave(x, layout, 2, 16, fifth)
        assert torch.equal(out_layout, expected)
        assert torch.equal(out.double(), compress(expand(x, layout).repeat_interleave(2, 0), expected, 16))
    with pytest.raises(TypeError, match="sparsity_layout_output: expected it once"):
        blocksparse.repeat_interleave(x, layout, 2, 16, target, sparsity_layout_output=target)
