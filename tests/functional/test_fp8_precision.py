"""`precision="fp8"` on dense weights, their casts and `FP8Weight`s, against the recipe and against float64.

It only allows rounding: a GPU runs small calls in 16 bits. The CPU always rounds.
"""

import functools
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks import functional
from megablocks.functional import ClampedSwiGLU, grouped_experts, moe_experts
from tests.checks import dirty_memory, row_errors
from tests.expert_checks import assert_located, assert_same_bits, column_major
from tests.functional.experts_layer import assert_same_results, compare, expected_step, make_layer, step
from tests.functional.fp8_recipe import recipe
from tests.functional.packed_layer import FORMATS, PACKED_TOLERANCE, SCHEMES, WEIGHTS, first_tokens, pack, packed_layer
from tests.functional.test_fp8_casts import cast_once
from tests.functional.test_packed_experts import far_past_the_limit, held_bytes

in_fp8 = functools.partial(moe_experts, precision="fp8")
FUNCTIONS = {"dense": in_fp8, "cast": cast_once, "frozen": in_fp8}
every_kind = pytest.mark.parametrize("kind", FUNCTIONS)
trained_kinds = pytest.mark.parametrize("kind", ["dense", "cast"])


def many(device):
    return 4100 if torch.device(device).type == "cuda" else 40


def layers(device, kind, tokens=None, hidden=256, features=128, scheme="fp8-block-float32", **options):
    """The arguments, and those of the reference. Expert 1 has no rows, and some slots are skipped."""
    tokens = many(device) if tokens is None else tokens
    packed, dense = packed_layer(device, SCHEMES[scheme], tokens, hidden, features, **{"experts": 3, **options})
    if kind == "frozen":
        return packed, dense
    dense.update({name: dense[name].to(dense["x"].dtype) for name in WEIGHTS if name in dense})
    return dense, dict(dense)


def by_rows(name, tensor):
    """As `compare` takes them, with a weight's gradient an expert at a time."""
    return tensor.T if name == "expert_weights" else tensor.flatten(1)


def distance(actual, expected):
    return float(row_errors(actual.flatten(), expected.flatten()))


def assert_follows(name, actual, rounded, exact, nearness):
    """No further from float64 than the recipe is, and nearer to the recipe than that."""
    own = distance(rounded, exact)
    worst = float(row_errors(by_rows(name, rounded), by_rows(name, exact)).max())
    assert_located(by_rows(name, actual), by_rows(name, exact), name, 1.5 * worst + 0.02)
    assert distance(actual, exact) <= 1.15 * own + 0.005, f"{name}: the recipe's own error is {own}"
    assert distance(actual, rounded) <= nearness * own + 0.005, f"{name}: the recipe's own error is {own}"


def check(kind, layer, dense, grad=None, function=None):
    """The step, and inference on the first tokens. Returns whether the step was rounded."""
    x, function, frozen = layer["x"], function or FUNCTIONS[kind], kind == "frozen"
    grad, tolerance = torch.randn_like(x) if grad is None else grad, PACKED_TOLERANCE[x.dtype]
    wide = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in dense.items()}
    rounded = step(wide, grad.double(), function=functools.partial(recipe, dtype=x.dtype, cast=not frozen))
    exact = expected_step(dense, grad)
    # A kernel rounds to 16 bits at other places, which sends a few values to the next code.
    nearness = 0.6 if x.is_cuda else 0.1

    for tokens in sorted({1, 16, 128, len(x)}) if x.is_cuda else [len(x)]:
        dirty_memory(x.device)
        out = function(**first_tokens(layer, tokens))
        if not (x.is_cuda and row_errors(out, exact["out"][:tokens]).max() <= tolerance):
            assert_follows(f"{tokens} tokens", out, rounded["out"][:tokens], exact["out"][:tokens], nearness)

    dirty_memory(x.device)
    results = step(layer, grad, function=function)
    if x.is_cuda and distance(results["out"], exact["out"]) <= tolerance:
        compare(results, {name: exact[name] for name in results}, tolerance, whole_experts=True)
        return False
    for name, actual in results.items():
        # Backward through frozen weights may run in 16 bits.
        assert_follows(
            name, actual, rounded[name], exact[name], 1.2 if frozen and x.is_cuda and name != "out" else nearness
        )
    return True


@pytest.mark.hopper
@every_kind
def test_a_large_call_is_rounded(kind):
    """Or a GPU would pass the other tests without any FP8 product."""
    layer, dense = layers("cuda", kind, 8200, 2048, 1024, biased=False)
    assert check(kind, layer, dense) or kind == "frozen"
    assert distance(FUNCTIONS[kind](**layer), moe_experts(**layer)) > 0.02


@pytest.mark.hopper
@pytest.mark.parametrize("widths", [(128, 128), (384, 256)], ids=["one step", "several"])
def test_warpgroups_keep_their_turns_across_tiles_that_only_one_has_rows_in(widths):
    """Groups of about 64 rows, and several for each SM."""
    assert check("cast", *layers("cuda", "cast", 16400, *widths, experts=480, top_k=2))


@pytest.mark.parametrize("widths", [(256, 384), (192, 320)], ids=["whole", "partial"])
@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate", None])
@every_kind
def test_every_gate(device, kind, gate, widths):
    check(kind, *layers(device, kind, None, *widths, gate=gate, biased=gate != "interleaved"))


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name.startswith("fp8")])
def test_every_scheme_of_scales(device, scheme):
    check("frozen", *layers(device, "frozen", scheme=scheme, biased=False))


@pytest.mark.parametrize("activation", ["gelu_tanh", "relu2", ClampedSwiGLU()], ids=["gelu_tanh", "relu2", "clamped"])
@pytest.mark.parametrize("kind", ["cast", "frozen"])
def test_other_activations(device, kind, activation):
    both = layers(device, kind, activation=activation)
    if isinstance(activation, ClampedSwiGLU):
        far_past_the_limit(*both)
    check(kind, *both)


@every_kind
def test_float16(device, kind):
    check(kind, *layers(device, kind, dtype=torch.float16))


@trained_kinds
def test_weights_stored_the_other_way_round(device, kind):
    layer, dense = layers(device, kind)
    check(kind, {**layer, **{name: column_major(layer[name]) for name in WEIGHTS[:2]}}, dense)


@given(
    kind=st.sampled_from(list(FUNCTIONS)),
    widths=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    experts=st.integers(3, 6),
    share=st.floats(0.5, 1),
    top_k=st.integers(2, 3),
)
def test_any_size(device, kind, widths, experts, share, top_k):
    torch.manual_seed(0)
    hidden, features = (each * (128 if device.type == "cuda" else 40) for each in widths)
    check(kind, *layers(device, kind, int(share * many(device)), hidden, features, experts=experts, top_k=top_k))


@every_kind
def test_gradients_of_any_size(device, kind):
    """1e-8 and less, and from token to token a million times apart."""
    layer, dense = layers(device, kind)
    sizes = 1e-8 * 10 ** (-6 * torch.rand(many(device), 1, device=device))
    check(kind, layer, dense, (torch.randn_like(layer["x"]) * sizes).bfloat16())


@trained_kinds
def test_outlier_channels_and_blocks_of_zeros(device, kind):
    layer, _ = layers(device, kind, hidden=384, features=256, biased=False)
    grad = torch.randn_like(layer["x"])
    layer["x"][:, [3, 5, 130]] *= 100
    layer["w_up"][:, :, [3, 5, 130]] /= 100
    grad[:, [7, 9, 140, 141]] *= 30
    layer["w_up"][0, :128, :128] = layer["w_up"][2, :, 128:256] = layer["w_down"][2, 256:] = 0
    layer["x"][4] = layer["x"][6, :128] = layer["x"][8, 128:256] = grad[2] = grad[9, 256:] = 0
    for token, block in enumerate(layer["x"][10:13].unflatten(1, (3, 128)).unbind(1)):  # scales that are far apart
        block[token] *= 1e-20
    check(kind, layer, layer, grad)


@trained_kinds
def test_small_gradients_through_a_width_that_is_padded_with_zeros(device, kind):
    """Both operands of the input's gradient then end in a block of zeros."""
    layer, _ = layers(device, kind, features=256, biased=False)
    layer["w_up"][:, 128:256] = layer["w_up"][:, 384:] = layer["w_down"][:, :, 128:] = 0
    check(kind, layer, layer, torch.randn_like(layer["x"]) * 1e-13)


@pytest.mark.skipif("MEGABLOCKS_RECORDED_EXPERTS" not in os.environ, reason="see scripts/record_experts.py")
@pytest.mark.parametrize("kind", ["cast", "frozen"])
def test_a_published_models_weights_activations_and_gradients(device, kind):
    layer = torch.load(os.environ["MEGABLOCKS_RECORDED_EXPERTS"], map_location=device)
    grad, dense = layer.pop("grad"), dict(layer)
    for name in WEIGHTS[:2] if kind == "frozen" else ():
        layer[name] = functional.quantize_fp8(layer[name])
        dense[name] = functional.dequantize_fp8(layer[name], torch.float64)
    check(kind, layer, dense, grad)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@every_kind
def test_a_value_that_is_not_finite_stays_in_its_token(device, kind, value):
    layer, _ = layers(device, kind)
    grad, trained = torch.randn_like(layer["x"]), ("x", "expert_weights")
    clean = step(layer, grad, function=FUNCTIONS[kind], trained=trained)
    layer["x"][3, 200] = grad[17, 5] = value
    results, others = step(layer, grad, function=FUNCTIONS[kind], trained=trained), torch.ones(len(grad), dtype=bool)
    others[[3, 17]] = False
    assert not results["out"][3].isfinite().any() and not results["x"][17].isfinite().any()
    assert_same_results(*({name: each[name][others] for name in each} for each in (results, clean)))


@every_kind
def test_results_repeat(device, kind):
    layer, _ = layers(device, kind)
    first = step(layer, function=FUNCTIONS[kind])
    dirty_memory(device)
    assert_same_results(step(layer, function=FUNCTIONS[kind]), first)


def test_casting_once_gives_the_bits_of_casting_in_each_call():
    layer, _ = layers("cpu", "dense", hidden=200, features=136, gate="separate")
    assert_same_results(step(layer, function=cast_once), step(layer, function=in_fp8))


@every_kind
def test_sorted_rows(device, kind):
    """The last rows are spare."""
    layer, dense = layers(device, kind, top_k=1)
    for each in (layer, dense):
        each["expert_ids"] = (each["expert_ids"] % 4).sort(0).values

    def sorted_rows(x, expert_ids, expert_weights, **rest):
        casts = {name: functional.quantize_fp8(rest[name], trainable=True) for name in WEIGHTS[:2] if kind == "cast"}
        counts = expert_ids.flatten().bincount(minlength=4)[:3]
        return grouped_experts(x, counts, row_weights=expert_weights[:, 0], precision="fp8", **{**rest, **casts})

    check(kind, layer, dense, function=sorted_rows)


@every_kind
def test_no_tokens(device, kind):
    results = step(layers(device, kind, 0)[0], function=FUNCTIONS[kind])
    assert results["out"].shape == (0, 256) and not any(each.any() for each in results.values())


@every_kind
def test_compiles_whole(device, kind):
    layer, _ = layers(device, kind, gate="separate" if kind == "dense" else "concatenated", biased=False)
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[kind], backend="inductor" if layer["x"].is_cuda else "aot_eager", fullgraph=True)
    for tokens in (many(device), 17):
        few = first_tokens(layer, tokens)
        assert_same_results(step(few, function=compiled), step(few, function=FUNCTIONS[kind]))


@pytest.mark.gpu
@every_kind
def test_a_cuda_graph_follows_new_routing_and_weights(kind):
    layer, _ = layers("cuda", kind)
    run = functools.partial(step, layer, function=FUNCTIONS[kind])
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for low, high in [(0, 3), (2, 3), (-1, 5)]:
        layer["expert_ids"].random_(low, high)
        layer["x"].normal_()
        (layer["w_up"].scales if kind == "frozen" else layer["w_up"]).mul_(0.7)
        graph.replay()
        assert_same_results(results, run())


@trained_kinds
def test_backward_holds_only_the_casts_more(device, kind):
    layer, _ = layers(device, kind)
    casts = {name: functional.quantize_fp8(layer[name], trainable=True) for name in WEIGHTS[:2]}
    allowed = held_bytes(layer) + (kind == "dense") * sum(cast.scales.nbytes for cast in casts.values())
    assert 0 < held_bytes({**layer, **(casts if kind == "cast" else {}), "precision": "fp8"}) <= allowed


@pytest.mark.parametrize("case", ["int4", "mxfp4", "callable", "float64", "batch-invariant"])
def test_layers_without_fp8_products_are_exact(device, case):
    layer = make_layer(device, many(device), 128, 128, dtype=torch.float64 if case == "float64" else torch.bfloat16)
    layer = pack(layer, FORMATS[case])[0] if case in FORMATS else layer
    layer["activation"] = torch.sin if case == "callable" else "silu"
    functional.set_batch_invariant(case == "batch-invariant")
    try:
        assert_same_results(step(layer, function=in_fp8), step(layer))
    finally:
        functional.set_batch_invariant(False)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cast", "frozen"])
def test_batch_invariance(kind):
    layer, _ = layers("cuda", kind)
    functional.set_batch_invariant(True)
    try:
        whole = step(layer, function=FUNCTIONS[kind])["out"]
        for tokens in (1, 16, 128, len(whole)):
            assert_same_bits(FUNCTIONS[kind](**first_tokens(layer, tokens)), whole[:tokens], f"{tokens} tokens")
    finally:
        functional.set_batch_invariant(False)


@pytest.mark.parametrize("precision", ["FP8", "bfloat16", torch.float8_e4m3fn, True])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(ValueError, match="precision: expected None or 'fp8'"):
        moe_experts(**make_layer("cpu", 2), precision=precision)
