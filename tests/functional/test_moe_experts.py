"""`moe_experts` and all its gradients, against float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megablocks.functional import ClampedSwiGLU, moe_experts
from tests.expert_checks import CPU, CUDA, TRITON, assert_located, assert_same_bits, column_major, on
from tests.functional.experts_layer import check, compare, expected_step, formula, make_layer, step

GATES = ["concatenated", "interleaved", "separate", None]
SHAPES = {
    "small": {"tokens": 48, "hidden": 72, "features": 40, "experts": 3, "dtype": torch.float16},
    "bfloat16": {"tokens": 301, "hidden": 72, "features": 192},
    "tiles": {"tokens": 1500, "hidden": 320, "features": 200, "experts": 7, "top_k": 3},
    "odd": {"tokens": 33, "hidden": 35, "features": 21, "experts": 3, "dtype": torch.float32},
    "unaligned": {"tokens": 200, "hidden": 1025, "features": 100},
    "float64": {"tokens": 9, "hidden": 19, "features": 21, "dtype": torch.float64},
    "fine": {"tokens": 2048, "hidden": 1536, "features": 256, "experts": 128, "top_k": 8},
    "gpt_oss": {"tokens": 512, "hidden": 2880, "features": 2880, "experts": 4, "top_k": 2},
}
fast_paths = on([(CPU, ["bfloat16"]), (CUDA, ["small", "tiles"])], SHAPES)


@on([(CPU, ["bfloat16", "odd", "float64"]), (TRITON, ["small", "odd"]), (CUDA, list(SHAPES))], SHAPES)
def test_output_and_gradients(kernel_device, case):
    check(make_layer(kernel_device, **case))


@fast_paths
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("transposed", [(), ("w_down",), ("w_gate", "w_up", "w_down")], ids=len)
def test_gate_forms_and_layouts(kernel_device, case, gate, biased, transposed):
    layer = make_layer(kernel_device, **case, gate=gate, biased=biased)
    layer.update({name: column_major(layer[name]) for name in transposed if name in layer})
    results = check(layer)
    assert all(results[name].stride() == layer[name].stride() for name in ("w_up", "w_down"))


@fast_paths
@pytest.mark.parametrize("gate", ["interleaved", None])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "relu2"])
def test_named_activations(kernel_device, case, gate, activation):
    check({**make_layer(kernel_device, **case, gate=gate), "activation": activation})


@pytest.mark.parametrize("gate", GATES[:3])
@pytest.mark.parametrize("limit", [7.0, 10.0])
def test_clamped_swiglu_honours_its_limit(device, gate, limit):
    layer = make_layer(device, gate=gate, biased=True)
    layer["up_bias"] = layer["up_bias"] + 20 * torch.randint_like(layer["up_bias"], -1, 2)
    check({**layer, "activation": ClampedSwiGLU(1.5, limit)}, whole_experts=True)


@pytest.mark.parametrize(
    "activation, name",
    [
        (F.silu, "silu"),
        (nn.SiLU(inplace=True), "silu"),
        (torch.relu, "relu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (functools.partial(F.gelu, approximate="tanh"), "gelu_tanh"),
    ],
)
def test_torch_functions_are_fused(device, activation, name):
    layer = make_layer(device)
    actual, expected = (step({**layer, "activation": choice}) for choice in (activation, name))
    for key in expected:
        assert_same_bits(actual[key], expected[key], key)


class DoubledSiLU(nn.SiLU):
    def forward(self, x):
        return 2 * F.silu(x)


def hooked_relu():
    module = nn.ReLU()
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    "activation",
    [torch.sin, lambda x: x.mul_(2), lambda x: x, DoubledSiLU(), hooked_relu()],
    ids=["function", "in_place", "identity", "subclass", "hooked"],
)
def test_other_callables_run_between_the_products(device, gate, activation):
    layer = make_layer(device, gate=gate, biased=True, dtype=torch.float16)
    layer["expert_ids"][::3, 0] = -1
    check({**layer, "activation": activation}, whole_experts=True)


def test_callable_may_change_the_width(device):
    layer = make_layer(device)
    check({**layer, "gate": None, "activation": lambda preact: F.glu(preact)})


def test_callable_parameters_get_gradients_from_real_rows_only(device):
    layer = make_layer(device, gate=None, biased=True, dtype=torch.float16)
    layer["expert_ids"][::2] = 99
    gains = [torch.ones(1, 104, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    grad = torch.randn_like(layer["x"])
    for gain, function in zip(gains, (moe_experts, formula)):
        out = function(**layer, activation=lambda x, gain=gain: torch.cos(x) * gain)
        out.backward(grad.to(out.dtype))
    assert_located(gains[0].grad, gains[1].grad, "gain", 2e-3)


@on([(CPU, ["small"]), (TRITON, ["small"]), (CUDA, ["small", "tiles"])], SHAPES)
@pytest.mark.parametrize("routing", ["skipped", "all_skipped", "one_expert", "repeated"])
def test_unusual_routing(kernel_device, case, routing):
    layer = make_layer(kernel_device, **case, biased=True)
    ids, experts = layer["expert_ids"], len(layer["w_up"])
    if routing == "skipped":
        ids[ids == 1], ids[0], ids[3, 0], ids[5, 1], ids[-1] = experts, experts, -1, 2**32, -(2**40)
    else:
        ids[:] = {"all_skipped": experts, "one_expert": 1, "repeated": ids[:, :1].clone()}[routing]
    skipped = (ids < 0) | (ids >= experts)
    # Nothing that is skipped may be read.
    layer["expert_weights"][skipped] = layer["x"][skipped.all(1)] = float("nan")
    for expert in set(range(experts)) - set(ids.flatten().tolist()):
        for name in ("w_up", "w_down", "up_bias", "down_bias"):
            layer[name][expert] = float("nan")
    assert not check(layer)["expert_weights"][skipped].any()


def test_a_token_of_nan_spoils_no_other(device):
    layer = make_layer(device)
    clean = step(layer)
    layer["x"][7] = float("nan")
    spoiled, others = step(layer), torch.arange(len(layer["x"])) != 7
    assert spoiled["out"][7].isnan().all()
    for name in ("out", "x", "expert_weights"):
        assert_same_bits(spoiled[name][others], clean[name][others], name)


@pytest.mark.parametrize(
    "ids, weights",
    [
        (torch.int32, torch.bfloat16),
        (torch.int16, torch.float16),
        (torch.int8, torch.float64),
        (torch.uint8, torch.float32),
    ],
    ids=str,
)
def test_routing_dtypes(device, ids, weights):
    layer = make_layer(device, biased=True)
    layer.update(expert_ids=layer["expert_ids"].to(ids), expert_weights=layer["expert_weights"].to(weights))
    check(layer, tolerance=1e-2)


def test_float64_with_narrow_routing_weights(device):
    layer = make_layer(device, **SHAPES["float64"])
    check({**layer, "expert_weights": layer["expert_weights"].bfloat16()})


def test_sum_over_experts_is_rounded_once(device):
    layer = make_layer(device, experts=8, top_k=8, biased=True)
    layer["w_down"].zero_(), layer["expert_weights"].fill_(1), layer["down_bias"].fill_(1)[0].fill_(256)
    layer["expert_ids"][:] = torch.arange(8)
    assert (moe_experts(**layer) == 264).all()


@pytest.mark.hopper
@pytest.mark.parametrize("gate", GATES[:3])
def test_the_derivative_is_applied_before_the_gradient_is_rounded(gate):
    """With a rounding before it too, the median row is off by 0.38%. A token's gradient may have any size."""
    layer = make_layer("cuda", 2048, 512, 328, experts=8, top_k=4, gate=gate)
    sizes = 2.0 ** torch.randint(-100, 100, (2048, 1), device="cuda")
    grad = (torch.randn_like(layer["x"]) * sizes).bfloat16()
    actual, expected = step(layer, grad)["x"].double(), expected_step(layer, grad)["x"]
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 3.6e-3 and errors.max() < 1e-2


@pytest.mark.parametrize("name", ["x", "expert_weights", "w_gate", "w_up", "w_down", "up_bias", "down_bias"])
def test_frozen_inputs(device, name):
    layer = make_layer(device, gate="separate", biased=True)
    grad = torch.randn_like(layer["x"])
    full = step(layer, grad)
    for trained in ({name}, set(full) - {name}):
        for key, result in step(layer, grad, trained=trained).items():
            # Without its weight's gradient, another kernel sums a bias's, in another order.
            if key.endswith("_bias") and f"w_{key.removesuffix('_bias')}" not in trained:
                assert_located(result, full[key].double(), key)
            else:
                assert_same_bits(result, full[key], key)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_inference(device, mode, tokens):
    layer = make_layer(device, tokens=tokens, biased=True)
    with mode():
        assert_located(moe_experts(**layer), formula(**layer), "out")


def every_other(tensor):
    return torch.stack([tensor, torch.full_like(tensor, 99)], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def broadcast(tensor):
    return tensor[:1].expand_as(tensor)


@pytest.mark.parametrize("view", [column_major, every_other, misaligned, broadcast])
@pytest.mark.parametrize(
    "names", [("x", "expert_ids", "expert_weights"), ("w_gate",), ("w_up", "w_down"), ("up_bias", "down_bias")], ids=str
)
def test_strides_and_alignment(device, view, names):
    layer = make_layer(device, gate="separate" if "w_gate" in names else "concatenated", biased=True)
    check({**layer, **{name: view(layer[name]) for name in names}}, whole_experts=True)


@pytest.mark.parametrize("view", [column_major, misaligned, lambda grad: grad.new_ones(()).expand_as(grad)])
def test_strides_of_the_gradient(device, view):
    layer = make_layer(device, biased=True)
    check(layer, view(torch.randn_like(layer["x"])), whole_experts=True)


def test_gate_and_up_as_halves_of_one_tensor(device):
    layer = make_layer(device)
    layer["w_gate"], layer["w_up"] = layer["w_up"].chunk(2, 1)
    check(layer)


@pytest.mark.parametrize("leading", [(), (2, 3, 4)])
def test_leading_dimensions(device, leading):
    flat = make_layer(device, tokens=24 if leading else 1)
    shaped = {name: flat[name].view(*leading, -1) for name in ("x", "expert_ids", "expert_weights")}
    grad = torch.randn_like(flat["x"])
    actual, expected = step({**flat, **shaped}, grad.view(*leading, -1)), step(flat, grad)
    assert actual["out"].shape == shaped["x"].shape
    for name, result in expected.items():
        assert_same_bits(actual[name].view(result.shape), result, name)


@pytest.mark.parametrize("narrow", [(), ("w_up", "w_down"), ("x",)], ids=str)
def test_autocast(device, narrow):
    rounded = make_layer(device, biased=True)
    floats = ("x", "w_up", "w_down", "up_bias", "down_bias")
    layer = {**rounded, **{name: rounded[name].float() for name in floats if name not in narrow}}
    grad = torch.randn_like(rounded["x"])
    results = step(layer, grad, function=torch.autocast(device.type, torch.bfloat16)(moe_experts))
    assert results["out"].dtype == torch.bfloat16
    assert all(results[name].dtype == layer[name].dtype for name in floats)
    compare(results, expected_step(rounded, grad), tolerance=1e-2)


@pytest.mark.parametrize("size", ["tokens", "top_k", "hidden", "features"])
@pytest.mark.parametrize("activation", ["silu", torch.sin])
def test_zero_sizes(kernel_device, size, activation):
    layer = make_layer(kernel_device, **{**SHAPES["small"], size: 0}, biased=True)
    check({**layer, "activation": activation}, whole_experts=True)


def test_backward_twice_and_inputs_untouched(device):
    layer = make_layer(device, biased=True)
    tensors = [value for value in layer.values() if torch.is_tensor(value)]
    grad = torch.randn_like(layer["x"])
    before = [tensor.clone() for tensor in (*tensors, grad)]
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    out = moe_experts(**layer)
    first, second = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, before, (*tensors, grad)))


def test_repeats_bit_for_bit(device):
    layer = make_layer(device, tokens=512, hidden=256, experts=16, top_k=8, biased=True)
    grad = torch.randn_like(layer["x"])
    first = step(layer, grad)
    for _ in range(20 if device.type == "cuda" else 1):
        for name, result in step(layer, grad).items():
            assert_same_bits(result, first[name], name)


@given(
    tokens=st.integers(0, 300),
    hidden=st.sampled_from([72, 136, 264]),
    features=st.sampled_from([40, 72, 136]),
    experts=st.integers(1, 9),
    top_k=st.integers(1, 4),
    gate=st.sampled_from(GATES),
    biased=st.booleans(),
    activation=st.sampled_from(["silu", "gelu", "gelu_tanh", "relu2"]),
    transposed=st.sets(st.sampled_from(["w_up", "w_down"])),
)
def test_any_layer(device, activation, transposed, **sizes):
    torch.manual_seed(0)
    layer = make_layer(device, **sizes, dtype=torch.float16)
    layer["expert_ids"].random_(-1, sizes["experts"] + 1)
    names = transposed | ({"w_gate"} & set(layer) if "w_up" in transposed else set())
    layer.update({name: column_major(layer[name]) for name in names}, activation=activation)
    check(layer, tolerance=4e-3, whole_experts=True)


@pytest.mark.large
@pytest.mark.parametrize("hidden, features", [(4096, 64), (64, 2048)], ids=["rows", "preact"])
def test_more_than_2_to_the_31_elements(hidden, features):
    """Only the last tokens have a gradient, so every result follows from them alone. Their rows are the last."""
    layer = make_layer("cuda", tokens=66_000, hidden=hidden, features=features, experts=8, top_k=8, biased=True)
    grad = torch.zeros_like(layer["x"])
    grad[-300:].normal_()
    per_token = ("out", "x", "expert_ids", "expert_weights")

    def tail(values):
        return {name: value[-300:] if name in per_token else value for name, value in values.items()}

    compare(tail(step(layer, grad)), expected_step(tail(layer), grad[-300:]))


@pytest.mark.large
def test_weights_of_more_than_2_to_the_31_elements():
    small = make_layer("cuda", tokens=300, hidden=4096, features=4096, experts=2)
    layer = {**small, "expert_ids": small["expert_ids"] + 128}
    layer.update({name: F.pad(small[name], (0, 0, 0, 0, 128, 0)) for name in ("w_up", "w_down")})
    grad = torch.randn_like(layer["x"])
    results = step(layer, grad)
    for name in ("w_up", "w_down"):
        assert not results[name][:128].any()
        results[name] = results[name][128:]
    compare(results, expected_step(small, grad))
