"""An activation is fused only if calling it would give what the kernels give."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megablocks.functional import ClampedSwiGLU, moe_experts
from megablocks.functional._activations import fused_function
from tests.checks import assert_rows_close
from tests.functional.experts_layer import formula, make_layer

MODULES = {"silu": nn.SiLU, "relu": nn.ReLU, "gelu": nn.GELU}


class DoubledSwiGLU(ClampedSwiGLU):
    def __call__(self, gate, up):
        return 2 * super().__call__(gate, up)


def assert_doubled(activation, stock, device="cpu", gate="concatenated"):
    """In training, where the input's gradient doubles too, and in inference."""
    layer = make_layer(device, tokens=9, dtype=torch.float32, gate=gate)
    x = layer["x"].requires_grad_()
    actual, expected = moe_experts(**layer, activation=activation), 2 * formula(**layer, activation=stock)
    assert_rows_close(actual, expected)
    assert_rows_close(*(torch.autograd.grad(out.sum(), x)[0] for out in (actual, expected)))
    with torch.no_grad():
        assert_rows_close(moe_experts(**layer, activation=activation), expected)


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate"])
def test_a_subclass_of_the_clamped_gate(device, gate):
    assert_doubled(DoubledSwiGLU(1.5, 1.0), ClampedSwiGLU(1.5, 1.0), device, gate)


def test_a_patched_clamped_gate(monkeypatch):
    monkeypatch.setattr(ClampedSwiGLU, "__call__", doubling(ClampedSwiGLU.__call__))
    assert_doubled(ClampedSwiGLU(), ClampedSwiGLU())


@pytest.mark.parametrize("change", ["forward", "__call__", "instance", "class", "hook"])
@pytest.mark.parametrize("name", MODULES)
def test_a_changed_module(name, change, monkeypatch):
    cls = MODULES[name]
    module = cls()
    if change == "instance":
        module.forward = doubling(module.forward)
    elif change == "class":
        monkeypatch.setattr(cls, "forward", doubling(cls.forward))
    elif change == "hook":
        module.register_forward_hook(lambda module, args, out: 2 * out)
    else:
        module = type("Doubled", (cls,), {change: doubling(getattr(cls, change))})()
    assert_doubled(module, name)


def test_a_subclass_of_partial():
    doubled = type("Doubled", (functools.partial,), {"__call__": doubling(functools.partial.__call__)})
    assert_doubled(doubled(F.gelu, approximate="tanh"), "gelu_tanh")


@pytest.mark.parametrize("name", MODULES)
def test_a_patched_function(name, monkeypatch):
    monkeypatch.setattr(F, name, doubling(getattr(F, name)))
    assert fused_function(getattr(F, name)) is None


@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_unchanged_stays_fused(compiled):
    renamed = type("Renamed", (ClampedSwiGLU,), {})
    stock = [renamed(), F.silu, torch.relu, functools.partial(F.gelu, approximate="tanh"), nn.SiLU(), nn.GELU()]

    def numbers(x):
        return x + torch.tensor([fused_function(activation) or 0 for activation in [*stock, DoubledSwiGLU()]])

    call = torch.compile(numbers, fullgraph=True, backend="eager") if compiled else numbers
    assert call(torch.tensor(0)).tolist() == [6, 1, 4, 3, 1, 2, 0]
