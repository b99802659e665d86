"""gpt-oss's block in float64, and hub layers over plain tensors."""

import types

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks._formula import routed_experts
from megablocks import layers
from tests.checks import assert_rows_close
from tests.layers.reference import drop_overflow

H, FEATURES, E, K = 64, 32, 4, 2
EXPERT_TENSORS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def hub_layer(device="cpu", dtype=torch.float32, cls=layers.MegaBlocksMoeMLP, experts=E, **attributes):
    layer = cls()
    layer.router = nn.Linear(H, experts, device=device, dtype=dtype)
    layer.router.top_k = min(K, experts)
    tensors = (
        torch.randn(experts, H, 2 * FEATURES) * H**-0.5,
        torch.randn(experts, FEATURES, H) * FEATURES**-0.5,
        torch.randn(experts, 2 * FEATURES) * 4,  # reaches the clamps
        torch.randn(experts, H),
    )
    tensors = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in zip(EXPERT_TENSORS, tensors)}
    layer.experts = types.SimpleNamespace(**tensors, **attributes)
    return layer


def leaves(layer):
    return {"router": layer.router.weight, "router_bias": layer.router.bias} | {
        name: getattr(layer.experts, name) for name in EXPERT_TENSORS
    }


def reference(layer, x, alpha=1.0, limit=7.0, norm=None, uniform=False, capacity=None):
    """(output, expert weights), differentiable in the layer's own tensors."""
    tokens, (_, _, w1, w2, b1, b2) = x.reshape(-1, H), (tensor.double() for tensor in leaves(layer).values())
    logits, ids = F.linear(tokens, layer.router.weight, layer.router.bias).topk(layer.router.top_k)
    weights = logits.double().softmax(-1)
    if norm:
        weights = weights / weights.norm(norm, -1, keepdim=True)
    if uniform:
        ids = torch.arange(ids.numel(), device=x.device).view_as(ids) % len(w1)
    if capacity is not None:
        ids = drop_overflow(ids, len(w1), capacity)
    options = {"up_bias": b1, "down_bias": b2, "activation": (alpha, limit), "gate": "interleaved"}
    return routed_experts(tokens, ids, weights, w1.mT, w2.mT, **options).view(x.shape), weights


def step(call, x, tensors):
    """The two results of `call(x)`, and gradients. The output's gradient depends on each token alone."""
    tensors = {"x": x.detach().requires_grad_(), **tensors}
    out, weights = call(tensors["x"])[:2]
    gradients = torch.autograd.grad(out, list(tensors.values()), (3 * x).cos().to(out.dtype))
    return {"out": out, "weights": weights, **dict(zip(tensors, gradients))}


def assert_steps_close(actual, expected, tolerance=1e-4):
    for name, value in expected.items():
        result = actual[name]
        if name.endswith("_proj"):  # by expert: a clamped feature's own row is all but zero
            result, value = result.flatten(1), value.flatten(1)
        elif name == "router":  # whole: an expert that no token chose has a row of zeros
            result, value = result.flatten(), value.flatten()
        assert_rows_close(result, value, tolerance, name)
