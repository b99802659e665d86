"""`set_batch_invariant` and `set_sm_limit`."""

import contextlib
import json

import pytest
import torch

from megablocks import dMoE, functional
from megablocks.backend import dispatch
from megablocks.functional import grouped_experts, moe_experts, quantize_mxfp4, route
from tests.checks import assert_rows_close
from tests.expert_checks import assert_same_bits, column_major
from tests.failure_modes.test_transforms import hub_layer
from tests.functional.experts_layer import make_layer, step
from tests.functional.packed_layer import first_tokens
from tests.layers.reference import build, clear_losses

TOKENS = 1100
BATCHES = [slice(0, 1), slice(7, 8), slice(3, 6), slice(20, 60), slice(99, 612)]


@pytest.fixture(autouse=True)
def restored():
    yield
    functional.set_batch_invariant(False)
    functional.set_sm_limit(None)
    clear_losses()


def assert_invariant(function, *by_token, trains=True):
    functional.set_batch_invariant(True)
    with torch.no_grad():
        whole = function(*by_token)
    for batch in BATCHES:
        first, *others = (tensor[batch] for tensor in by_token)
        with torch.no_grad():
            assert_same_bits(function(first, *others), whole[batch], f"tokens {batch}")
        if trains:
            assert_same_bits(function(first.clone().requires_grad_(), *others), whole[batch], f"training {batch}")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(
    "kind", ["rows", "columns", "fp8", "int4", "mxfp4", "mxfp4 in float16", "float32", "odd", "callable"]
)
def test_a_token_has_the_same_bits_in_any_batch(kind, backend):
    dtype = {"float32": torch.float32, "mxfp4 in float16": torch.float16}.get(kind, torch.bfloat16)
    hidden = 321 if kind == "odd" else 320
    layer = make_layer("cuda", TOKENS, hidden, 192, experts=16, top_k=4, dtype=dtype, biased=True)
    change = column_major if kind == "columns" else getattr(functional, f"quantize_{kind.split()[0]}", torch.clone)
    layer.update(w_up=change(layer["w_up"]), w_down=change(layer["w_down"]))
    layer["activation"] = torch.tanh if kind == "callable" else "silu"
    by_token = [layer.pop(name) for name in ("x", "expert_ids", "expert_weights")]
    with dispatch.force(backend):
        assert_invariant(lambda *inputs: moe_experts(*inputs, **layer), *by_token)


@pytest.mark.hopper
def test_by_default_few_tokens_take_other_kernels():
    """Or the test above would pass with no setting at all."""
    layer = make_layer("cuda", TOKENS, 320, 192, experts=16, top_k=4)
    few = {name: layer[name][:2] for name in ("x", "expert_ids", "expert_weights")}
    assert not torch.equal(moe_experts(**{**layer, **few}), moe_experts(**layer)[:2])


@pytest.mark.gpu
def test_sorted_rows():
    layer = make_layer("cuda", TOKENS, 320, 192)

    def run(rows, weights):
        counts = torch.tensor([0, 0, len(rows), 0])
        return grouped_experts(rows, counts, layer["w_up"], layer["w_down"], row_weights=weights)

    assert_invariant(run, layer["x"], layer["expert_weights"][:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("experts, top_k", [(64, 8), (2048, 8), (512, 200)])
@pytest.mark.parametrize("options", [{"normalize": True}, {"scoring": "sigmoid", "normalize": 2.0}], ids=str)
def test_route(experts, top_k, options):
    assert_invariant(lambda logits: route(logits, top_k, **options)[0], torch.randn(TOKENS, experts, device="cuda"))


def layers(device):
    sizes = {"hidden_size": 512, "ffn_hidden_size": 128, "moe_num_experts": 12, "moe_top_k": 2}
    yield build(dMoE, mlp_type="glu", shared_expert=True, bias=True, return_bias=False, **sizes).to(device), 512
    yield hub_layer().to(device), 16


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layers(dtype):
    for layer, hidden in layers("cuda"):
        layer.to(dtype).eval()
        assert_invariant(lambda x, layer=layer: first(layer(x)), torch.randn(TOKENS, hidden, device="cuda").to(dtype))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_invariant_layer_gives_the_same_numbers(device, compiled):
    for layer, hidden in layers(device):
        torch.compiler.reset()
        function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
        x, results = torch.randn(2, 9, hidden, device=device), []
        for invariant in (False, True):
            functional.set_batch_invariant(invariant)
            out = first(function(x))
            results.append((out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))))
        for expected, actual in zip(*results):
            assert_rows_close(actual.flatten(), expected.flatten())


def test_the_setters_check_and_return_what_was_set():
    assert functional.set_batch_invariant(True) is False and functional.set_batch_invariant(False) is True
    assert functional.set_sm_limit(40) is None and functional.set_sm_limit(None) == 40
    with pytest.raises(TypeError, match="enabled: expected True or False"):
        functional.set_batch_invariant("no")
    for bad in (1, -4, 8.0):
        with pytest.raises((TypeError, ValueError), match="sms: expected"):
            functional.set_sm_limit(bad)


@pytest.mark.hopper
@pytest.mark.parametrize("limit", [2, 41, 1000])
def test_a_limit_bounds_the_grids_and_changes_no_bit(limit, tmp_path):
    layer = make_layer("cuda", 9000, 512, 512)
    packed = {**layer, "w_up": quantize_mxfp4(layer["w_up"]), "w_down": quantize_mxfp4(layer["w_down"])}
    packed, few = first_tokens(packed, 500), first_tokens(layer, 2)  # too few to expand, and few enough to stream
    results = []
    for context in (contextlib.nullcontext(), profile := torch.profiler.profile()):
        with context:
            results.append([*step(layer).values(), moe_experts(**packed), moe_experts(**few)])
            torch.cuda.synchronize()
        functional.set_sm_limit(limit)
    assert all(map(torch.equal, *results))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    grids = [event["args"]["grid"][0] for event in events if "gemm_kernel" in event.get("name", "")]
    most = min(limit, torch.cuda.get_device_properties().multi_processor_count)
    assert len(grids) == 8 and max(grids) == most
