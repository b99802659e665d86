"""Packed weights under so many rows that Hopper expands them for the dense GEMM."""

import pytest
import torch

from megablocks.functional import dequantize_mxfp4, grouped_experts, moe_experts, quantize_mxfp4
from tests.checks import dirty_memory, launches
from tests.functional.adapted_layer import adapted, check_adapted, factors, frozen_base, over
from tests.functional.experts_layer import assert_same_results, make_layer, step
from tests.functional.packed_layer import FORMATS, WEIGHTS, check_packed, pack, packed_layer
from tests.functional.sorted_layer import sorted_layer

pytestmark = pytest.mark.hopper
TOKENS = 3000


def expansions(function):
    return sum("expand<" in name for name in launches(function))


@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate", None])
@pytest.mark.parametrize("format", FORMATS)
def test_every_gate_at_widths_that_end_in_a_partial_tile(format, gate):
    packed, dense = packed_layer("cuda", FORMATS[format], TOKENS, 160, 96, gate=gate)
    check_packed(packed, dense, moe_experts)
    assert expansions(lambda: step(packed)) == (6 if gate == "separate" else 4)


@pytest.mark.parametrize("format", FORMATS)
def test_adapters(format):
    layer, values = over(format, make_layer("cuda", TOKENS, 256, 128, biased=True))
    check_adapted({**layer, **factors(layer, 24)}, values)


def test_sorted_rows_have_the_bits_of_dense_weights():
    layer = sorted_layer("cuda", [2500, 0, 900], dtype=torch.bfloat16, hidden=128, features=192, biased=True)
    packed, dense = pack(layer, FORMATS["mxfp4"])
    dense.update({name: dense[name].bfloat16() for name in ("w_up", "w_down")})
    dirty_memory("cuda")
    results = (step(each, function=grouped_experts, trained=["rows", "row_weights"]) for each in (packed, dense))
    assert_same_results(*results)


@pytest.mark.large
@pytest.mark.parametrize("gate", ["concatenated", "separate"])
def test_experts_take_turns_in_a_bounded_temporary(gate):
    """In bfloat16 the up weights take 1,184 MiB and the down weights half: three turns and two, none of them even."""
    layer = make_layer("cuda", 37 * 1500, 4096, 2048, experts=37, gate=gate, biased=True)
    layer.update(factors(layer, 8))
    packed = {**layer, **{name: quantize_mxfp4(layer[name]) for name in WEIGHTS if name in layer}}
    dense = {**layer, **{name: dequantize_mxfp4(packed[name]) for name in WEIGHTS if name in layer}}
    grad, results, peaks = torch.randn_like(layer["x"]), [], []

    def run(each):
        return step(each, grad, function=adapted(), trained=frozen_base(layer))

    for each in (packed, dense):
        dirty_memory("cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results.append(run(each))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert_same_results(*results)
    assert peaks[0] <= peaks[1] + 2**29
    assert expansions(lambda: run(packed)) == (16 if gate == "separate" else 10)
