"""`LoRAWeight` against the layer's formula in float64, on weights that the test merges itself."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.functional import AccumulatedWeight, ClampedSwiGLU, grouped_experts, moe_experts, quantize_fp8
from tests.checks import assert_rows_close, dirty_memory, skip_interpreted
from tests.expert_checks import assert_located, assert_same_bits, column_major
from tests.functional.adapted_layer import (
    adapted,
    check_adapted,
    each_base,
    expected_adapted,
    factors,
    frozen_base,
    over,
    tolerance,
)
from tests.functional.experts_layer import compare, formula, make_layer, step
from tests.functional.packed_layer import FORMATS, WEIGHTS, first_tokens
from tests.functional.sorted_layer import sorted_formula, sorted_layer


def ragged_layer(device, tokens=300, **options):
    """Expert 1 has no rows, and some slots are skipped."""
    layer = make_layer(device, tokens, **options)
    ids = layer["expert_ids"]
    ids[ids == 1] = 0
    ids[1::7, -1] = -1
    return layer


@pytest.mark.parametrize("rank", [1, 3, 8, 16, 17, 63, 64, 65, 100, 128, 255, 256])
def test_any_rank(device, rank):
    layer = ragged_layer(device, hidden=136, features=200)
    check_adapted(layer | factors(layer, rank))


@pytest.mark.parametrize(
    "gate, names",
    [
        ("concatenated", ["w_up"]),
        ("concatenated", ["w_down"]),
        ("interleaved", ["w_up", "w_down"]),
        (None, ["w_up", "w_down"]),
        ("separate", ["w_gate"]),
        ("separate", ["w_up"]),
        ("separate", ["w_gate", "w_up", "w_down"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else value,
)
def test_each_projection(kernel_device, gate, names):
    skip_interpreted(kernel_device, len(names) < 2 or gate is None)
    layer = ragged_layer(
        kernel_device, 12, hidden=40, features=24, experts=3, gate=gate, biased=True, dtype=torch.float16
    )
    for rank, name in zip((5, 16, 9), names):
        layer |= factors(layer, rank, [name])
    check_adapted(layer)


@each_base
@pytest.mark.parametrize("gate, rank", [("concatenated", 16), ("interleaved", 72), ("separate", 5), (None, 256)])
def test_each_base(device, base, gate, rank):
    layer = ragged_layer(device, hidden=256, features=384, gate=gate, biased=gate != "concatenated")
    layer, values = over(base, layer | {"activation": ClampedSwiGLU() if gate == "interleaved" else "silu"})
    check_adapted(layer | factors(layer, rank, dtype=torch.float32), values)


@pytest.mark.parametrize("base", FORMATS)
def test_packed_bases_in_float16(kernel_device, base):
    skip_interpreted(kernel_device, base != "int4")
    layer, values = over(base, make_layer(kernel_device, 12, hidden=64, features=32, experts=2, dtype=torch.float16))
    check_adapted(layer | factors(layer, 12), values)


@each_base
def test_decoding(device, base):
    layer, values = over(base, make_layer(device, 128, hidden=256, features=128, experts=8, biased=True))
    layer |= factors(layer)
    expected = expected_adapted({**layer, **(values or {})}, layer["x"], ["x"])["out"]
    for tokens in (1, 2, 5, 16, 17, 128):
        dirty_memory(device)
        out = adapted()(**first_tokens(layer, tokens))
        assert_located(out, expected[:tokens], f"{tokens} tokens", tolerance(out.dtype))


@pytest.mark.parametrize(
    "rows, adapters",
    [
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float32),
        (torch.float32, torch.float64),
        (torch.float64, torch.float64),
    ],
    ids=str,
)
def test_dtypes(device, rows, adapters):
    layer = ragged_layer(device, dtype=rows, biased=True)
    check_adapted(layer | factors(layer, 12, dtype=adapters))


def test_narrow_factors_are_scaled_without_rounding(device):
    layer = make_layer(device, dtype=torch.float32)
    check_adapted(layer | factors(layer, dtype=torch.bfloat16), trained=["x"])


def test_autocast(device):
    layer = make_layer(device, dtype=torch.float32, biased=True)
    layer |= factors(layer)
    with torch.autocast(device.type, torch.bfloat16):
        results = step(layer, function=adapted(), trained=frozen_base(layer))
    assert results["out"].dtype == torch.bfloat16 and results["w_up.a"].dtype == torch.float32
    expected = expected_adapted(layer, torch.ones_like(layer["x"]), frozen_base(layer))
    compare(results, expected, 2e-2, whole_experts=True)


@pytest.mark.parametrize("gate", ["concatenated", "separate"])
def test_any_strides(device, gate):
    """Transposed bases, peft's order of B, and factors that start off a 16-byte boundary."""
    layer = ragged_layer(device, gate=gate)
    layer |= {name: column_major(layer[name]) for name in WEIGHTS if name in layer} | factors(layer)
    check_adapted(layer)
    layer["w_up.b"] = layer["w_up.b"].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    layer["w_up.a"] = column_major(layer["w_up.a"])
    b = layer["w_down.b"]
    layer["w_down.b"] = torch.cat([b.new_zeros(1), b.flatten()])[1:].view_as(b)
    check_adapted(layer)


def test_one_factor_for_all_experts(device):
    layer = make_layer(device)
    layer |= factors(layer)
    shared = layer["w_up.a"][:1].float().requires_grad_()
    layer["w_up.a"] = shared.expand(4, -1, -1)
    adapted()(**layer).backward(layer["x"])
    expected = expected_adapted(layer, layer["x"], ["w_up.a"])["w_up.a"].sum(0, keepdim=True)
    assert_rows_close(shared.grad, expected, tolerance(torch.bfloat16))


@pytest.mark.parametrize("gate", ["concatenated", "separate"])
def test_several_adapters_add_up(device, gate):
    layer = ragged_layer(device, gate=gate)
    check_adapted(layer | factors(layer, 5) | factors(layer, 8, dtype=torch.float32, suffix="2"), slack=1.3)


@pytest.mark.parametrize("base", ["dense", "int4"])
@pytest.mark.parametrize("gate", ["concatenated", "separate", None])
def test_an_activation_that_is_not_fused(device, base, gate):
    layer, values = over(base, ragged_layer(device, hidden=128, features=64, gate=gate, biased=True))
    check_adapted(layer | factors(layer, 9) | {"activation": torch.tanh}, values, slack=1.3)


@pytest.mark.parametrize(
    "trained",
    ["x", "expert_weights", "w_up.a", "w_up.b", "w_down.a", "w_down.b", "w_up w_down", "w_up w_up.a w_down w_down.b"],
)
def test_any_choice_of_gradients(device, trained):
    layer = ragged_layer(device, biased=True)
    check_adapted(layer | factors(layer), trained=trained.split())


def test_a_base_whose_gradient_accumulates(device):
    layer = ragged_layer(device)
    layer |= factors(layer)
    grad, trained = torch.randn_like(layer["x"]), frozen_base(layer)
    expected = expected_adapted(layer, grad, list(layer))
    buffers = {name: torch.zeros_like(layer[name], dtype=torch.float32) for name in ("w_up", "w_down")}
    layer |= {name: AccumulatedWeight(layer[name], into) for name, into in buffers.items()}
    results = step(layer, grad, function=adapted(), trained=trained)
    compare(results | buffers, expected, tolerance(torch.bfloat16), whole_experts=True)


@each_base
@pytest.mark.parametrize("weighted", [True, False], ids=["weighted", "plain"])
def test_sorted_rows(device, base, weighted):
    """The spare rows and their weights are NaN."""
    layer, values = over(base, sorted_layer(device, weighted=weighted, hidden=128, features=64, biased=True))
    check_adapted(layer | factors(layer, 7), values, functions=(grouped_experts, sorted_formula))


def test_max_rows_and_out(device):
    layer = ragged_layer(device)
    layer |= factors(layer)
    bound = int((layer["expert_ids"] >= 0).sum())
    results = check_adapted(layer, functions=(functools.partial(moe_experts, max_rows=bound), formula))
    x = layer["x"].clone()
    assert adapted()(**layer | {"x": x}, out=x) is x
    assert_rows_close(x, results["out"])


@pytest.mark.parametrize("base", ["dense", "fp8"])
def test_precision_fp8_allows_rounding_and_keeps_the_adapters(device, base):
    layer, values = over(base, ragged_layer(device, hidden=256, features=128))
    in_fp8 = functools.partial(moe_experts, precision="fp8")
    check_adapted(layer | factors(layer), values, functions=(in_fp8, formula), slack=7)


def test_a_base_that_is_cast_for_training(device):
    def with_casts(w_up, w_down, **layer):
        cast = (dataclasses.replace(each, base=quantize_fp8(each.base, trainable=True)) for each in (w_up, w_down))
        return moe_experts(**layer, **dict(zip(("w_up", "w_down"), cast)), precision="fp8")

    layer = ragged_layer(device, hidden=256, features=128)
    layer |= factors(layer)
    check_adapted(layer, trained=list(layer), functions=(with_casts, formula), slack=7)


@pytest.mark.parametrize("tokens", [0, 9])
def test_no_rows_give_zero_gradients(device, tokens):
    layer = make_layer(device, tokens)
    layer["expert_ids"].fill_(-1)
    results = step(layer | factors(layer), function=adapted())
    assert "w_down.b" in results and not any(result.any() for result in results.values())


def test_the_factors_of_an_idle_expert_are_never_read(device):
    layer = ragged_layer(device)
    adapters = factors(layer, 24)
    expected = step(layer | adapters, function=adapted())
    for factor in adapters.values():
        factor[1] = torch.nan
    for name, result in step(layer | adapters, function=adapted()).items():
        assert_same_bits(result, expected[name], name)


def test_a_fresh_adapter_changes_nothing_and_learns(device):
    """B starts at zero."""
    layer = make_layer(device)
    adapters = {name: factor * name.endswith("a") for name, factor in factors(layer).items()}
    results = check_adapted(layer | adapters)
    assert_rows_close(results["out"], step(layer)["out"], 4e-3)
    assert results["w_up.b"].any() and not results["w_up.a"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("base, rank", [("dense", 16), ("dense", 136), ("mxfp4", 16), ("int4", 64), ("fp8", 16)])
@pytest.mark.parametrize("experts", [2, 64])
def test_many_tiles_repeat_bit_for_bit(base, rank, experts):
    """Two experts have groups of thousands of rows, which a thin gradient may split."""
    layer, values = over(base, make_layer("cuda", 6000, hidden=640, features=384, experts=experts, biased=True))
    layer |= factors(layer, rank)
    check_adapted(layer, values)
    first, *others = (step(layer, layer["x"], function=adapted(), trained=frozen_base(layer)) for _ in range(4))
    for results in others:
        for name, result in results.items():
            assert_same_bits(result, first[name], name)


@given(
    sizes=st.fixed_dictionaries(
        {
            "tokens": st.integers(20, 200),
            "hidden": st.sampled_from([24, 33, 64, 136]),
            "features": st.sampled_from([16, 27, 72, 128]),
            "experts": st.integers(1, 6),
            "top_k": st.integers(1, 3),
            "gate": st.sampled_from(["concatenated", "interleaved", "separate", None]),
            "biased": st.booleans(),
        }
    ),
    ranks=st.fixed_dictionaries({}, optional=dict.fromkeys(WEIGHTS, st.integers(1, 256))),
)
def test_random_layers(device, sizes, ranks):
    torch.manual_seed(0)
    layer = make_layer(device, **sizes, dtype=torch.float16)
    for name, rank in ranks.items():
        layer |= factors(layer, rank, [name], torch.float32)
    check_adapted(layer, slack=2)


def test_a_rank_of_several_steps_in_float32(kernel_device):
    layer = make_layer(kernel_device, 8, hidden=16, features=16, experts=1, top_k=1, dtype=torch.float32)
    check_adapted(layer | factors(layer, 70 if kernel_device.type == "cpu" else 201, ["w_up"]))
