"""The layers with `precision="fp8"`."""

import copy
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megablocks import MoE, dMoE
from megablocks.functional import _reused_casts, moe_experts, set_batch_invariant
from megablocks.layers.arguments import from_megatron
from tests.layers.reference import assert_steps_close, build, reference_step, step

FIELDS = dict(hidden_size=128, ffn_hidden_size=128, moe_num_experts=2, moe_top_k=2, activation_fn=F.silu, bias=False)
FIELDS.update(moe_loss_weight=0, moe_capacity_factor=0, precision="fp8")


def counted_casts():
    return mock.patch.object(_reused_casts, "quantize_fp8", wraps=_reused_casts.quantize_fp8)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("cls, mlp_type, way", [(dMoE, "glu", ""), (dMoE, "glu", "unfused"), (MoE, "mlp", "autocast")])
def test_rounds_as_much_as_the_recipe_does(device, cls, mlp_type, way, reuse):
    dtype = torch.float32 if way == "autocast" else torch.bfloat16
    layer = build(cls, device, dtype, mlp_type=mlp_type, reuse_casts=reuse, **FIELDS)
    if way == "unfused":
        layer.experts.mlp.register_forward_hook(lambda *_: None)
    x, grad = torch.randn(2, 2048 if device.type == "cuda" else 64, 128).to(device, dtype)
    actual = step(layer, x, grad, torch.autocast(device.type, torch.bfloat16, enabled=way == "autocast")(layer))
    in_fp8 = device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    for name, expected in reference_step(layer, x, grad).items():
        assert 0.02 * in_fp8 < (actual[name] - expected).norm() / expected.norm() < 0.12, name
    assert all(value.dtype == dtype for value in layer.state_dict().values()) and len(layer.state_dict()) <= 4


def fused_step(layer):
    for weight in layer.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(layer.parameters(), 0.05, fused=True).step()


CHANGES = {
    "optimizer": fused_step,
    "in place": lambda layer: layer.experts.mlp.w2.detach().neg_(),
    "data": lambda layer: setattr(layer.experts.mlp.v1, "data", -layer.experts.mlp.v1.data),
    "replaced": lambda layer: setattr(layer.experts.mlp, "w1", torch.nn.Parameter(-layer.experts.mlp.w1)),
    "loaded": lambda layer: layer.load_state_dict({key: -value for key, value in layer.state_dict().items()}),
    "reset": lambda layer: layer.experts.mlp.reset_parameters(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_casts_once_for_several_microbatches_and_again_after_a_change(device, change):
    layer = build(dMoE, device, torch.bfloat16, mlp_type="glu", reuse_casts=True, **FIELDS)
    x, grad = torch.randn(2, 2048 if device == "cuda" else 16, 128).to(device, torch.bfloat16)
    with counted_casts() as casts:
        first = step(layer, x, grad)
        assert_steps_close(step(layer, x, grad), first, 0)
    assert casts.call_count == 3
    CHANGES[change](layer)
    actual, fresh = step(layer, x, grad), copy.deepcopy(layer)
    fresh.args.reuse_casts = False
    assert_steps_close(actual, step(fresh, x, grad), 1e-2)
    assert not torch.equal(actual["output"], first["output"])


def test_is_the_function_and_compiles_whole():
    layer, (x, grad) = build(mlp_type="glu", reuse_casts=True, **FIELDS), torch.randn(2, 16, 128)
    _, weights, ids = layer.router(x)
    w1, w2, v1 = (weight.view(2, 128, 128) for weight in layer.experts.mlp.parameters())
    assert torch.equal(layer(x), moe_experts(x, ids, weights, v1, w2.mT, w_gate=w1, precision="fp8"))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_steps_close(step(layer, x, grad, compiled), step(layer, x, grad))


def test_batch_invariance_does_not_depend_on_who_could_keep_casts():
    layer, x = build(mlp_type="glu", reuse_casts=True, **FIELDS), torch.randn(16, 128)
    before = set_batch_invariant(True)
    try:
        with torch.inference_mode():
            generated = copy.deepcopy(layer)(x)  # its weights have no version
        assert torch.equal(layer(x), generated)
    finally:
        set_batch_invariant(before)


@pytest.mark.parametrize("fields", [dict(precision="bf16"), dict(precision=True), dict(reuse_casts=True)])
def test_bad_fields(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))}: expected"):
        build(**fields)


def test_a_frameworks_precision_is_not_ours():
    assert from_megatron(types.SimpleNamespace(precision="bfloat16")).precision is None
