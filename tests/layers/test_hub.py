"""The hub layers and their functional forms, used directly."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megablocks import layers
from megablocks.functional import dequantize_mxfp4, quantize_mxfp4
from tests.checks import assert_rows_close
from tests.layers.hub_reference import EXPERT_TENSORS, E, H, K, assert_steps_close, hub_layer, leaves, reference, step


def assert_matches(layer, x, call=None, tolerance=1e-4, **options):
    expected = step(functools.partial(reference, layer, **options), x, leaves(layer))
    assert_steps_close(step(layer if call is None else call, x, leaves(layer)), expected, tolerance)


@pytest.mark.parametrize(
    "cls", [layers.MegaBlocksMoeMLP, layers.CPUMegaBlocksMoeMLP, layers.MegaBlocksMoeMLPWithSharedExpert]
)
def test_values_and_gradients(device, cls):
    layer = hub_layer(device, cls=cls)
    before = {name: tensor.clone() for name, tensor in leaves(layer).items()}
    assert_matches(layer, torch.randn(3, 2, H, device=device).transpose(0, 1))
    torch.testing.assert_close(leaves(layer), before, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 1e-2)])
def test_half_precision(device, dtype, tolerance):
    """No clamp, and logits that never tie: at either, a rounding error changes the result by far more than itself."""
    layer = hub_layer(device, dtype, alpha=1.702, limit=100.0)
    with torch.no_grad():
        layer.router.weight.mul_(0.1)
        layer.router.bias.copy_(torch.tensor([-1, 1, 0.25, -2]))
    x = torch.randn(2, 150, H, device=device, dtype=dtype)
    actual = step(layer, x, leaves(layer))
    expected = step(functools.partial(reference, layer, alpha=1.702, limit=100.0), x, leaves(layer))
    assert actual["out"].dtype == actual["weights"].dtype == dtype
    del expected["router_bias"]  # a sum that cancels
    assert_steps_close(actual, expected, tolerance)


@given(
    st.lists(st.integers(0, 5), max_size=3), st.sampled_from([1.5, 7.0, 10.0]), st.sampled_from([None, 0, False, 1, 2])
)
def test_any_shape_limit_and_norm(shape, limit, norm):
    torch.manual_seed(0)
    layer = hub_layer(alpha=1.3, limit=limit, normalize_expert_weights=norm)
    assert_matches(layer, torch.randn(*shape, H), tolerance=5e-4, alpha=1.3, limit=limit, norm=norm)


def test_drops_only_with_a_capacity_factor(device):
    layer, x = hub_layer(device), torch.randn(1, 20, H, device=device)
    with torch.no_grad():
        layer.router.bias[0] += 2  # nearly every token chooses expert 0
    assert_matches(layer, x)
    layer.experts.capacity_factor = 1.25
    assert_matches(layer, x, capacity=12)
    layer.experts.capacity_factor = 0
    assert_matches(layer, x)


def test_uniform_assignment(device):
    layer = hub_layer(device)
    layer.uniform_expert_assignment = True
    assert_matches(layer, torch.randn(7, H, device=device), uniform=True)


def test_jitter_reaches_the_router_alone_and_only_in_training():
    layer, x = hub_layer(jitter_eps=0.5), torch.randn(9, H)
    torch.manual_seed(1)
    noise = 0.5 + torch.rand(9, H)
    torch.manual_seed(1)
    out, weights = layer(x)
    logits, ids = layer.router(x * noise).topk(K)
    assert_rows_close(weights, logits.softmax(-1))
    tensors = [getattr(layer.experts, name) for name in EXPERT_TENSORS]
    assert_rows_close(out, layers.forward_once(x, weights, ids, *tensors, None, 1.0, 0, K, E, None, 0)[0])
    assert_matches(layer.eval(), x)


def test_a_hooked_linear_router_is_called():
    layer, x = hub_layer(), torch.randn(9, H)
    layer.router.register_forward_hook(lambda module, args, logits: -logits)
    assert_rows_close(layer(x)[1], layer.router(x).topk(K).values.softmax(-1))


@pytest.mark.parametrize(("weighted", "activation"), [(False, None), (True, F.relu)])
def test_shared_expert_and_gradient_scale(device, weighted, activation):
    layer = hub_layer(device, cls=layers.MegaBlocksMoeMLPWithSharedExpert, gradient_scale=0.25)
    up, down, *biases = layers.create_shared_expert_weights(H, 24, device, torch.float32, lambda w: w.normal_(std=0.3))
    assert (up.shape, down.shape, biases) == ((24, H), (H, 24), [None, None])
    shared = [nn.Parameter(tensor.to(device)) for tensor in (up, down, torch.randn(24), torch.randn(H))]
    layer.set_shared_expert_weights(*shared, weighted, activation)
    assert len(list(layer.parameters())) == 6

    def whole(x):
        routed, weights = reference(layer, x)
        own = F.linear((activation or F.gelu)(F.linear(x, shared[0], shared[2])), shared[1], shared[3])
        return (own + K * routed) / (K + 1) if weighted else own + routed, weights

    def functional(x):
        router, tensors = layer.router, [getattr(layer.experts, name) for name in EXPERT_TENSORS]
        arguments = (router.weight, router.bias, K, E, None, None, False, True, *tensors, 0.25, 1.0, 0, None, 0, False)
        return layers.moe_forward_with_shared_expert(x, *arguments, None, H, "grouped", *shared, weighted, activation)

    x, tensors = torch.randn(2, 9, H, device=device), leaves(layer) | {f"shared_{i}": w for i, w in enumerate(shared)}
    expected = step(whole, x, tensors)
    expected.update({name: expected[name] * 0.25 for name in tensors if "router" not in name})
    assert_steps_close(step(layer, x, tensors), expected)
    assert_steps_close(step(functional, x, tensors), expected)


def test_shared_weights_are_drawn_up_first():
    values = iter([1.0, 2.0])
    up, down, _, _ = layers.create_shared_expert_weights(2, 3, "cpu", torch.float16, lambda w: w.fill_(next(values)))
    assert up.eq(1).all() and down.eq(2).all() and up.dtype == torch.float16
    _, down, _, _ = layers.create_shared_expert_weights(2, 3, "cpu", torch.float16, nn.init.ones_, nn.init.zeros_)
    assert not down.any()


def test_functional_forms(device):
    layer, x = hub_layer(device), torch.randn(2, 10, H, device=device)
    router = (layer.router.weight, layer.router.bias, K, E)
    tensors = dict(zip(("w1", "w2", "w1_bias", "w2_bias"), (getattr(layer.experts, name) for name in EXPERT_TENSORS)))
    assert_matches(layer, x, lambda x: layers.moe_forward(x, *router, **tensors), alpha=1.702, capacity=10)

    logits, weights, ids = layers.route_tokens(x, *router)
    assert_rows_close(logits, layer.router(x).flatten(0, 1))
    out, counts = layers.forward_once(x, weights.flatten(), ids.flatten(), **tensors, top_k=K, num_experts=E)
    assert counts.tolist() == ids.flatten().bincount(minlength=E).tolist() and counts.max() > 10
    whole, _, scores = layers.moe_forward(x, *router, **tensors, forward_fn=layers.forward_once)
    assert torch.equal(whole, out.view_as(x))
    assert torch.equal(scores.T.gather(1, ids), weights) and scores.count_nonzero() == ids.numel()


def triton_tensor(data):
    """What transformers reads of a triton_kernels tensor in the strided layout."""
    layout = types.SimpleNamespace(unswizzle_data=lambda data: data)
    return types.SimpleNamespace(storage=types.SimpleNamespace(data=data.flatten(2).mT, layout=layout))


@pytest.mark.parametrize("form", ["MXFP4Weight", "checkpoint", "transformers"])
def test_mxfp4_experts(device, form):
    layer, x = hub_layer(device, cls=layers.CPUMegaBlocksMoeMLP), torch.randn(2, 5, H, device=device)
    packed = {name: quantize_mxfp4(getattr(layer.experts, name).mT) for name in EXPERT_TENSORS[:2]}
    vars(layer.experts).update({name: dequantize_mxfp4(w, torch.float32).mT for name, w in packed.items()})
    expected, _ = reference(layer, x)

    for name, weight in packed.items():
        delattr(layer.experts, name)
        precision = types.SimpleNamespace(weight_scale=triton_tensor(weight.scales))
        forms = {
            "MXFP4Weight": {name: weight},
            "checkpoint": {f"{name}_blocks": weight.blocks, f"{name}_scales": weight.scales},
            "transformers": {name: triton_tensor(weight.blocks), f"{name}_precision_config": precision},
        }
        vars(layer.experts).update(forms[form])
    assert_rows_close(layer(x)[0], expected)


def test_autocast(device):
    layer, x = hub_layer(device), torch.randn(9, H, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out, _ = layer(x)
        expected, _ = reference(layer, x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and layer.experts.down_proj.grad.dtype == torch.float32
    assert_rows_close(out, expected, 2e-2)


def test_compiles_whole(device):
    layer = hub_layer(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for tokens in (16, 17):
        assert_matches(layer, torch.randn(1, tokens, H, device=device), compiled)


def test_bad_input():
    layer, x = hub_layer(), torch.randn(3, H)
    with pytest.raises(TypeError, match="x: expected a tensor"):
        layer(None)
    with pytest.raises(ValueError, match=r"router's weight: expected shape \[E, 32\]"):
        layer(x[:, :32])
    with pytest.raises(ValueError, match="capacity factor"):
        hub_layer(capacity_factor=-1)(x)
    with pytest.raises(TypeError, match=r"\(w1\): expected a tensor, got NoneType"):
        layers.moe_forward(x, layer.router.weight, None, K, E)
    layer.experts = hub_layer(experts=2).experts  # one rank's share, and no group
    with pytest.raises(ValueError, match="expected 4 experts on this rank, got 2"):
        layer(x)
