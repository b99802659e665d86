"""`moe_experts` and `grouped_experts` on FP8, INT4 and MXFP4 weights, against float64 on the values they stand for."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks import functional
from megablocks.functional import AccumulatedWeight, ClampedSwiGLU, FP8Weight, grouped_experts, moe_experts
from tests.checks import dirty_memory, skip_interpreted
from tests.expert_checks import assert_located, assert_same_bits
from tests.functional.experts_layer import assert_same_results, check, compare, formula, make_layer, step
from tests.functional.packed_layer import (
    FORMATS,
    PACKED_TOLERANCE,
    SCHEMES,
    WEIGHTS,
    check_packed,
    first_tokens,
    pack,
    packed_layer,
)
from tests.functional.sorted_layer import sorted_formula, sorted_layer
from tests.functional.test_moe_experts_runtime import RecordOperators

every_format = pytest.mark.parametrize("format", FORMATS)
DEEPSEEK = ClampedSwiGLU(1.0, 10.0, 0.0)


def small(device):
    """Sizes for `kernel_device`: on a GPU its tiles, and in the interpreter as little as has several scales."""
    return {} if device.type == "cuda" else {"tokens": 20, "hidden": 160, "features": 96, "dtype": torch.float16}


def tokens_for(device):
    return 300 if device.type == "cuda" else 24


def far_past_the_limit(*layers):
    """Two thirds of the columns get a bias of ±20. None lies so near the limit that rounding would change its slope."""
    shift = 20 * torch.randint_like(layers[0]["up_bias"], -1, 2)
    for layer in layers:
        layer["up_bias"] = layer["up_bias"] + shift


@pytest.mark.parametrize("precision", [None, "fp8"])
@every_format
def test_float64_rows_are_not_rounded(format, precision):
    packed, dense = pack(make_layer("cpu", 12, 64, 32, dtype=torch.float64), FORMATS[format])
    trained = ["x", "expert_weights"]
    expected = step(dense, function=formula, trained=trained)
    compare(step({**packed, "precision": precision}, trained=trained), expected, 1e-6)  # weights expand to float32


@pytest.mark.parametrize("widths", [(256, 384), (320, 320)], ids=["whole", "partial"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(device, scheme, widths):
    tokens = 2000 if device.type == "cuda" else 24
    check_packed(*packed_layer(device, SCHEMES[scheme], tokens, *widths, experts=3), moe_experts)


@pytest.mark.parametrize(
    "scheme, gate, activation",
    [
        ("fp8-block-float32", "concatenated", "silu"),
        ("fp8-block-float8_e8m0fnu", "separate", DEEPSEEK),
        ("fp8-row-bfloat16", "interleaved", "gelu"),
        ("fp8-expert-float16", None, torch.sin),
        ("int4-32-bfloat16", "concatenated", "silu"),
        ("int4-64-float16", "interleaved", DEEPSEEK),
        ("int4-128-float32", "separate", "gelu_tanh"),
        ("mxfp4", "interleaved", ClampedSwiGLU()),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_implementation(kernel_device, scheme, gate, activation):
    layers = packed_layer(kernel_device, SCHEMES[scheme], gate=gate, activation=activation, **small(kernel_device))
    if isinstance(activation, ClampedSwiGLU):
        far_past_the_limit(*layers)
    check_packed(*layers, moe_experts)


@pytest.mark.parametrize("widths", [(256, 128), (192, 320)], ids=["whole", "partial"])
@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate", None])
@every_format
def test_every_gate(device, format, gate, widths):
    layers = packed_layer(device, FORMATS[format], tokens_for(device), *widths, gate=gate, biased=widths[0] == 256)
    check_packed(*layers, moe_experts)


@pytest.mark.parametrize(
    "activation",
    ["gelu", "gelu_tanh", "relu2", ClampedSwiGLU(), DEEPSEEK, torch.tanh],
    ids=["gelu", "gelu_tanh", "relu2", "clamped", "clamped-no-offset", "callable"],
)
@every_format
def test_every_activation(device, format, activation):
    layers = packed_layer(device, FORMATS[format], tokens_for(device), 256, 128, activation=activation)
    if isinstance(activation, ClampedSwiGLU):
        far_past_the_limit(*layers)
    check_packed(*layers, moe_experts)


@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate"])
def test_the_clamped_gate_without_an_offset_on_dense_weights(kernel_device, gate):
    layer = {**make_layer(kernel_device, gate=gate, biased=True, **small(kernel_device)), "activation": DEEPSEEK}
    far_past_the_limit(layer)
    check(layer, whole_experts=True)
    for tokens in (1, 16):
        few = first_tokens(layer, tokens)
        assert_located(moe_experts(**few), formula(**few), f"{tokens} tokens without autograd")


@every_format
def test_a_callable_that_changes_the_width(device, format):
    def gated(rows):
        return torch.tanh(rows[:, :128]) * rows[:, 128:]

    layer = make_layer(device, tokens_for(device), 256, 128, biased=True)
    check_packed(*pack({**layer, "gate": None, "activation": gated}, FORMATS[format]), moe_experts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@every_format
def test_other_dtypes(device, format, dtype):
    check_packed(*packed_layer(device, FORMATS[format], tokens_for(device), 256, 128, dtype=dtype), moe_experts)


@pytest.mark.parametrize(
    "scheme, widths",
    [
        ("fp8-block-float32", (200, 200)),
        ("fp8-block-float32", (131, 67)),
        ("fp8-row-float32", (144, 80)),
        ("int4-32-bfloat16", (200, 200)),
        ("int4-128-bfloat16", (136, 72)),
        ("mxfp4", (224, 96)),
    ],
    ids=str,
)
def test_awkward_widths(kernel_device, scheme, widths):
    sizes = {**small(kernel_device), "hidden": widths[0], "features": widths[1]}
    check_packed(*packed_layer(kernel_device, SCHEMES[scheme], **sizes), moe_experts)


@given(
    scheme=st.sampled_from(list(SCHEMES)),
    gate=st.sampled_from(["concatenated", "interleaved", "separate", None]),
    widths=st.tuples(st.integers(2, 7), st.integers(2, 7)),
    experts=st.integers(3, 9),
    tokens=st.integers(24, 400),
    top_k=st.integers(2, 4),
)
def test_any_size(device, scheme, gate, widths, experts, tokens, top_k):
    torch.manual_seed(0)
    unit, tokens = (64, tokens) if device.type == "cuda" else (32, 24)
    options = {"gate": gate, "experts": experts, "top_k": top_k}
    check_packed(*packed_layer(device, SCHEMES[scheme], tokens, *(unit * w for w in widths), **options), moe_experts)


@pytest.mark.gpu
@every_format
def test_long_groups_and_deep_products(format):
    check_packed(*packed_layer("cuda", FORMATS[format], 3000, 2880, 768, experts=3), moe_experts)


@every_format
def test_outlier_channels_and_blocks_of_zeros(kernel_device, format):
    layer = make_layer(kernel_device, **{"tokens": 300, "hidden": 256, "features": 384, **small(kernel_device)})
    layer["x"][:, [3, 130]] *= 30
    for name in ("w_up", "w_down"):  # scattered: a result that one term makes has no bound on its relative error
        layer[name][torch.rand_like(layer[name], dtype=torch.float32) < 0.002] *= 10
    layer["w_up"][0, :128, :128] = layer["w_up"][1, :, 128:] = layer["w_down"][2, 128:] = layer["w_down"][3] = 0
    layer["x"][4] = 0
    quantize, dequantize = (getattr(functional, f"{verb}_{format}") for verb in ("quantize", "dequantize"))
    packed = {name: quantize(layer[name]) for name in ("w_up", "w_down")}
    dense = {name: dequantize(weight, torch.float64) for name, weight in packed.items()}
    check_packed({**layer, **packed}, {**layer, **dense}, moe_experts, slack=2)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_scales_of_zero(device, format):
    packed, dense = packed_layer(device, FORMATS[format], tokens_for(device))
    width = 128 if format == "fp8" else 32
    for name, group in (("w_up", 0), ("w_down", 1)):
        packed[name].scales[:, :, group] = dense[name][:, :, group * width : (group + 1) * width] = 0
    check_packed(packed, dense, moe_experts)


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20], ids=["small", "large"])
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_scales_far_from_one(device, format, factor):
    packed, dense = packed_layer(device, FORMATS[format], tokens_for(device), 256, 128, biased=False)
    packed["w_up"].scales.mul_(factor)
    dense["w_up"] *= factor
    packed["x"] = dense["x"] = packed["x"] / factor
    check_packed(packed, dense, moe_experts)


@pytest.mark.parametrize("tokens", [2, 300])
def test_every_fp8_code(device, tokens):
    """Subnormal ones too. Each token picks one column of `w_up`, and `w_down` is the identity."""
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn)  # but for the two NaNs
    columns = codes[:, None].expand(256, 256), torch.eye(256).to(codes.dtype)
    w_up, w_down = (FP8Weight(values[None].contiguous(), torch.ones(1, 2, 2)).to(device) for values in columns)
    x = torch.eye(256, dtype=torch.bfloat16, device=device)[torch.arange(tokens) % 256]
    ids = torch.zeros(tokens, 1, dtype=torch.int64, device=device)
    for sign in (1, -1):
        out = moe_experts(sign * x, ids, ids + 1.0, w_up, w_down, activation="relu", gate=None)
        assert_same_bits(out.cpu(), (sign * codes.bfloat16()).relu().expand(tokens, -1), "codes")


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_nan_scale_reaches_only_its_experts_tokens(device, format):
    layer, _ = packed_layer(device, FORMATS[format], 300, 256, 128)
    for tokens in (6, 300):
        few = first_tokens(layer, tokens)
        clean, hit = moe_experts(**few), (few["expert_ids"] == 2).any(1)
        weight = type(few["w_down"])(few["w_down"].values, few["w_down"].scales.clone())
        weight.scales[1:3] = torch.nan
        out = moe_experts(**{**few, "w_down": weight})
        assert out[hit].isnan().all() and torch.equal(out[~hit], clean[~hit])


@pytest.mark.parametrize("gate, activation", [("concatenated", "silu"), ("separate", torch.sin)], ids=["fused", "own"])
@every_format
def test_sorted_rows(kernel_device, format, gate, activation):
    skip_interpreted(kernel_device, when=gate == "separate")
    on_gpu = {"counts": [40, 0, 300, 7], "hidden": 256, "features": 320, "dtype": torch.bfloat16}
    sizes = on_gpu if kernel_device.type == "cuda" else {"counts": [9, 0, 20], "hidden": 160, "features": 64}
    layer = {**sorted_layer(kernel_device, gate=gate, biased=True, **sizes), "activation": activation}
    (packed, dense), grad = pack(layer, FORMATS[format]), torch.randn_like(layer["rows"])
    grad[sum(sizes["counts"]) :] = torch.nan
    trained, tolerance = ("rows", "row_weights", "up_bias", "down_bias"), PACKED_TOLERANCE[grad.dtype]
    dense.update({name: dense[name].double() for name in trained})
    expected = step(dense, grad.double(), function=sorted_formula, trained=trained)
    dirty_memory(kernel_device)
    compare(step(packed, grad, function=grouped_experts), expected, tolerance)
    assert_located(grouped_experts(**packed), expected["out"], "without autograd", tolerance)


@pytest.mark.parametrize("trained", ["x", "expert_weights", "up_bias", "down_bias"])
@every_format
def test_one_gradient_alone(device, format, trained):
    layer, _ = packed_layer(device, FORMATS[format], tokens_for(device), 128, 128)
    alone, together = step(layer, trained=[trained]), step(layer)
    compare(alone, {name: together[name] for name in alone})


@every_format
def test_no_tokens(device, format):
    results = step(packed_layer(device, FORMATS[format], 0, 128, 128)[0])
    assert results["out"].shape == results["x"].shape == (0, 128)
    assert not results["up_bias"].any() and not results["down_bias"].any()


@every_format
def test_autocast_max_rows_and_out(device, format):
    layer, _ = packed_layer(device, FORMATS[format], tokens_for(device), 128, 128)
    wide = {**layer, **{name: layer[name].float() for name in ("x", "up_bias", "down_bias")}}
    expected = step(layer)
    with torch.autocast(device.type, torch.bfloat16):
        compare(step(wide), expected)
    compare(step({**layer, "max_rows": int((layer["expert_ids"] >= 0).sum())}), expected)
    out = torch.empty_like(layer["x"])
    assert moe_experts(**layer, out=out) is out and torch.equal(out, moe_experts(**layer))


def held_bytes(layer):
    """By the tensors that autograd saves, beside those that were given."""
    given, saved = set(), {}
    for value in layer.values():
        tensors = [value.values, value.scales] if hasattr(value, "scales") else [value] * torch.is_tensor(value)
        given.update(tensor.data_ptr() for tensor in tensors)

    def pack_saved(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack_saved, lambda tensor: tensor):
        step(layer, trained=("x", "expert_weights", "up_bias", "down_bias"))
    return sum(size for address, size in saved.items() if address not in given)


@pytest.mark.parametrize("activation", ["silu", torch.sin], ids=["fused", "callable"])
@every_format
def test_backward_holds_what_it_does_for_dense_weights(device, format, activation):
    packed, dense = packed_layer(device, FORMATS[format], tokens_for(device), 128, 128, activation=activation)
    dense.update({name: dense[name].bfloat16() for name in ("w_up", "w_down")})
    assert 0 < held_bytes(packed) <= held_bytes(dense)


@pytest.mark.gpu
@every_format
def test_an_expanded_copy_is_bounded_and_not_kept(format):
    """In bfloat16 these weights would take 1.5 GiB."""
    layer, _ = packed_layer("cuda", FORMATS[format], 512, 2048, 1024, biased=False, experts=1)
    for name in ("w_up", "w_down"):
        tensors = (layer[name].values, layer[name].scales)
        layer[name] = type(layer[name])(*(t.expand(128, *t.shape[1:]).contiguous() for t in tensors))
    layer["expert_ids"].random_(128)
    layer["x"].requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = moe_experts(**layer)
    assert torch.cuda.memory_allocated() - before < 2**23  # the preact is 4 MiB, and the result 2
    out.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2**29 + 2**26


@pytest.mark.parametrize("format, activation", [("fp8", "silu"), ("int4", torch.sin), ("mxfp4", DEEPSEEK)], ids=FORMATS)
def test_compiles_whole_with_the_weights_made_inside(device, format, activation):
    layer, _ = packed_layer(device, FORMATS[format], 40, 128, 128, activation=activation)
    kind, tensors = type(layer["w_up"]), [(layer[name].values, layer[name].scales) for name in ("w_up", "w_down")]

    def run(w_up, w_down, **arguments):
        return moe_experts(w_up=kind(*tensors[0]), w_down=kind(*tensors[1]), **arguments)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for tokens in (40, 17):
        few = first_tokens(layer, tokens)
        assert_same_results(step(few, function=compiled), step(few))
    with torch.no_grad():
        assert_same_bits(compiled(**few), moe_experts(**few), "without autograd")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 300])
@every_format
def test_a_cuda_graph_follows_new_routing(format, tokens):
    layer, _ = packed_layer("cuda", FORMATS[format], tokens)

    def both():
        return {**step(layer), "inference": moe_experts(**layer)}

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both()
    for low, high in [(0, 4), (2, 3), (-1, 6)]:
        layer["expert_ids"].random_(low, high)
        layer["x"].normal_()
        graph.replay()
        assert_same_results(results, both())


@every_format
def test_meta_tensors(format):
    layer, _ = packed_layer("cpu", FORMATS[format], 5, 128, 128)
    layer = {name: value.to("meta") if hasattr(value, "to") else value for name, value in layer.items()}
    for name, result in step(layer).items():
        assert result.is_meta and result.shape == layer.get(name, layer["x"]).shape


@pytest.mark.parametrize("other", ["dense", "accumulated", *FORMATS])
@pytest.mark.parametrize("name", WEIGHTS)
@every_format
def test_a_mix_of_formats_is_refused(device, format, name, other):
    layer, dense = packed_layer(device, FORMATS[format], 2, 64, 64, gate="separate")
    weight = dense[name].bfloat16()
    if other == format:  # in place of another format, another size
        layer[name], message = FORMATS[format]((4, 64, 96))[0].to(device), "expected shape"
    elif other in FORMATS:
        layer[name], message = FORMATS[other](weight.shape)[0].to(device), r"expected an \w+Weight, as w_up is one"
    else:
        layer[name] = weight if other == "dense" else AccumulatedWeight(weight, weight.float())
        message = r"expected an? \w+, as w_up is one"
    with RecordOperators() as recorder, pytest.raises((TypeError, ValueError), match=rf"^w_\w+: {message}"):
        moe_experts(**layer)
    assert not recorder.calls


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_scales_that_ask_for_a_gradient_are_refused(device, format):
    layer, _ = packed_layer(device, FORMATS[format], 2, 64, 64)
    layer["w_down"].scales.requires_grad_()
    with pytest.raises(ValueError, match="w_down: expected frozen values and scales"):
        moe_experts(**layer)


@every_format
def test_a_change_between_forward_and_backward_is_noticed(device, format):
    layer, _ = packed_layer(device, FORMATS[format], 2, 64, 64)
    out = moe_experts(**{**layer, "x": layer["x"].requires_grad_()})
    layer["w_up"].scales.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_two_projections_may_be_scaled_differently(device):
    for up, down in [("fp8-row-bfloat16", "fp8-block-float32"), ("int4-128-float16", "int4-32-float32")]:
        make = functools.partial(packed_layer, device, tokens=tokens_for(device))
        layers = make(SCHEMES[up], gate="separate")
        for layer, other in zip(layers, make(SCHEMES[down], gate="separate")):
            layer.update(w_down=other["w_down"], w_gate=other["w_gate"])
        check_packed(*layers, moe_experts)
