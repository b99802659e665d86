"""Random arguments for `moe_experts`, its formula in float64, and the comparison of the two."""

import torch

from benchmarks._formula import routed_experts
from megablocks.functional import ClampedSwiGLU, moe_experts
from tests.checks import TOLERANCE, dirty_memory
from tests.expert_checks import assert_located, assert_same_bits


def make_layer(
    device,
    tokens=150,
    hidden=72,
    features=104,
    experts=4,
    top_k=2,
    dtype=torch.bfloat16,
    gate="concatenated",
    biased=False,
):
    """Keyword arguments at unit scale. `gate` may also be "separate", for a `w_gate`."""

    def normal(*shape, fan_in=1):
        return (torch.randn(shape, device=device) * max(fan_in, 1) ** -0.5).to(dtype)

    columns = features if gate in (None, "separate") else 2 * features
    layer = {
        "x": normal(tokens, hidden),
        "expert_ids": torch.rand(tokens, experts + top_k, device=device).argsort()[:, :top_k] % experts,
        "expert_weights": torch.rand(tokens, top_k, device=device)
        .add(0.5)
        .to(torch.promote_types(dtype, torch.float32)),
        "w_up": normal(experts, columns, hidden, fan_in=hidden),
        "w_down": normal(experts, hidden, features, fan_in=features),
    }
    if gate == "separate":
        layer["w_gate"] = normal(experts, columns, hidden, fan_in=hidden)
    else:
        layer["gate"] = gate
    if biased:
        layer.update(up_bias=normal(experts, columns, fan_in=4), down_bias=normal(experts, hidden, fan_in=4))
    return layer


def formula(*args, activation="silu", **options):
    """`moe_experts` in float64."""
    if isinstance(activation, ClampedSwiGLU):
        activation = (activation.alpha, activation.limit, activation.offset)
    return routed_experts(*args, activation=activation, **options)


def step(layer, grad=None, *, function=moe_experts, trained=None):
    """The output as "out", and the gradient of each float tensor (or each of `trained`) under its name."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in layer.items()
        if torch.is_tensor(value) and value.is_floating_point() and (trained is None or name in trained)
    }
    out = function(**{**layer, **leaves})
    grads = torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out) if grad is None else grad)
    return {"out": out.detach(), **dict(zip(leaves, grads))}


def expected_step(layer, grad=None):
    wide = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in layer.items()}
    return step(wide, None if grad is None else grad.double(), function=formula)


def compare(results, expected, tolerance=None, whole_experts=False):
    """Row by row, but for sums of too few terms, which may cancel and so have no bound on their relative error.

    Those are a token's K routing gradients, which are taken by columns, and with `whole_experts` the rows of a
    weight's gradient, which are taken an expert at a time.
    """
    assert results.keys() == expected.keys()
    for name, actual in results.items():
        wanted = expected[name]
        if name == "expert_weights":
            actual, wanted = actual.T, wanted.T
        elif whole_experts and actual.dim() == 3:
            actual, wanted = actual.flatten(1), wanted.flatten(1)
        bound = tolerance or max(TOLERANCE[actual.dtype], TOLERANCE[results["out"].dtype])
        assert_located(actual, wanted, name if name == "out" else f"gradient of {name}", bound)


def assert_same_results(actual, expected):
    for name, result in expected.items():
        assert_same_bits(actual[name], result, name)


def check(layer, grad=None, **options):
    grad = torch.randn_like(layer["x"]) if grad is None else grad
    expected = expected_step(layer, grad)
    dirty_memory(layer["x"].device)
    results = step(layer, grad)
    compare(results, expected, **options)
    return results
