"""What the Triton grouped GEMM adds to test_grouped_gemm.py: packed weights, adapters, and every card's tiles.

On a GPU each case compiles a kernel, so features that are independent share their cases.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megablocks.backend import dispatch
from megablocks.backend.activation import Activation, Function, Gate
from megablocks.functional import FP8Weight, INT4Weight, MXFP4Weight, set_batch_invariant
from tests.checks import skip_interpreted
from tests.expert_checks import TRITON, activate, assert_located, assert_same_bits, column_major

pytest.importorskip("triton")
from megablocks.backend.triton import _plans

pytestmark = pytest.mark.parametrize(
    "kernel_device", [pytest.param(TRITON[0], marks=TRITON[1])], indirect=["kernel_device"]
)
NAN = float("nan")
HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
MANY, FEW = [131, 0, 5], [3, 0, 18]  # rows in each group: packed weights have a tile for each


def make_weight(format, experts, outputs, inputs, device):
    """A weight with random codes and unlike scales, and what it stands for in float64."""
    if format is None:
        weight = (torch.randn(experts, outputs, inputs, device=device) * inputs**-0.5).to(HALF)
        return weight, weight.double()
    name, (height, width), dtype = format
    blocks = (experts, -(-outputs // (height or outputs)), -(-inputs // (width or inputs)))
    scales = ((0.25 + torch.rand(blocks)) * inputs**-0.5 / 3).to(dtype)
    nibbles = torch.randint(16, (experts, outputs, inputs))
    if name == "fp8":
        values = (3 * torch.randn(nibbles.shape)).to(torch.float8_e4m3fn)
        weight, codes = FP8Weight(values, scales), values.double()
    else:
        pairs = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
        if name == "int4":
            weight, codes = INT4Weight(pairs.view(torch.int32), scales), nibbles - 8
        else:
            weight, codes = MXFP4Weight(pairs.unflatten(2, (-1, 16)), scales.view(torch.uint8)), E2M1[nibbles]
    rows, columns = torch.arange(outputs) // (height or outputs), torch.arange(inputs) // (width or inputs)
    return weight.to(device), (codes * scales.float().double()[:, rows][:, :, columns]).to(device)


class Rows:
    """Some groups, with two spare rows after them. Each product checks itself."""

    def __init__(self, sizes, device, format=None, rank=0, dtype=HALF):
        self.sizes, self.device, self.format, self.rank, self.dtype = sizes, device, format, rank, dtype
        self.offsets = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device=device)
        self.used, self.gemm = sum(sizes), dispatch.implementation("packed_gemm" if format else "grouped_gemm", device)

    def matrix(self, columns):
        matrix = self.output(columns)
        matrix[: self.used].normal_()
        return matrix

    def output(self, columns):
        return torch.full((self.used + 2, columns), NAN, dtype=self.dtype, device=self.device)

    def gathered(self, columns):
        x = self.matrix(columns)
        gather = torch.randint(self.used, (len(x),), dtype=torch.int32, device=self.device)
        return x, gather, x[gather]

    def weights(self, parts, outputs, inputs):
        pairs = [make_weight(self.format, len(self.sizes), outputs, inputs, self.device) for _ in range(parts)]
        return [weight for weight, _ in pairs], torch.cat([exact for _, exact in pairs], 1)

    def adapter(self, columns, layout=torch.clone):
        """`extra`, and what it adds."""
        if not self.rank:
            return None, 0
        thin = self.matrix(self.rank)
        weight = (torch.randn(len(self.sizes), columns, self.rank, device=self.device) * self.rank**-0.5).to(self.dtype)
        return (thin, layout(weight)), self.project(thin, weight)

    def project(self, rows, weight):
        groups = rows[: self.used].double().split(self.sizes)
        return torch.cat([group @ matrix.double().T for group, matrix in zip(groups, weight)])

    def check(self, actual, expected, name):
        assert_located(actual[: self.used], expected, name, offsets=self.offsets)

    def matmul(self, outputs, inputs):
        (weights, exact), x, out = self.weights(1, outputs, inputs), self.matrix(inputs), self.output(outputs)
        extra, added = self.adapter(outputs)
        row_weights = 0.5 + torch.rand(len(x), device=self.device)
        self.gemm.matmul(x, weights, self.offsets, out, row_weights=row_weights, extra=extra)
        self.check(out, (self.project(x, exact) + added) * row_weights[: self.used, None], "out")

    def input_grad(self, outputs, inputs):
        """Through a separate gate and up."""
        (weights, exact), grad, out = self.weights(2, outputs, inputs), self.matrix(2 * outputs), self.output(inputs)
        extra, added = self.adapter(inputs, column_major)
        self.gemm.matmul(grad, [weight.mT for weight in weights], self.offsets, out, extra=extra)
        self.check(out, self.project(grad, exact.mT) + added, "out")

    def activated(self, features, inputs, gate="concatenated", parts=1, wanted=True):
        (weights, exact), (x, gather, rows) = self.weights(parts, 2 * features // parts, inputs), self.gathered(inputs)
        (extra, added), preact, activated = self.adapter(2 * features), self.output(2 * features), self.output(features)
        bias = torch.randn(len(self.sizes), 2 * features, device=self.device).to(self.dtype)
        options = {"gather": gather, "bias": bias, "activation": kernel_activation(gate), "extra": extra}
        self.gemm.activated_matmul(x, weights, self.offsets, preact, activated if wanted else None, **options)
        biases = bias.repeat_interleave(self.offsets.diff(), 0)
        self.check(preact, self.project(rows, exact) + added + biases, "preact")
        if wanted:
            self.check(activated, clamped_silu(preact[: self.used].double(), gate), "activated")

    def activation_grad(self, hidden, features, gate="concatenated"):
        ([weight], exact), (grad, gather, rows) = self.weights(1, hidden, features), self.gathered(hidden)
        (extra, added), preact = self.adapter(features, column_major), self.matrix(2 * features)
        options = {"gather": gather, "activation": kernel_activation(gate), "extra": extra}
        results = self.gemm.activation_grad_matmul(grad, weight.mT, self.offsets, preact, None, **options)
        leaf = preact[: self.used].double().requires_grad_()
        activated = clamped_silu(leaf, gate)
        terms = activated * (self.project(rows, exact.mT) + added)
        self.check(results[0], torch.autograd.grad(terms.sum(), leaf)[0], "grad_preact")
        self.check(results[1], activated, "weighted")
        assert ((results[2][: self.used].sum(1) - terms.sum(1)).abs() <= 2e-2 * terms.norm(dim=1)).all()

    def weight_grad(self, x_columns, y_columns, gathered):
        (x, gather, rows), y = self.gathered(x_columns), self.matrix(y_columns)
        out = torch.full((len(self.sizes), x_columns, y_columns), NAN, dtype=self.dtype, device=self.device)
        self.gemm.weight_grad_matmul(x, y, self.offsets, [out], gather=gather if gathered else None)
        groups = (matrix[: self.used].double().split(self.sizes) for matrix in (rows if gathered else x, y))
        assert_located(out, torch.stack([a.T @ b for a, b in zip(*groups)]), "out")


def kernel_activation(gate):
    return Activation(Function.CLAMPED_SILU.value, Gate[gate.upper()].value, 1.0, 1.25)


def clamped_silu(preact, gate):
    gated, up = (preact[:, ::2], preact[:, 1::2]) if gate == "interleaved" else preact.chunk(2, 1)
    return activate(gated.clamp(max=1.25), "silu", None) * up.clamp(-1.25, 1.25)


# A format, the rows and columns that share a scale (0 for all), and the scales' dtype.
MXFP4 = ("mxfp4", (1, 32), torch.float8_e8m0fnu)
FP8 = ("fp8", (128, 128), torch.float32)
INT4 = ("int4", (1, 32), torch.bfloat16)
OTHER_SCALES = {
    "fp8 blocks in e8m0": ("fp8", (128, 128), torch.float8_e8m0fnu),
    "fp8 rows": ("fp8", (1, 0), torch.bfloat16),
    "fp8 experts": ("fp8", (0, 0), torch.float16),
    "int4 by 64": ("int4", (1, 64), torch.float16),
    "int4 by 128": ("int4", (1, 128), torch.float32),
}
formats = pytest.mark.parametrize("format", [MXFP4, FP8, INT4], ids=lambda format: format[0])


@formats
def test_a_step_through_packed_weights_with_an_adapter(kernel_device, format):
    rows = Rows(MANY, kernel_device, format, rank=16)
    rows.activated(80, 160, gate="interleaved" if format is MXFP4 else "concatenated")
    rows.activation_grad(72, 160, gate="interleaved" if format is MXFP4 else "concatenated")


@formats
def test_few_rows(kernel_device, format):
    rows = Rows(FEW, kernel_device, format)
    rows.activated(40, 160, parts=2)
    rows.input_grad(136, 96)


@pytest.mark.parametrize("format", OTHER_SCALES.values(), ids=OTHER_SCALES)
def test_scales_with_partial_last_blocks(kernel_device, format):
    rows = Rows([40, 0, 20], kernel_device, format)
    rows.matmul(136, 136)
    rows.input_grad(136, 136)


@pytest.mark.parametrize(
    "format, dtype, inputs", [(FP8, HALF, 35), (INT4, torch.float32, 40), (MXFP4, torch.float64, 32)], ids=str
)
def test_packed_weights_with_other_dtypes_and_unaligned_sizes(kernel_device, format, dtype, inputs):
    Rows(FEW, kernel_device, format, dtype=dtype).input_grad(12, inputs)


def decoded(weight, device):
    """The first value of each of the weight's 256 rows, as a product finds it."""
    x, out = torch.eye(1, weight.shape[2], device=device), torch.empty(1, 256, device=device)
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
    dispatch.implementation("packed_gemm", device).matmul(x, [weight.to(device)], offsets, out)
    return out.flatten().cpu()


def test_every_e4m3_code_is_exact_and_nan_stays_nan(kernel_device):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(1, 256, 1)
    actual = decoded(FP8Weight(values, torch.ones(1, 1, 1)), kernel_device)
    torch.testing.assert_close(actual, values.float().flatten(), rtol=0, atol=0, equal_nan=True)


def test_every_e8m0_scale_is_exact_and_nan_stays_nan(kernel_device):
    scales, ones = torch.arange(256, dtype=torch.uint8), torch.full((1, 256, 1, 16), 0x22, dtype=torch.uint8)
    actual = decoded(MXFP4Weight(ones, scales.view(1, 256, 1)), kernel_device)
    torch.testing.assert_close(actual, scales.view(torch.float8_e8m0fnu).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rank", [8, 136])
def test_adapters_on_dense_weights(kernel_device, rank):
    rows = Rows(MANY, kernel_device, rank=rank)
    rows.matmul(72, 40)
    rows.input_grad(24, 72)
    rows.activated(72, 40, parts=2)
    rows.activated(24, 40, parts=2, wanted=False)
    rows.activation_grad(40, 72)


def test_an_adapter_is_added_before_any_rounding(kernel_device):
    """The two terms cancel but for a part that 16 bits would lose."""
    x, weight = (torch.zeros(*shape, dtype=HALF, device=kernel_device) for shape in [(1, 8), (1, 8, 8)])
    x[0, :2], weight[0, :, 0], weight[0, :, 1] = 1, 4096, 1
    thin_weight = -weight * (weight > 1)
    offsets, out = torch.tensor([0, 1], dtype=torch.int32, device=kernel_device), torch.empty_like(x)
    dispatch.implementation("grouped_gemm", kernel_device).matmul(x, [weight], offsets, out, extra=(x, thin_weight))
    assert out.tolist() == [[1] * 8]


def test_thin_products_take_the_narrow_tile(kernel_device, monkeypatch):
    chosen, options = [], _plans.options
    monkeypatch.setattr(_plans, "options", lambda tiles, *kind: chosen.append(tiles) or options(tiles, *kind))
    rows = Rows(MANY, kernel_device)
    rows.matmul(16, 136)
    rows.weight_grad(136, 16, gathered=True)
    rows.weight_grad(16, 136, gathered=False)
    assert chosen == [_plans.NARROW] * 3


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
def test_tiles_with_and_without_descriptors(kernel_device, monkeypatch, card):
    if kernel_device.type == "cuda" and not dispatch.is_hopper(kernel_device):
        pytest.skip("needs the shared memory of a Hopper GPU")
    monkeypatch.setattr(_plans, "architecture", lambda device: card)
    rows = Rows(MANY, kernel_device)
    rows.input_grad(264, 264)
    rows.activated(136, 72)
    rows.activation_grad(72, 136)
    rows.weight_grad(136, 264, gathered=True)
    rows.weight_grad(136, 264, gathered=False)


@settings(max_examples=8)
@given(st.lists(st.sampled_from([0, 1, 63, 64, 65, 128]), min_size=1, max_size=5).filter(any))
def test_each_row_is_in_one_tile(kernel_device, sizes):
    Rows(sizes, kernel_device).matmul(16, 16)


def test_more_experts_and_row_tiles_than_one_pass_and_one_band_hold(kernel_device):
    skip_interpreted(kernel_device)
    Rows([0] * 255 + [7000, 1, 0, 129] + [2] * 300, kernel_device).matmul(520, 16)


def test_batch_invariance_keeps_one_tile_for_packed_weights(kernel_device):
    product = _plans.Product("matmul", _plans.architecture(kernel_device), HALF, 8, "ieee", "FP8", 512, 512, 1)
    assert _plans.choose(product) == _plans.FEW_ROWS
    previous = set_batch_invariant(True)
    try:
        assert _plans.choose(product) == _plans.choose(product._replace(mean_rows=10**6))
    finally:
        set_batch_invariant(previous)


def test_a_plan_can_be_serialised_for_tritons_compile_hooks(kernel_device):
    plan = _plans.options(_plans.NARROW, HALF, 8, "ieee", "DENSE")["PLAN"]
    assert json.loads(json.dumps(plan)) == plan != _plans.options(_plans.NARROW, HALF, 8, "ieee", "FP8")["PLAN"]


def test_a_compiled_kernel_runs_first_on_a_new_thread(kernel_device):
    """Such a thread has no CUDA context yet, and a descriptor needs one."""
    rows = Rows(MANY, kernel_device)
    ([weight], _), x, outs = rows.weights(1, 72, 40), rows.matrix(40), [rows.output(72), rows.output(72)]
    rows.gemm.matmul(x, [weight], rows.offsets, outs[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rows.gemm.matmul, x, [weight], rows.offsets, outs[1]).result()
    assert_same_bits(outs[1][: rows.used], outs[0][: rows.used], "out")
