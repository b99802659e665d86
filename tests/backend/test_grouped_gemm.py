"""The four grouped matrix products of each backend, against float64.

Every operand lies inside a larger buffer of NaN and has NaN in its spare rows; every output lies between guards.
"""

import dataclasses
import itertools
import math
import random

import pytest
import torch

from megablocks.backend import dispatch
from megablocks.backend.activation import Activation, Function, Gate
from tests.checks import TOLERANCE
from tests.expert_checks import CPU, CUDA, TRITON, activate, assert_located, assert_same_bits, on

NAN = float("nan")
GUARD = 12288.0  # exact in every dtype, and far from any result
GATES = {None: Gate.NONE, "concatenated": Gate.CONCATENATED, "interleaved": Gate.INTERLEAVED}
CLAMP = (1.702, 1.25)  # a limit that standard normal values often pass


@dataclasses.dataclass
class Case:
    sizes: list
    inner: int
    outer: int
    spare: int = 0
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "one_tile": Case([128], 64, 256),
    "small": Case([3, 0, 37], 72, 40, spare=8, dtype=torch.float16),
    "narrow": Case([0, 128, 0], 8, 8),
    "no_rows": Case([0, 0, 0], 72, 40, spare=16, dtype=torch.float16),
    "tile_edges": Case([127, 128, 129, 0, 63, 64, 65, 1, 255, 256, 257, 191, 193, 385], 200, 320, spare=70),
    "float16": Case([300, 0, 0, 17, 513], 320, 200, dtype=torch.float16),
    "wide": Case([130, 70, 0, 300], 2880, 2880, spare=1),
    "few_blocks": Case([70, 0, 131], 520, 520),  # five tiles share the sums of a box of y, and three those of x
    "many_tiles": Case(random.Random(0).choices(range(900), k=40), 136, 776, spare=300),
    "many_groups": Case(random.Random(1).choices([0, 0, 1, 2, 7, 70], k=600), 64, 72),
    "long_group": Case([0, 20_000, 1], 72, 264),
    "long_groups": Case([9_001, 0, 30_000, 70, 4_097], 328, 264, spare=9),  # cut into pieces, with a filler
    "thin": Case([9_000, 0, 129, 7_000] + [40] * 20, 2056, 16),  # gathered in several rounds
    "odd": Case([131, 0, 2], 35, 67, spare=3, dtype=torch.float32),
    "float64": Case([5, 0, 70], 19, 21, spare=3, dtype=torch.float64),
    "race": Case([128, 256] * 4, 768, 2048),
}
ALIGNED = [name for name in CASES if name not in ("odd", "float64", "race")]
# Triton compiles for each dtype and alignment, so it takes few cases.
every_shape = on([(CPU, ["small", "no_rows", "odd"]), (TRITON, ["small", "no_rows"]), (CUDA, ALIGNED)], CASES)
one_shape = on([(CPU, ["small"]), (TRITON, ["small"]), (CUDA, ["tile_edges", "float16"])], CASES)
layouts = pytest.mark.parametrize("layout", ["row_major", "column_major"])


class Problem:
    """Makes the operands of one case, runs a product on them and checks it."""

    def __init__(self, case, device):
        self.case, self.device, self.experts = case, device, len(case.sizes)
        bounds = [0, *itertools.accumulate(case.sizes)]
        self.groups = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
        self.used, self.rows = bounds[-1], bounds[-1] + case.spare
        self.gemm, self.guards = dispatch.implementation("grouped_gemm", device), []

    def random(self, *shape, scale=1.0, pitch=8):
        buffer = self._full((*shape[:-2], shape[-2] + 2, shape[-1] + pitch), NAN)
        view = buffer[..., 1:-1, : shape[-1]]
        return view.copy_(torch.randn(shape, device=self.device) * scale)

    def matrix(self, columns, pitch=8):
        matrix = self.random(self.rows, columns, pitch=pitch)
        matrix[self.used :] = NAN
        return matrix

    def first_operand(self, columns, gathered):
        """(x, gather, the rows that they stand for in float64). Only spare rows gather token 0, which is NaN."""
        if not gathered:
            x = self.matrix(columns)
            return x, None, x[: self.used].double()
        x = self.random(self.rows // 3 + 2, columns)
        gather = torch.randint(1, len(x), (self.rows,), dtype=torch.int32, device=self.device)
        x[0], gather[self.used :] = NAN, 0
        return x, gather, x[gather[: self.used]].double()

    def weight(self, outer, inner, layout):
        if layout == "row_major":
            weight = self.random(self.experts, outer, inner, scale=inner**-0.5)
        else:
            weight = self.random(self.experts, inner, outer, scale=inner**-0.5).mT
        weight[self.offsets.diff() == 0] = NAN
        return weight

    def row_weights(self):
        weights = torch.rand(self.rows, dtype=torch.promote_types(self.case.dtype, torch.float32), device=self.device)
        weights[self.used :] = NAN
        return weights + 0.5

    def output(self, *shape):
        size, margin = math.prod(shape), 256 * shape[-1]
        buffer = self._full((size + 2 * margin,), GUARD)
        self.guards += [buffer[:margin], buffer[margin + size :]]
        return buffer[margin : margin + size].fill_(NAN).view(shape)

    def project(self, rows, weight, bias=None):
        bias = weight.new_zeros(weight.shape[:2]) if bias is None else bias
        weight, bias = weight.double(), bias.double()
        return torch.cat([torch.addmm(bias[e], rows[group], weight[e].T) for e, group in enumerate(self.groups)])

    def check(self, actual, expected, name):
        assert_located(actual[: self.used], expected, name, offsets=self.offsets)

    def check_guards(self):
        for index, guard in enumerate(self.guards):
            touched = (guard != GUARD).nonzero().flatten().tolist()
            side = "after" if index % 2 else "before"
            assert not touched, f"{len(touched)} writes in the {len(guard)} elements {side} an output: {touched[:8]}"

    def _full(self, shape, value):
        return torch.full(shape, value, dtype=self.case.dtype, device=self.device)

    # Each of the following checks one product, and returns a function that runs it again and gives its results.

    def matmul(self, layout="row_major", parts=1, gathered=False, biased=False):
        inner, outer = self.case.inner, self.case.outer
        x, gather, rows = self.first_operand(parts * inner, gathered)
        weights = [self.weight(outer, inner, layout) for _ in range(parts)]
        bias = self.random(self.experts, outer, pitch=0) if biased else None
        out = self.output(self.rows, outer)

        def run():
            self.gemm.matmul(x, weights, self.offsets, out, gather=gather, bias=bias)
            return [out[: self.used]]

        run()
        self.check(out, self.project(rows, torch.cat(weights, 2), bias), "out")
        self.check_guards()
        return run

    def activated_matmul(self, layout="row_major", gate="concatenated", function="silu", biased=False):
        inner, features = self.case.inner, self.case.outer
        parts, gate = (2, "concatenated") if gate == "separate" else (1, gate)
        columns = features if gate is None else 2 * features
        x, gather, rows = self.first_operand(inner, True)
        weights = [self.weight(columns // parts, inner, layout) for _ in range(parts)]
        bias = self.random(self.experts, columns, pitch=0) if biased else None
        preact, activated = self.output(self.rows, columns), self.output(self.rows, features)
        options = {"gather": gather, "bias": bias, "activation": kernel_activation(function, gate)}

        def run(preact=preact, activated=activated):
            gemm = self.gemm
            gemm.activated_matmul(x, weights, self.offsets, preact, activated, **options)
            return [out[: self.used] for out in (preact, activated) if out is not None]

        run()
        self.check(preact, self.project(rows, torch.cat(weights, 1), bias), "preact")
        self.check(activated, activate(preact[: self.used].double(), function, gate), "activated")
        self.check_guards()
        return run

    def activation_grad_matmul(self, layout="column_major", gate="concatenated", function="silu"):
        hidden, features = self.case.inner, self.case.outer
        grad, gather, rows = self.first_operand(hidden, True)
        weight = self.weight(features, hidden, layout)
        preact = self.matrix(features if gate is None else 2 * features, pitch=0)
        row_weights = self.row_weights()
        options = {"gather": gather, "activation": kernel_activation(function, gate)}

        def run():
            gemm = self.gemm
            results = gemm.activation_grad_matmul(grad, weight, self.offsets, preact, row_weights, **options)
            return [result[: self.used] for result in results]

        leaf, scale = preact[: self.used].double().requires_grad_(), row_weights[: self.used, None]
        activated = activate(leaf, function, gate)
        terms = activated * self.project(rows, weight)
        grad_preact, weighted, partials = run()
        self.check(grad_preact, torch.autograd.grad((terms * scale).sum(), leaf)[0], "grad_preact")
        self.check(weighted, activated * scale, "weighted")
        # A sum may cancel, so its error is measured against the size of its terms.
        assert partials.dtype == row_weights.dtype
        size = terms.norm(dim=1)
        sums, expected = torch.stack([partials.sum(1), size], 1), torch.stack([terms.sum(1), size], 1)
        assert_located(sums, expected, "sum of partials", TOLERANCE[self.case.dtype], self.offsets)
        return run

    def weight_grad_matmul(self, layout="row_major", parts=1, gathered=True, sum_of="x", weighted=True):
        inner, outer = self.case.inner, self.case.outer
        x, gather, rows = self.first_operand(inner, gathered)
        y = self.matrix(parts * outer)
        row_weights = self.row_weights() if weighted else None
        options = {"gather": gather, "sum_of": sum_of, "row_weights": row_weights}
        if layout == "row_major":
            outs = [self.output(self.experts, inner, outer) for _ in range(parts)]
        else:
            outs = [self.output(self.experts, outer, inner).mT for _ in range(parts)]

        def run():
            sums = self.gemm.weight_grad_matmul(x, y, self.offsets, outs, **options)
            return outs if sums is None else [*outs, sums]

        results = run()
        expected = torch.stack([rows[group].T @ y[group].double() for group in self.groups])
        assert_located(torch.cat(outs, 2), expected, "outs")
        assert len(results) == parts + bool(sum_of)
        if sum_of:
            terms = rows if sum_of == "x" else y[: self.used].double()
            terms = terms * row_weights[: self.used, None] if weighted else terms
            assert_located(results[-1], torch.stack([terms[group].sum(0) for group in self.groups]), "sums")
        self.check_guards()
        return run


PRODUCTS = [Problem.matmul, Problem.activated_matmul, Problem.activation_grad_matmul, Problem.weight_grad_matmul]
products = pytest.mark.parametrize("product", PRODUCTS)


def kernel_activation(function, gate):
    if function == CLAMP:
        return Activation(Function.CLAMPED_SWIGLU.value, GATES[gate].value, *CLAMP)
    return Activation(Function[function.upper()].value, GATES[gate].value)


@every_shape
@layouts
@pytest.mark.parametrize("parts, gathered, biased", [(1, False, False), (1, False, True), (2, False, False)])
def test_matmul(kernel_device, case, layout, parts, gathered, biased):
    Problem(case, kernel_device).matmul(layout, parts, gathered, biased)


@one_shape
@pytest.mark.parametrize("layout, parts", [("row_major", 2), ("column_major", 1)])
def test_gathered_matmul(kernel_device, case, layout, parts):
    Problem(case, kernel_device).matmul(layout, parts, gathered=True, biased=True)


@every_shape
@layouts
@pytest.mark.parametrize("gate", [*GATES, "separate"])
def test_activated_matmul(kernel_device, case, layout, gate):
    Problem(case, kernel_device).activated_matmul(layout, gate, biased=(layout == "row_major") == (gate is None))


@every_shape
@layouts
@pytest.mark.parametrize("gate", GATES)
def test_activation_grad_matmul(kernel_device, case, layout, gate):
    Problem(case, kernel_device).activation_grad_matmul(layout, gate)


@every_shape
@layouts
@pytest.mark.parametrize(
    "parts, gathered, sum_of", [(1, False, None), (1, True, None), (1, True, "x"), (1, True, "y"), (2, True, "y")]
)
def test_weight_grad_matmul(kernel_device, case, layout, parts, gathered, sum_of):
    Problem(case, kernel_device).weight_grad_matmul(layout, parts, gathered, sum_of, weighted=sum_of != "y")


@on([(CPU, ["small"]), (CUDA, ["tile_edges", "float16"])], CASES)
@pytest.mark.parametrize(
    "function, gate",
    [
        *itertools.product(["identity", "gelu", "gelu_tanh", "relu", "relu2"], GATES),
        *itertools.product([CLAMP], ["concatenated", "interleaved"]),
    ],
    ids=str,
)
def test_activations(kernel_device, case, function, gate):
    problem = Problem(case, kernel_device)
    problem.activated_matmul(gate=gate, function=function, biased=True)
    problem.activation_grad_matmul(gate=gate, function=function)


@on([(TRITON, ["small"])], CASES)
@pytest.mark.parametrize(
    "function, gate", list(zip(["identity", "gelu", CLAMP, "gelu_tanh", "relu", "relu2"], [*GATES] * 2)), ids=str
)
def test_triton_activations(kernel_device, case, function, gate):
    """Each function once: there a function and a gate form are independent, and every pair would compile anew."""
    test_activations(kernel_device, case, function, gate)


@one_shape
@pytest.mark.parametrize("gate", [None, "interleaved", "separate"])
def test_either_output_may_be_left_out(kernel_device, case, gate):
    problem = Problem(case, kernel_device)
    run = problem.activated_matmul(gate=gate, biased=gate is None)
    preact, activated = run()
    assert_same_bits(run(problem.output(problem.rows, preact.shape[1]), None)[0], preact, "preact alone")
    assert_same_bits(run(None, problem.output(problem.rows, case.outer))[0], activated, "activated alone")
    problem.check_guards()


@on([(TRITON, ["odd", "float64", *(["tile_edges"] if torch.cuda.is_available() else [])])], CASES)
@products
def test_other_dtypes_and_unaligned_sizes(kernel_device, case, product):
    product(Problem(case, kernel_device))


@one_shape
@pytest.mark.parametrize("poisoned", [0, 1])
def test_a_group_of_nan_leaves_its_neighbours_alone(kernel_device, case, poisoned):
    """The weight gradient reads whole tiles of rows, and 0 times NaN is NaN: both operands need a mask."""
    problem = Problem(case, kernel_device)
    x, y = problem.matrix(case.inner), problem.matrix(case.outer)
    weight = problem.weight(case.outer, case.inner, "row_major")
    gemm = problem.gemm
    filled = [expert for expert, size in enumerate(case.sizes) if size]
    rows, row_weights = torch.arange(problem.rows, dtype=torch.int32, device=kernel_device), problem.row_weights()

    def run():
        out, grads = torch.empty_like(y), [problem.output(problem.experts, case.inner, case.outer) for _ in range(2)]
        gemm.matmul(x, [weight], problem.offsets, out)
        y_sums = gemm.weight_grad_matmul(x, y, problem.offsets, grads[:1], sum_of="y")
        options = {"gather": rows, "sum_of": "x", "row_weights": row_weights}
        x_sums = gemm.weight_grad_matmul(x, y, problem.offsets, grads[1:], **options)
        kept = filled[1 - poisoned :: 2]
        return [(out[problem.groups[e]], grads[0][e], grads[1][e], x_sums[e], y_sums[e]) for e in kept]

    clean = run()
    for expert in filled[poisoned::2]:
        group = problem.groups[expert]
        x[group] = y[group] = row_weights[group] = weight[expert] = NAN
    names = ["out", "weight gradient", "gathered weight gradient", "sums of x", "sums of y"]
    for expert, before, after in zip(filled[1 - poisoned :: 2], clean, run()):
        for name, expected, actual in zip(names, before, after):
            assert_same_bits(actual, expected, f"{name} of group {expert}")


@on([(CUDA, ["race", "many_tiles"]), (TRITON, ["tile_edges"] if torch.cuda.is_available() else [])], CASES)
@products
def test_200_repeats_agree_bit_for_bit(kernel_device, case, product):
    run = product(Problem(case, kernel_device))
    first = [result.clone() for result in run()]
    # Nothing waits between launches, so that each overlaps the end of the one before.
    differences = [torch.zeros_like(result, dtype=torch.bool) for result in first]
    for _ in range(200):
        for result, expected, different in zip(run(), first, differences):
            different |= result != expected
            result.fill_(NAN)
    for index, (expected, different) in enumerate(zip(first, differences)):
        assert_same_bits(expected.masked_fill(different, NAN), expected, f"result {index}, NaN where a repeat differed")


@pytest.mark.hopper
@layouts
def test_hopper_kernel_takes_every_aligned_case(layout, monkeypatch):
    from megablocks.backend.cuda import grouped_gemm

    monkeypatch.setattr(grouped_gemm, "_triton", lambda: pytest.fail(f"{name} went to Triton"))
    for name in ALIGNED:
        case = dataclasses.replace(CASES[name], sizes=[1, 2])
        problem = Problem(case, torch.device("cuda"))
        x, weight = problem.matrix(case.inner), problem.weight(case.outer, case.inner, layout)
        grouped_gemm.matmul(x, [weight], problem.offsets, problem.output(problem.rows, case.outer))
