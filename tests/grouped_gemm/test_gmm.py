"""`gmm` in each of its forms, against float64."""

import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megablocks
from megablocks import gg_backend, gg_ops
from megablocks._ops import ops
from megablocks.backend import dispatch
from tests.checks import dirty_memory
from tests.expert_checks import assert_located, assert_same_bits, column_major

NAN = float("nan")
sizes_anywhere = pytest.mark.parametrize("on_host", [True, False], ids=["host_sizes", "device_sizes"])


def operands(device, sizes=(130, 0, 7), spare=0, inner=72, outer=200, dtype=torch.bfloat16, on_host=False):
    """(a, b, batch_sizes, a gradient), with NaN in the spare rows."""
    a, grad = (torch.randn(sum(sizes) + spare, columns, device=device).to(dtype) for columns in (inner, outer))
    a[sum(sizes) :] = grad[sum(sizes) :] = NAN
    b = (torch.randn(len(sizes), inner, outer, device=device) * max(inner, 1) ** -0.5).to(dtype)
    return a, b, torch.tensor(sizes, device="cpu" if on_host else device), grad


def formula(a, b, batch_sizes):
    *groups, spare = a.split([*batch_sizes.tolist(), len(a) - batch_sizes.sum().item()])
    return torch.cat([*map(torch.matmul, groups, b), a.new_zeros(len(spare), b.shape[2])])


def step(function, a, b, batch_sizes, grad):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = function(a, b, batch_sizes)
    return out.detach(), *torch.autograd.grad(out, (a, b), grad)


def check(a, b, batch_sizes, grad, function=gg_ops.gmm):
    expected = step(formula, a.double(), b.double(), batch_sizes, grad.double())
    dirty_memory(a.device)
    results = step(function, a, b, batch_sizes, grad)
    for name, actual, wanted in zip(["out", "gradient of a", "gradient of b"], results, expected):
        assert_located(actual, wanted, name)
    return results


def test_every_path_leads_to_the_same_functions():
    util = megablocks.grouped_gemm_util
    assert util.ops is gg_ops is megablocks.grouped_gemm.ops
    assert util.backend is gg_backend is megablocks.grouped_gemm.backend
    assert util.grouped_gemm_is_available()
    util.assert_grouped_gemm_is_available()


@sizes_anywhere
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("sizes, spare", [((3, 0, 5), 0), ((0, 128, 0), 0), ((4, 4), 8), ((0, 0), 5), ((0, 0), 0)])
def test_output_and_gradients(device, on_host, trans_b, sizes, spare):
    def gmm(a, b, batch_sizes):
        return gg_ops.gmm(a, b.mT.contiguous() if trans_b else b, batch_sizes, trans_b)

    check(*operands(device, sizes, spare, on_host=on_host), gmm)


@pytest.mark.parametrize(
    "dtype, inner, outer", [(torch.float16, 72, 40), (torch.float32, 35, 67), (torch.float16, 0, 40)], ids=str
)
def test_other_dtypes_and_sizes(kernel_device, dtype, inner, outer):
    check(*operands(kernel_device, (37, 0, 7), 3, inner, outer, dtype))


@sizes_anywhere
@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_sizes_of_any_integer_dtype_and_stride(device, on_host, dtype):
    a, b, sizes, grad = operands(device, (127, 100, 0, 99), 2, on_host=on_host)
    check(a, b, sizes.to(dtype).repeat_interleave(2)[::2], grad)


@given(sizes=st.lists(st.integers(0, 140), min_size=1, max_size=6), spare=st.integers(0, 140), on_host=st.booleans())
def test_any_groups(device, sizes, spare, on_host):
    torch.manual_seed(0)
    check(*operands(device, sizes, spare, on_host=on_host))


@pytest.mark.parametrize("groups", [1, 255, 256, 257, 999, 1000, 2**15])
@pytest.mark.parametrize("columns", [3, 8])
def test_offsets_and_spare_rows(device, groups, columns):
    backend = dispatch.implementation("group_offsets", device)
    sizes = torch.randint(4, (groups,), device=device)
    expected = [0, *itertools.accumulate(sizes.tolist())]
    buffer = torch.ones(expected[-1] + 70_001, columns, dtype=torch.float16, device=device)
    assert backend.group_offsets(sizes, len(buffer) - 1, buffer[:-1]).tolist() == expected
    assert buffer[: expected[-1]].all() and not buffer[expected[-1] : -1].any() and buffer[-1].all()
    assert backend.send_offsets(expected, device).tolist() == expected


def test_strides(device):
    a, b, sizes, grad = operands(device)
    b = column_major(b)
    assert check(column_major(a), b, sizes, grad[:1, :1].expand_as(grad))[2].stride() == b.stride()
    check(a.repeat(1, 2)[:, 8:80], b[:1].expand_as(b), sizes, grad)


def test_frozen_operands_and_second_derivatives(device):
    a, b, sizes, _ = operands(device, (2, 0, 3), 1, 3, 2, torch.float64)
    a = a.nan_to_num()
    for wanted in [(True, False), (False, True), (True, True)]:
        inputs = [tensor.detach().requires_grad_(flag) for tensor, flag in zip((a, b), wanted)]
        assert torch.autograd.gradcheck(lambda a, b: gg_ops.gmm(a, b, sizes), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda a, b: gg_ops.gmm(a, b, sizes), inputs, fast_mode=True)


def test_autocast(device):
    a, b, sizes, grad = operands(device)
    gmm = torch.autocast(device.type, torch.bfloat16)(gg_ops.gmm)
    results, expected = step(gmm, a.float(), b, sizes, grad), step(gg_ops.gmm, a, b, sizes, grad)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert all(torch.equal(result.bfloat16(), wanted) for result, wanted in zip(results, expected))
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(gg_backend.gmm(a.float(), b.float(), sizes, c=grad.float()).bfloat16(), expected[0])


@sizes_anywhere
@pytest.mark.parametrize("buffer", [None, torch.clone, column_major], ids=["new", "dense", "strided"])
def test_raw_products_overwrite_c(device, on_host, buffer):
    a, b, sizes, grad = operands(device, spare=9, on_host=on_host)
    forms = [(a.requires_grad_(), b, False, False), (grad, b, False, True), (a, grad, True, False)]
    for (left, right, *flags), expected in zip(forms, check(a, b, sizes, grad)):
        c = buffer and buffer(torch.full_like(expected, NAN))
        out = gg_backend.gmm(left, right, sizes, *flags, c)
        assert not out.requires_grad and (c is None or out is c)
        assert_same_bits(out, expected, f"gmm{flags}")
        ops.gmm(left.detach(), right, out.fill_(NAN), sizes, *flags)
        assert_same_bits(out, expected, f"operator gmm{flags}")


def test_c_may_be_an_operand(device):
    a, b, sizes, _ = operands(device, inner=520, outer=520)
    expected = gg_backend.gmm(a, b, sizes)
    assert_same_bits(gg_backend.gmm(a, b, sizes, c=a), expected, "out")


@sizes_anywhere
def test_operators_and_compiler(device, on_host):
    a, b, sizes, grad = operands(device, (3, 0, 5), on_host=on_host)
    torch.library.opcheck(ops.gmm.default, (a, b, grad.clone(), sizes, False, False))
    torch.library.opcheck(ops.grouped_product.default, (a.requires_grad_(), b.requires_grad_(), sizes, False, False))
    torch.compiler.reset()
    compiled = torch.compile(gg_ops.gmm, backend="aot_eager", fullgraph=True)
    for sizes in [(3, 0, 5), (9, 20, 0)]:
        check(*operands(device, sizes, on_host=on_host), compiled)


@pytest.mark.gpu
@sizes_anywhere
def test_cuda_graph(on_host):
    a, b, sizes, grad = operands("cuda", spare=3, on_host=on_host)
    step(gg_ops.gmm, a, b, sizes, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(gg_ops.gmm, a, b, sizes, grad)
    if not on_host:  # sizes on the host are part of the graph
        sizes.copy_(torch.tensor([5, 100, 1]))
    graph.replay()
    assert all(map(torch.equal, results, check(a, b, sizes, grad)))


@pytest.mark.gpu
@sizes_anywhere
def test_never_waits_for_the_device(on_host):
    arguments = operands("cuda", spare=3, on_host=on_host)
    step(gg_ops.gmm, *arguments)
    torch.cuda._sleep(500_000_000)
    busy = torch.cuda.current_stream().record_event()
    step(gg_ops.gmm, *arguments)
    assert not busy.query()


BAD_SIZES = [[130, -1, 7], [130, 1, 7], [2**63 - 1, 2**63 - 1, 2], [2**32, 0, 0]]


@pytest.mark.parametrize("sizes", BAD_SIZES)
def test_bad_sizes_on_the_host_are_refused(device, sizes):
    a, b, _, c = operands(device)
    before = c.clone()
    with pytest.raises(ValueError, match="batch_sizes: expected"):
        gg_backend.gmm(a, b, torch.tensor(sizes), c=c)
    assert torch.equal(c, before)
    with pytest.raises(RuntimeError, match="batch_sizes or counts: expected"):
        dispatch.implementation("group_offsets", torch.device("cpu")).group_offsets(torch.tensor(sizes), len(a), None)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", BAD_SIZES[:2])
def test_bad_sizes_on_the_device_fail_an_assertion(sizes):
    """In a process of its own, whose CUDA context does not survive it."""
    program = f"""
import sys; sys.path[:] = {sys.path}
import torch, megablocks
a, b = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in [(137, 8), (3, 8, 8)])
megablocks.gg_ops.gmm(a, b, torch.tensor({sizes}, device="cuda"))
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode and "batch_sizes or counts: expected" in result.stdout + result.stderr, result.stderr


@pytest.mark.parametrize(
    "name, spoil, message",
    [
        ("a", lambda a: a[None], "a: expected shape"),
        ("a", lambda a: a.int(), "a: expected dtype"),
        ("a", lambda a: a[:1].expand(2**31, -1), "a: expected at most"),
        ("b", lambda b: b.mT, r"b: expected shape \[3, 72, O\], got \[3, 200, 72\]"),
        ("b", lambda b: b[1:], "b: expected shape"),
        ("b", lambda b: b.half(), "b: expected dtype"),
        ("b", lambda b: b.to("meta"), "b: expected a tensor on"),
        ("batch_sizes", lambda sizes: sizes.tolist(), "batch_sizes: expected a tensor"),
        ("batch_sizes", lambda sizes: sizes.float(), "batch_sizes: expected dtype"),
        ("batch_sizes", lambda sizes: sizes[:0], "batch_sizes: expected 1 to"),
        ("batch_sizes", lambda sizes: sizes.to("meta"), "batch_sizes: expected a tensor on"),
        ("c", lambda c: c[1:], "c: expected shape"),
        ("c", lambda c: c.float(), "c: expected dtype"),
        ("c", lambda c: c.to("meta"), "c: expected a tensor on"),
    ],
)
def test_bad_argument_leaves_c_untouched(device, name, spoil, message):
    arguments = dict(zip(["a", "b", "batch_sizes", "c"], operands(device)))
    before = arguments["c"].clone()
    with pytest.raises((TypeError, ValueError), match=message):
        gg_backend.gmm(**{**arguments, name: spoil(arguments[name])})
    assert torch.equal(arguments["c"], before)


def test_both_transposes_are_refused():
    a, _, sizes, grad = operands("cpu")
    with pytest.raises(ValueError, match="expected at most one"):
        gg_backend.gmm(a, grad, sizes, True, True)
