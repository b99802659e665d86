"""A module given as `activation_fn` is a submodule, and an overridden method is never fused away."""

import copy
import functools

import pytest
import torch
from torch import nn

from megablocks import MoE, ParallelDroplessMLP, dMoE
from megablocks.layers.mlp import GroupedMLP
from tests.checks import assert_rows_close
from tests.layers.reference import build, layer_output

SLOPE = "experts.mlp.activation_fn.weight"


@pytest.fixture(params=["MoE", "MoE-unfused", "glu", "glu-unfused", "sparse-unfused"])
def make(request):
    kind, *unfused = request.param.split("-")
    fields = {"MoE": {"moe_capacity_factor": 0}, "glu": {"mlp_type": "glu"}, "sparse": {"mlp_impl": "sparse"}}[kind]

    def make(activation):
        layer = build(MoE if kind == "MoE" else dMoE, activation_fn=activation, **fields)
        if unfused:
            layer.experts.mlp.register_forward_hook(lambda *_: None)
        return layer

    return make


def test_its_parameter_is_cast_listed_and_trained(make):
    layer, x = make(nn.PReLU()).double(), torch.randn(9, 16, dtype=torch.float64)
    slope = dict(layer.named_parameters())[SLOPE]
    actual, expected = layer(x), layer_output(layer.state_dict(), layer.args, x, layer.router(x)[2])
    assert_rows_close(actual, expected)
    assert_rows_close(*(torch.autograd.grad(out.square().sum(), slope)[0] for out in (actual, expected)))


def test_it_follows_eval(make):
    layer, x = make(nn.Dropout()), torch.randn(9, 16)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


def test_it_can_be_copied_and_replaced(make):
    layer, x = make(nn.PReLU(init=0.0)), torch.randn(9, 16)
    other = copy.deepcopy(layer)
    other.get_parameter(SLOPE).data.fill_(1)
    assert not torch.allclose(layer(x), other(x))
    layer.experts.mlp.activation_fn = nn.Identity()
    assert_rows_close(layer(x), other(x))


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loads_strictly_with_or_without_it(assign):
    state = nn.Sequential(build(activation_fn=nn.PReLU(init=0.5))).state_dict()
    model = nn.Sequential(build(activation_fn=nn.PReLU(init=0.125)))
    without = {key: value for key, value in state.items() if key != f"0.{SLOPE}"}
    model.load_state_dict(without, assign=assign)
    assert model[0].get_parameter(SLOPE).item() == 0.125 and f"0.{SLOPE}" not in without
    model.load_state_dict(state, assign=assign)
    assert model[0].get_parameter(SLOPE).item() == 0.5


def test_a_checkpoint_with_half_of_it_is_refused():
    layer = build(activation_fn=nn.Sequential(nn.PReLU(), nn.PReLU()))
    state = layer.state_dict()
    del state["experts.mlp.activation_fn.1.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict(state)


@pytest.mark.parametrize(
    ("cls", "method"), [(GroupedMLP, "__call__"), (GroupedMLP, "forward"), (ParallelDroplessMLP, "permute_and_compute")]
)
def test_a_patched_method_runs(cls, method, monkeypatch):
    layer, x = build(bias=False), torch.randn(9, 16)
    expected, original = 2 * layer(x), getattr(cls, method)
    monkeypatch.setattr(cls, method, functools.wraps(original)(lambda *args: 2 * original(*args)))
    assert_rows_close(layer(x), expected)
