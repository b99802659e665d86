"""The caller's say over memory: `out=`, `max_rows=` and `AccumulatedWeight`."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megablocks.functional import AccumulatedWeight, grouped_experts, moe_experts, quantize_mxfp4
from tests.checks import assert_rows_close, dirty_memory
from tests.expert_checks import assert_same_bits, column_major
from tests.functional.experts_layer import expected_step, make_layer, step
from tests.functional.sorted_layer import sorted_layer

WEIGHTS = ("w_gate", "w_up", "w_down")
fused_or_not = pytest.mark.parametrize("activation", ["silu", torch.sin], ids=["fused", "callable"])


def compiled(function, device):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")


@fused_or_not
@pytest.mark.parametrize("tokens", [2, 150])
def test_out_takes_the_result_wherever_it_lies(device, tokens, activation):
    layer = {**make_layer(device, tokens), "activation": activation}
    expected, (x, w_down) = moe_experts(**layer), (layer["x"], layer["w_down"])
    workspace = torch.cat([x.flatten(), x.flatten()])
    for out, given in [
        (torch.full_like(x, torch.nan), {}),
        (column_major(torch.full_like(x, torch.nan)), {}),
        (workspace[1 : 1 + x.numel()].view_as(x), {}),
        (workspace[8 : 8 + x.numel()].view_as(x), {"x": workspace[: x.numel()].view_as(x)}),
        (copy := x.clone(), {"x": copy}),
        ((weight := w_down.clone()).flatten()[: x.numel()].view_as(x), {"w_down": weight}),
    ]:
        workspace[: x.numel()] = x.flatten()
        version = out._version
        assert moe_experts(**{**layer, **given}, out=out) is out
        assert_same_bits(out, expected, "out")
        assert out._version > version


def test_out_with_batch_dimensions_and_for_sorted_rows(device):
    layer = make_layer(device)
    batched = {name: layer[name].unflatten(0, (3, 50)) for name in ("x", "expert_ids", "expert_weights")}
    out = torch.empty_like(batched["x"])
    assert moe_experts(**{**layer, **batched}, out=out) is out
    assert_same_bits(out.flatten(0, 1), moe_experts(**layer), "out")
    layer = sorted_layer(device)
    expected = grouped_experts(**layer)
    assert_same_bits(grouped_experts(**layer, out=layer["rows"]), expected, "rows")


def test_out_compiles(device):
    layer = make_layer(device)
    out = torch.empty_like(layer["x"])
    compiled(moe_experts, device)(**layer, out=out)
    assert_same_bits(out, moe_experts(**layer), "out")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda out: out[1:], "out: expected shape"),
        (lambda out: out.float(), "out: expected dtype"),
        (lambda out: out.to("meta"), "out: expected a tensor on"),
        (lambda out: out[:1].expand_as(out), "out: expected distinct elements"),
        (lambda out: out.requires_grad_(), "out: expected a call that needs no gradient"),
        (lambda out: [], "out: expected a tensor"),
    ],
)
def test_a_bad_out(device, spoil, message):
    layer = make_layer(device)
    with pytest.raises((TypeError, ValueError), match=message):
        moe_experts(**layer, out=spoil(torch.empty_like(layer["x"])))


def test_out_is_refused_where_a_gradient_is_needed(device):
    layer = make_layer(device)
    layer["w_up"].requires_grad_()
    with pytest.raises(ValueError, match="out: expected a call that needs no gradient"):
        moe_experts(**layer, out=torch.empty_like(layer["x"]))
    with torch.no_grad():
        assert_same_bits(moe_experts(**layer, out=torch.empty_like(layer["x"])), moe_experts(**layer), "out")


def mostly_skipped(device, tokens=150, **options):
    layer = make_layer(device, tokens, biased=True, dtype=options.pop("dtype", torch.float16), **options)
    layer["expert_ids"][torch.rand(layer["expert_ids"].shape, device=device) < 0.7] = -1
    return layer, int((layer["expert_ids"] >= 0).sum())


@fused_or_not
def test_max_rows_changes_no_bit(kernel_device, activation):
    layer, live = mostly_skipped(kernel_device)
    layer["activation"] = activation
    expected = step(layer)
    for max_rows in (live, live + 13, 10**12):
        dirty_memory(kernel_device)
        for name, result in step({**layer, "max_rows": max_rows}).items():
            assert_same_bits(result, expected[name], name)
    assert_same_bits(moe_experts(**layer, max_rows=live), expected["out"], "without autograd")


def test_max_rows_with_mxfp4(device):
    tokens = 40_000 if device.type == "cuda" else 150
    layer, live = mostly_skipped(device, tokens, hidden=64, features=64, dtype=torch.bfloat16)
    layer.update(w_up=quantize_mxfp4(layer["w_up"]), w_down=quantize_mxfp4(layer["w_down"]))
    assert_same_bits(moe_experts(**layer, max_rows=live), moe_experts(**layer), "out")


def test_max_rows_of_zero(device):
    layer = make_layer(device, biased=True)
    layer["expert_ids"].fill_(-1)
    assert not any(result.any() for result in step({**layer, "max_rows": 0}).values())


def test_max_rows_sizes_what_is_held(device):
    (layer, live), shapes = mostly_skipped(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        step({**layer, "max_rows": live})
    assert (live, 208) in shapes and not any(shape[0] == 300 for shape in shapes)


def test_max_rows_compiles(device):
    layer, live = mostly_skipped(device)
    for name, result in step({**layer, "max_rows": live}, function=compiled(moe_experts, device)).items():
        assert_same_bits(result, step(layer)[name], name)


def test_too_few_rows_on_the_cpu():
    layer, live = mostly_skipped("cpu")
    with pytest.raises(ValueError, match=f"max_rows: expected at least the {live} slots .* got {live - 1}"):
        moe_experts(**layer, max_rows=live - 1)
    for bad in (-1, 2.0, torch.tensor(3)):
        with pytest.raises((TypeError, ValueError), match="max_rows: expected"):
            moe_experts(**layer, max_rows=bad)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20_000])
def test_too_few_rows_fail_an_assertion_on_the_gpu(tokens):
    """In a process of its own, as the assertion ends the context."""
    script = f"""
import torch
from megablocks.functional import moe_experts
from tests.functional.experts_layer import make_layer
moe_experts(**make_layer("cuda", {tokens}), max_rows={2 * tokens - 1})
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode and "max_rows: expected" in result.stderr


def exact_layer(device, gate=None, dtype=torch.float16, tokens=400, hidden=72, features=40):
    """Small integers, so that nothing before a weight's gradient is rounded, in 16 bits either. The gradient is."""

    def integers(*shape, density=1.0):
        return (torch.randint(-1, 2, shape) * (torch.rand(shape) < density)).to(device, dtype)

    columns = features * (2 if gate in ("concatenated", "interleaved") else 1)
    layer = {
        "x": integers(tokens, hidden),
        "expert_ids": torch.tensor([0, 2, 2, 2, -1])[torch.randint(5, (tokens, 2))].to(device),
        "expert_weights": (2.0 ** torch.randint(-6, 2, (tokens, 2))).to(device),
        "w_up": integers(3, columns, hidden, density=6 / hidden),
        "w_down": integers(3, hidden, features, density=6 / hidden),
        "activation": "relu",
    }
    layer.update({"w_gate": integers(3, columns, hidden, density=6 / hidden)} if gate == "separate" else {"gate": gate})
    return layer, integers(tokens, hidden)


def accumulating(buffers, function=moe_experts):
    def call(**layer):
        return function(**{**layer, **{name: AccumulatedWeight(layer[name], into) for name, into in buffers.items()}})

    return call


def random_buffers(layer, names=WEIGHTS, dtype=torch.float32):
    return {name: torch.randn_like(layer[name], dtype=dtype) for name in names if name in layer}


def assert_added(buffers, before, expected, times=1):
    for name, buffer in buffers.items():
        total = before[name].double() + times * expected[name]
        if buffer.dtype == torch.float32:
            assert_rows_close(buffer, total, 1e-6, name)
        else:  # one rounding
            assert_same_bits(buffer, total.float().to(buffer.dtype), name)


@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "own dtype"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gate", ["concatenated", "separate", None])
def test_gradients_are_added_unrounded(kernel_device, gate, transposed, narrow):
    layer, grad = exact_layer(kernel_device, gate, tokens=400 if kernel_device.type == "cuda" else 130)
    expected = expected_step(layer, grad)
    assert not torch.equal(expected["w_up"].half().double(), expected["w_up"])  # or rounding would not show
    buffers = random_buffers(layer, dtype=torch.float16 if narrow else torch.float32)
    buffers = {name: column_major(buffer) if transposed else buffer for name, buffer in buffers.items()}
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    leaves = {name: layer[name].requires_grad_() for name in ("x", *buffers)}
    accumulating(buffers)(**layer).backward(grad)
    assert_added(buffers, before, expected)
    assert_rows_close(leaves.pop("x").grad, expected["x"])
    assert all(weight.grad is None for weight in leaves.values())


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "own dtype"])
@pytest.mark.parametrize("hidden, features", [(8, 8), (136, 264), (520, 328), (256, 512)])
@pytest.mark.parametrize("gate", ["interleaved", "separate"])
def test_adding_keeps_inside_a_buffer_of_many_tiles(gate, hidden, features, narrow):
    layer, grad = exact_layer("cuda", gate, torch.bfloat16, 700, hidden, features)
    expected, dtype = expected_step(layer, grad), torch.bfloat16 if narrow else torch.float32
    for turn in (torch.clone, column_major):
        padded = {
            name: turn(torch.nn.functional.pad(b, (8,) * 4)) for name, b in random_buffers(layer, dtype=dtype).items()
        }
        buffers = {name: whole[:, 8:-8, 8:-8] for name, whole in padded.items()}
        before = {name: buffer.clone() for name, buffer in buffers.items()}
        accumulating(buffers)(**layer).backward(grad)
        assert_added(buffers, before, expected)
        for name, buffer in buffers.items():
            buffer.zero_()
            assert not padded[name].any()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", WEIGHTS)
def test_one_weight_accumulates_beside_others(device, name, frozen):
    layer, grad = exact_layer(device, "separate")
    layer.update(up_bias=layer["w_up"][:, :, 0].clone(), down_bias=layer["w_down"][:, :, 0].clone())
    expected, buffers = expected_step(layer, grad), random_buffers(layer, [name])
    before = {name: buffers[name].clone()}
    others = ["up_bias", "down_bias", *(() if frozen else set(WEIGHTS) - {name})]
    results = step(layer, grad, function=accumulating(buffers), trained=others)
    assert_added(buffers, before, expected)
    for other in others:
        assert_rows_close(results[other], expected[other], name=other)


@pytest.mark.parametrize("how", ["eager", "callable", "compiled", "checkpoint", "autocast", "sorted"])
def test_microbatches_in_flight_share_a_buffer(device, how):
    layer, grad = exact_layer(device, "separate")
    if how == "sorted":
        layer["expert_ids"] = layer["expert_ids"][:, :1].clamp(min=0).sort(0).values
        layer["expert_weights"] = layer["expert_weights"][:, :1]
    expected, buffers = expected_step(layer, grad), random_buffers(layer)
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    layer.update({name: layer[name].to(torch.float32 if how == "autocast" else torch.float16) for name in WEIGHTS})
    function = accumulating(buffers, grouped_experts if how == "sorted" else moe_experts)
    if how == "sorted":
        counts = layer.pop("expert_ids").flatten().bincount(minlength=3)
        layer.update(rows=layer.pop("x"), counts=counts, row_weights=layer.pop("expert_weights")[:, 0])
    elif how == "callable":
        layer["activation"] = lambda gate: gate * (gate > 0)
    elif how == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True)  # other back ends copy the buffer, and so change its version
    elif how == "checkpoint":
        function = functools.partial(checkpoint, function, use_reentrant=False)
    for name in WEIGHTS:
        layer[name].requires_grad_()
    with torch.autocast(device.type, torch.float16, enabled=how == "autocast"):
        outs = [function(**layer) for _ in range(2)]
    assert_added(buffers, before, expected, times=0)
    for out in outs:
        out.backward(grad)
    assert_added(buffers, before, expected, times=2)
    assert not any(layer[name].grad is not None and layer[name].grad.any() for name in WEIGHTS)


@pytest.mark.parametrize("trained", [(), ("expert_weights",)], ids=["alone", "beside routing weights"])
@pytest.mark.parametrize("activation", ["relu", lambda gate: gate * (gate > 0)], ids=["fused", "callable"])
def test_a_compiled_call_adds_for_frozen_weights(device, activation, trained):
    layer, grad = exact_layer(device, "separate")
    expected, buffers = expected_step(layer, grad), random_buffers(layer)
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    for name in trained:
        layer[name].requires_grad_()
    compiled(accumulating(buffers), device)(**{**layer, "activation": activation}).backward(grad)
    assert_added(buffers, before, expected)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_adds():
    layer, grad = exact_layer("cuda", "concatenated")
    expected, buffers = expected_step(layer, grad), random_buffers(layer)
    step(layer, grad, function=accumulating(buffers), trained=["x"])
    before, graph = {name: buffer.clone() for name, buffer in buffers.items()}, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step({**layer, "max_rows": 790}, grad, function=accumulating(buffers), trained=["x"])
    for _ in range(3):
        graph.replay()
    assert_added(buffers, before, expected, times=3)


def test_without_autograd_it_is_the_weight(device):
    layer = make_layer(device)
    with torch.no_grad():
        assert_same_bits(accumulating(random_buffers(layer))(**layer), moe_experts(**layer), "out")


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda into: into[1:], "into: expected shape"),
        (lambda into: into.half(), "into: expected dtype torch.float32 or torch.bfloat16"),
        (lambda into: into.to("meta"), "into: expected a tensor on"),
        (lambda into: into[:1].expand_as(into), "into: expected distinct elements"),
        (lambda into: into.requires_grad_(), "into: expected a tensor that does not require"),
        (lambda into: None, "into: expected a tensor"),
    ],
)
def test_a_bad_buffer(spoil, message):
    weight = make_layer("cpu")["w_up"]
    with pytest.raises((TypeError, ValueError), match=message):
        AccumulatedWeight(weight, spoil(weight.float()))
