"""Each fused activation and its slope, element by element.

The weights only select columns, so every product is exact and a result is the activation, rounded. Where GELU is
small, its two forms differ by several percent of the value, which a row's norm would hide.
"""

import math

import pytest
import torch

from megablocks.functional import ClampedSwiGLU, moe_experts, quantize_mxfp4
from tests.checks import skip_interpreted

FEATURES, ALPHA, LIMIT = 128, 1.702, 3.0
FORMULAS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (-x / math.sqrt(2)).erfc() / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
    "clamped": lambda x: x.clamp(max=LIMIT) / (1 + (-ALPHA * x.clamp(max=LIMIT)).exp()),
}
OFFSETS = {"clamped": 1.0, "clamped-no-offset": 0.0}
FORMULAS["clamped-no-offset"] = FORMULAS["clamped"]
# A few roundings of the value, and float32's error where the terms of a slope cancel.
RELATIVE, ABSOLUTE = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}, 1e-5

CASES = [
    (name, gate)
    for name in FORMULAS
    for gate in (None, "concatenated", "interleaved", "separate")
    if gate or name not in OFFSETS
]
every_case = pytest.mark.parametrize(("name", "gate"), CASES)


def points(tokens, dtype, device):
    """[T, 2F]: gates, then ups. The first token has zero and the limits themselves, and the others lie between."""
    gates = (torch.arange(FEATURES) - FEATURES // 2 + torch.arange(tokens)[:, None] / tokens) / 8
    ups = torch.randint(-16, 17, (tokens, FEATURES)) / 4
    return torch.cat([gates, ups], 1).to(device, dtype)


def formula(name, gate, x):
    """[T, 2F] in float64: the activation, then zeros."""
    gates, ups = x.double().chunk(2, 1)
    factor = 1 if gate is None else ups.clamp(-LIMIT, LIMIT) + OFFSETS[name] if name in OFFSETS else ups
    return torch.cat([FORMULAS[name](gates) * factor, torch.zeros_like(ups)], 1)


def experts(name, gate, x, store=torch.clone):
    identity = torch.eye(2 * FEATURES, dtype=x.dtype, device=x.device)
    gates, ups = identity.chunk(2)
    interleaved = torch.stack([gates, ups], 1).flatten(0, 1)
    weights = {"w_up": {None: gates, "concatenated": identity, "interleaved": interleaved, "separate": ups}[gate]}
    weights.update(w_down=gates.T, **({"w_gate": gates} if gate == "separate" else {}))
    weights = {key: store(weight.expand(2, -1, -1).contiguous()) for key, weight in weights.items()}
    ids = torch.arange(len(x), device=x.device)[:, None] % (2 if x.is_cuda else 1)  # the interpreter pays by the tile
    activation = ClampedSwiGLU(ALPHA, LIMIT, OFFSETS[name]) if name in OFFSETS else name
    options = {"activation": activation, "gate": None if gate == "separate" else gate}
    return moe_experts(x, ids, torch.ones_like(ids, dtype=torch.float32), **weights, **options)


def assert_elements_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=RELATIVE[actual.dtype], atol=ABSOLUTE)


def slopes(out, x):
    return torch.autograd.grad(out, x, torch.ones_like(out))[0]


def check_training(name, gate, x):
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    actual, expected = experts(name, gate, x), formula(name, gate, wide)
    assert_elements_close(actual, expected)
    assert_elements_close(slopes(actual, x), slopes(expected, wide))


def transposed(weight):
    return weight.mT.contiguous().mT


@pytest.mark.parametrize("dtype", RELATIVE, ids=str)
def test_the_bounds_tell_the_two_gelus_apart(dtype):
    x = points(1, dtype, "cpu").double().requires_grad_()
    exact, approximate = formula("gelu", None, x), formula("gelu_tanh", None, x)
    for right, wrong in ((exact, approximate), (slopes(exact, x), slopes(approximate, x))):
        assert_elements_close(right.to(dtype), right)
        with pytest.raises(AssertionError):
            assert_elements_close(wrong.to(dtype), right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@every_case
def test_values_and_slopes(kernel_device, name, gate, dtype):
    skip_interpreted(kernel_device, when=dtype == torch.float16)
    check_training(name, gate, points(4, dtype, kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@every_case
def test_values_and_slopes_over_several_tiles(name, gate, dtype):
    check_training(name, gate, points(600, dtype, "cuda"))


@pytest.mark.parametrize(
    ("store", "dtype"),
    [(torch.clone, torch.float16), (transposed, torch.float16), (quantize_mxfp4, torch.bfloat16)],
    ids=["linear", "transposed", "mxfp4"],
)
@every_case
def test_values_in_inference(device, name, gate, store, dtype):
    for tokens in (1, 4, 600) if device.type == "cuda" else (4,):  # a GPU streams the weights for few, and tiles many
        x = points(tokens, dtype, device)
        assert_elements_close(experts(name, gate, x, store), formula(name, gate, x))
