"""The layout cache, compiling, CUDA graphs and bad arguments."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megablocks import _ops, blocksparse
from tests.blocksparse.compressed import LAYOUT, assert_same_function, compress, expand, random_blocks


def attention(dense, layout, scores_layout, cache=None):
    """Every kind of operator in one chain, on blocks of side 16."""
    x = blocksparse.to_sparse(dense, layout, 16, layout_cache=cache)
    keys = blocksparse.transpose(x, layout, 16, layout_cache=cache)
    scores = blocksparse.matmul(x, layout, *keys, scores_layout, 16, layout_cache=cache)
    weights = blocksparse.softmax(scores / 64, scores_layout, 16, layout_cache=cache)
    copies = blocksparse.repeat_interleave(weights, scores_layout, 2, 16, layout_cache=cache)
    return blocksparse.to_dense(*copies, 16, layout_cache=cache)


def check_attention(function, layout, scores_layout, *cache):
    dense = torch.randn(len(layout), 48, 64, device=layout.device, requires_grad=True)
    x = expand(compress(dense, layout, 16), layout)
    weights = expand(compress(x @ x.mT / 64, scores_layout, 16), scores_layout, -torch.inf).softmax(2)
    assert_same_function(function(dense, layout, scores_layout, *cache), weights.repeat_interleave(2, 0), [dense])


def layouts(device, batches=4):
    return LAYOUT[:batches].clone().to(device), torch.ones(batches, 3, 3, device=device).tril()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **keywords or {})


def test_a_cache_spares_all_work_on_layouts():
    pair, cache, dense = layouts("cpu"), {}, torch.randn(4, 48, 64)
    for expected in (True, False):
        with Recorder() as recorder:
            attention(dense, *pair, cache)
        assert ("index_layout" in recorder.names) == ("cumsum" in recorder.names) == expected


def test_a_cache_never_changes_a_result(device):
    (layout, scores_layout), cache = layouts(device), {}
    with torch.inference_mode():
        attention(torch.randn(4, 48, 64, device=device), layout, scores_layout, cache)
    check_attention(attention, layout, scores_layout, cache)
    check_attention(attention, layout.flip(0), scores_layout, cache)
    check_attention(attention, layout, scores_layout, cache)
    layout.copy_(layout.flip(2))
    check_attention(attention, layout, scores_layout, cache)
    x = random_blocks(layout, 16)
    blocksparse.transpose(x, layout, 16, layout_cache=cache)[1].zero_()
    assert torch.equal(blocksparse.transpose(x, layout, 16, layout_cache=cache)[1], layout.mT)
    with pytest.raises(ValueError, match=r"^sparsity_layout: expected a one for each"):
        blocksparse.transpose(x[1:], layout, 16, layout_cache=cache)


def test_compiled_equals_eager(device):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    layout, scores_layout = layouts(device)
    check_attention(compiled, layout, scores_layout, {})
    check_attention(compiled, ~layout, scores_layout.flip(1), {})
    with pytest.raises(ValueError, match=r"^sparsity_layout_output: expected only zeros and ones"):
        check_attention(compiled, layout, 2 * scores_layout, {})


def test_operators():
    ops, x = _ops.ops, random_blocks(LAYOUT, 2)
    ids, cells = ops.index_layout(LAYOUT, None, "layout")
    square = ops.index_layout(LAYOUT[2:3, :, :3], None, "layout")
    offsets = torch.tensor([0, 3, len(x)], dtype=torch.int32)
    for operator, arguments in [
        (ops.index_layout, (LAYOUT.mT, None, "layout")),
        (ops.index_layout, (LAYOUT.float(), len(x), "layout")),
        (ops.take_blocks, (x.mT, ids, cells[:, None, None], None, 2)),
        (ops.take_blocks, (x.mT, cells[:, None, None] * 0, cells[:, None, None], torch.tensor(1.0), 2)),
        (ops.repeat_matrices, (x.mT, LAYOUT, 3)),
        (ops.block_matmul, (x[:5], x[5:10].mT, *square * 3)),
        (ops.block_softmax, (x.mT, offsets)),
        (ops.block_softmax_backward, (x.detach().mT, x.detach(), offsets)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
def test_a_graph_with_a_filled_cache_repeats_exactly():
    pair, cache, graph = layouts("cuda"), {}, torch.cuda.CUDAGraph()
    dense, other = torch.randn(2, 4, 48, 64, device="cuda")
    expected = attention(other, *pair, cache)
    with torch.cuda.graph(graph):
        out = attention(dense, *pair, cache)
    dense.copy_(other)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, layout: blocksparse.to_dense(x, layout, 2),
        lambda x, layout: blocksparse.to_stk(x, layout, 2),
        lambda x, layout: blocksparse.transpose(x, layout, 2),
        lambda x, layout: blocksparse.split(x, layout, 2, -1, 2),
        lambda x, layout: blocksparse.merge(x, layout, 2, -1, 2),
        lambda x, layout: blocksparse.repeat(x, layout, (1, 2, 0), 2),
        lambda x, layout: blocksparse.repeat_interleave(x, layout, 2, 2),
        lambda x, layout: blocksparse.softmax(x, layout, 2),
        lambda x, layout: blocksparse.matmul(x, layout, x, layout.mT, layout[..., :3], 2),
    ],
)
def test_a_tensor_that_does_not_match_its_layout(device, call):
    layout = LAYOUT.to(device)
    x, odd = random_blocks(layout, 2), layout.float()
    odd[0, 0, 0] = torch.nan
    for name, arguments in [
        ("sparsity_layout", (x[1:], layout)),
        ("sparsity_layout", (torch.cat([x, x]), layout)),
        ("sparsity_layout", (x, layout[:0])),
        ("sparsity_layout", (x, layout * 2)),
        ("sparsity_layout", (x, odd)),
        ("sparsity_layout", (x, layout[0])),
        ("sparsity_layout", (x, layout.to("meta"))),
        ("x", (x[:, :1], layout)),
        ("x", (x.cfloat(), layout)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}(_x)?: expected"):
            call(*arguments)


def test_bad_arguments():
    bs, x, dense = blocksparse, random_blocks(LAYOUT, 2), torch.randn(4, 6, 8)
    matrix = bs.to_stk(x, LAYOUT, 2)
    for error, name, call in [
        (ValueError, "x", lambda: bs.to_sparse(dense, LAYOUT, 4)),
        (ValueError, "x", lambda: bs.build_sparsity_layout(dense[0], 2)),
        (ValueError, "sparsity_layout", lambda: bs.to_sparse(dense, LAYOUT.mT, 2)),
        (ValueError, "sparsity_block_size", lambda: bs.to_sparse(dense, LAYOUT, 0)),
        (ValueError, "fill_value", lambda: bs.to_dense(x.half(), LAYOUT, 2, -1e9)),
        (ValueError, "fill_value", lambda: bs.to_dense(x.long(), LAYOUT, 2, 0.5)),
        (ValueError, "partitions", lambda: bs.split(x, LAYOUT, 3, -1, 2)),
        (ValueError, "partitions", lambda: bs.merge(x, LAYOUT, 0, -1, 2)),
        (NotImplementedError, "dim", lambda: bs.split(x, LAYOUT, 2, 1, 2)),
        (ValueError, "repeats", lambda: bs.repeat(x, LAYOUT, (2, 2), 2)),
        (ValueError, "repeats", lambda: bs.repeat_interleave(x, LAYOUT, -1, 2)),
        (ValueError, "repeats", lambda: bs.repeat_interleave(x, LAYOUT, 2**30, 2)),
        (ValueError, "sparsity_layout_output", lambda: bs.repeat(x, LAYOUT, (2, 1, 1), 2, LAYOUT)),
        (ValueError, "sparsity_layout_y", lambda: bs.matmul(x, LAYOUT, x, LAYOUT, LAYOUT, 2)),
        (ValueError, "sparsity_layout_y", lambda: bs.build_sparsity_layout_matmul(LAYOUT, 2 * LAYOUT.mT)),
        (ValueError, "sparsity_layout_output", lambda: bs.matmul(x, LAYOUT, x, LAYOUT.mT, LAYOUT, 2)),
        (ValueError, "y", lambda: bs.matmul(x, LAYOUT, x.half(), LAYOUT.mT, LAYOUT[..., :3], 2)),
        (ValueError, "x", lambda: bs.softmax(x.long(), LAYOUT, 2)),
        (ValueError, "matrix", lambda: bs.from_stk(matrix.t())),
        (ValueError, "matrix", lambda: bs.from_stk(matrix.view(8, 3, 8))),
        (TypeError, "matrix", lambda: bs.from_stk(x)),
        (TypeError, "repeats", lambda: bs.repeat(x, LAYOUT, 2, 2)),
        (TypeError, "fill_value", lambda: bs.to_dense(x, LAYOUT, 2, None)),
        (TypeError, "triton_block_size", lambda: bs.repeat_interleave(x, LAYOUT, 1, 2, LAYOUT.tolist())),
        (TypeError, "layout_cache", lambda: bs.softmax(x, LAYOUT, 2, layout_cache=True)),
        (TypeError, "sparsity_layout", lambda: bs.softmax(x, LAYOUT.tolist(), 2)),
    ]:
        with pytest.raises(error, match=f"^{name}: expected"):
            call()
