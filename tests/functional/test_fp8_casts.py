"""`quantize_fp8(trainable=True)`: its bytes, and its refusals. test_fp8_precision.py has the layer on such casts."""

import pytest
import torch

from megablocks.backend import dispatch
from megablocks.backend.casts import cast_bytes
from megablocks.functional import AccumulatedWeight, LoRAWeight, _kept_casts, dequantize_fp8, moe_experts, quantize_fp8
from tests.checks import dirty_memory
from tests.expert_checks import assert_located, assert_same_bits, column_major
from tests.functional.experts_layer import assert_same_results, make_layer, step
from tests.functional.fp8_recipe import E4M3, round_trip
from tests.functional.packed_layer import WEIGHTS


def with_casts(layer):
    casts = {name: quantize_fp8(layer[name], trainable=True) for name in WEIGHTS if name in layer}
    return {**layer, **casts, "precision": "fp8"}


def cast_once(**layer):
    return moe_experts(**with_casts(layer))


@pytest.mark.parametrize("order", ["rows", "columns", "half"])
@pytest.mark.parametrize("shape", [(3, 256, 384), (2, 192, 320), (1, 16, 144), (3, 131, 67)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_three_sections(device, dtype, shape, order):
    experts, outputs, inputs = shape
    weight = (torch.randn(shape) * torch.rand(experts, outputs, 1)).to(device, dtype)
    weight[0, :128, :128] = 0
    views = {"rows": weight, "columns": column_major(weight), "half": torch.cat([weight, weight], 1)[:, outputs:]}
    dirty_memory(device)
    cast = quantize_fp8(views[order], trainable=True)

    size, blocks = weight.numel(), (experts, -(-outputs // 128), -(-inputs // 128))
    second = size + -size % 16
    codes = cast.scales[:size].view(E4M3).view(shape).float()
    transposed = cast.scales[second : second + size].view(E4M3).view(experts, inputs, outputs).float()
    scales = cast.scales[2 * second :].view(torch.float32)[: torch.Size(blocks).numel()].view(blocks)
    values = codes * scales[:, torch.arange(outputs) // 128][:, :, torch.arange(inputs) // 128]
    assert torch.equal(transposed, codes.mT) and torch.equal(dequantize_fp8(cast, torch.float32), values)
    expected = torch.stack([round_trip(matrix, 128) for matrix in weight])
    # A kernel may multiply by a scale's reciprocal, and so break a tie the other way.
    assert ((values - expected).abs() > 1e-6 * expected.abs()).float().mean() < (0.02 if weight.is_cuda else 1e-9)
    assert_located(values.flatten(1), weight.flatten(1), "the values", 0.03)


def step_of(optimizer, **options):
    def change(weight):
        weight.grad = torch.ones_like(weight)
        optimizer([weight], lr=0.1, **options).step()

    return change


CHANGES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
    "optimizer": step_of(torch.optim.SGD),
    "fused optimizer": step_of(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("how", ["training", "inference", "compiled", "callable", "adapted"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_cast_older_than_its_weight_is_refused(device, change, how):
    layer = make_layer(device, 8, 128, 128)
    stored = torch.nn.Parameter(layer["w_down"].mT.contiguous())
    layer = with_casts({**layer, "w_down": stored.mT, "activation": torch.sin if how == "callable" else "silu"})
    cast, name = layer["w_down"], "w_up" if "optimizer" in change else "w_down"
    if how == "adapted":
        layer["w_down"] = LoRAWeight(cast, torch.ones(4, 8, 128, device=device), torch.ones(4, 128, 8, device=device))
    torch.compiler.reset()
    run = torch.compile(moe_experts, backend="aot_eager", fullgraph=True) if how == "compiled" else moe_experts
    with torch.set_grad_enabled(how != "inference"):
        assert run(**layer).isfinite().all() and cast.is_current
        CHANGES[change](stored)
        assert not cast.is_current
        with pytest.raises(ValueError, match=f"{name}: expected a cast of the weight as it is now"):
            run(**layer)


def test_an_optimizer_that_holds_a_copy_of_the_weight():
    weight = torch.nn.Parameter(torch.randn(1, 8, 8).bfloat16())
    cast, copy = quantize_fp8(weight, trainable=True), torch.nn.Parameter(weight.float())
    CHANGES["optimizer"](copy)
    weight.data.copy_(copy)
    assert not cast.is_current and not cast.to("cpu").is_current and quantize_fp8(weight, trainable=True).is_current


def test_inference_mode(device):
    with torch.inference_mode():
        layer = make_layer(device, 8, 128, 128)
        assert_located(cast_once(**layer), moe_experts(**layer), "result", 0.15)


@pytest.mark.parametrize("accumulated", [False, True])
def test_microbatches_share_a_cast(device, accumulated):
    layer = make_layer(device, 2048 if device.type == "cuda" else 32, 256, 128)
    whole, buffers = step(layer, function=cast_once), {}
    layer = with_casts({**layer, **{name: layer[name].requires_grad_(not accumulated) for name in WEIGHTS[:2]}})
    for name in WEIGHTS[:2] * accumulated:
        buffers[name] = torch.zeros(layer[name].shape, device=device)
        layer[name] = AccumulatedWeight(layer[name], buffers[name])
    for part in zip(*(layer[name].chunk(2) for name in ("x", "expert_ids", "expert_weights"))):
        moe_experts(*part, layer["w_up"], layer["w_down"], precision="fp8").sum().backward()
    for name in WEIGHTS[:2]:
        actual = buffers[name] if accumulated else layer[name].values.grad
        assert_located(actual.flatten(1), whole[name].flatten(1), name, 1e-2)


def test_float32_weights_under_autocast(device):
    layer = make_layer(device, 2048 if device.type == "cuda" else 16, 128, 128)
    wide = {**layer, **{name: layer[name].float() for name in ("x", "w_up", "w_down")}}
    with torch.autocast(device.type, torch.bfloat16):
        results = step(wide, function=cast_once)
    assert results["w_up"].dtype == torch.float32
    expected = step(layer, function=cast_once)
    assert_same_results({name: results[name].to(expected[name].dtype) for name in results}, expected)


def test_a_layer_without_fp8_products_reads_the_weight(device):
    layer = {**make_layer(device, 16, 128, 128), "activation": torch.sin}
    assert_same_results(step(layer, function=cast_once), step(layer))
    layer, a, b = {**layer, "activation": "silu"}, *torch.randn(2, 4, 8, 128, device=device)
    cast = with_casts(layer)
    outs = [moe_experts(**{**each, "w_down": LoRAWeight(each["w_down"], a, b.mT)}) for each in (cast, layer)]
    assert_same_bits(*outs, "with an adapter")


@pytest.mark.gpu
def test_triton_reads_the_weight():
    layer = make_layer("cuda", 300, 128, 128)
    with dispatch.force("triton"):
        assert_same_results(step(layer, function=cast_once), step(layer))


def test_meta_tensors():
    layer = make_layer("meta", 5, 128, 128, gate="separate")
    for name, result in step(layer, function=cast_once).items():
        assert result.is_meta and result.shape == layer.get(name, layer["x"]).shape


@pytest.mark.parametrize("choice", ["fp8", "dense"])
def test_an_operator_keeps_the_casts_that_its_fake_promises(monkeypatch, choice):
    """On the CPU, in the place of a native pass that made none."""
    monkeypatch.setattr(_kept_casts, "are_promised", lambda x, layer: layer.fp8)
    monkeypatch.setattr(_kept_casts, "native", type("Native", (), {"serves": lambda x: True}))
    monkeypatch.setattr(_kept_casts.native, "choose", lambda *_, **__: choice, raising=False)
    layer, saved = {**make_layer("cpu", 8, 128, 128, gate="separate"), "precision": "fp8"}, []
    torch.compiler.reset()
    compiled = torch.compile(moe_experts, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        assert_same_results(step(layer, function=compiled), step(layer))
    kept = sorted((tensor for tensor in saved if tensor.dtype == torch.uint8), key=len)
    assert [len(each) for each in kept] == [parts * cast_bytes((4, 128, 128)) for parts in (1, 2)]
    if choice == "fp8":
        assert torch.equal(kept[1], torch.cat([with_casts(layer)[name].scales for name in ("w_gate", "w_up")]))


def test_bad_arguments(device):
    dense = make_layer(device, 4, 128, 128)
    layer, weight = with_casts(dense), dense["w_up"]
    for changed, message in [
        ({"precision": None}, "precision: expected 'fp8' for weights from quantize_fp8"),
        ({"w_down": dense["w_down"]}, "w_down: expected a cast from quantize_fp8"),
        ({"w_down": quantize_fp8(dense["w_down"])}, "w_down: expected a cast from quantize_fp8"),
        ({"w_up": weight}, "w_down: expected a tensor, as w_up is one"),
        ({"w_up": quantize_fp8(weight)}, "w_down: expected an FP8Weight"),
        ({"w_down": layer["w_up"]}, "w_down: expected shape"),
        ({"w_down": quantize_fp8(dense["w_down"].mT, trainable=True).mT}, "w_down: .* got its mT"),
        ({"w_up": layer["w_up"].mT, "w_down": layer["w_down"].mT}, "w_up: .* got its mT"),
        ({"x": dense["x"].half()}, "w_up: expected dtype"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            moe_experts(**{**layer, **changed})
    for options in ({"scaling": "row"}, {"scale_dtype": torch.bfloat16}, {"trainable": 1}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}.*: expected"):
            quantize_fp8(weight, **{"trainable": True, **options})
