"""Export and other tracers, and what the loss lists hold afterwards."""

import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from megablocks import MoE, dMoE
from megablocks.layers import _losses, moe, router
from tests.checks import assert_rows_close
from tests.layers.reference import build, clear_losses


def with_fakes(layer, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        layer(mode.from_tensor(x))


TRACERS = {
    "export": lambda layer, x: export(layer, (x,)),
    "strict export": lambda layer, x: export(layer, (x,), strict=True),
    "make_fx": lambda layer, x: make_fx(layer)(x),
    "fake tensors": with_fakes,
}


def losses(layer):
    return moe.batched_load_balancing_loss(layer.args) + router.batched_router_zloss(layer.args)


@pytest.mark.filterwarnings("ignore:While (compiling|exporting), we found certain side effects")
@pytest.mark.parametrize("trace_first", [True, False])
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_leaves_the_real_entry_alone(tracer, trace_first):
    layer, x = build(moe_zloss_weight=0.1), torch.randn(9, 16)
    layer(x)
    expected = losses(layer)
    if trace_first:
        clear_losses()
    TRACERS[tracer](layer, torch.randn(5, 16))
    if trace_first:
        layer(x)
    assert len(moe.get_load_balancing_loss()) == 1
    torch.testing.assert_close(losses(layer), expected)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = build(moe_zloss_weight=0.1)

    def forward(self, x):
        out = self.layer(x) + losses(self.layer)
        clear_losses()
        return out


def test_an_exported_step_finds_its_own_entries():
    step, x = Step(), torch.randn(9, 16)
    program = export(step, (torch.randn(9, 16),)).module()
    assert_rows_close(program(x), step(x))


@pytest.mark.filterwarnings("ignore:While (compiling|exporting), we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("cls", "factor"), [(MoE, 1), (MoE, 0.3), (MoE, 0), (dMoE, 1)])
def test_export_with_any_number_of_tokens(cls, factor, strict):
    layer = build(cls, moe_capacity_factor=factor).eval()
    shapes = ({0: Dim("tokens", max=10_000)},)
    program = export(layer, (torch.randn(24, 16),), dynamic_shapes=shapes, strict=strict).module()
    for tokens in (2, 6, 7, 24, 301):  # up to 6, a factor of 0.3 gives a capacity of 0, which drops nothing
        x = torch.randn(tokens, 16)
        assert_rows_close(program(x), layer(x))


@pytest.fixture
def not_yet_warned(monkeypatch):
    for name in ("BALANCING", "ROUTER_LOGITS"):
        monkeypatch.setattr(_losses, name, _losses.Record(f"Advice on {name}."))


def test_a_list_that_nobody_reads_warns_once(not_yet_warned):
    layer, x = build(moe_zloss_weight=0.1), torch.randn(2, 16)
    with pytest.warns(UserWarning, match="nothing has read") as caught:
        for _ in range(70):
            layer(x)
    assert [str(each.message).split()[-1] for each in caught] == ["ROUTER_LOGITS.", "BALANCING."]
    assert len(moe.get_load_balancing_loss()) == 70


def test_a_deep_model_and_a_list_in_use_do_not_warn(not_yet_warned):
    layers, x, live = [build() for _ in range(40)], torch.randn(2, 16), moe.get_load_balancing_loss()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for layer in layers:
            layer(x)
        for use in (live.clear, moe.get_load_balancing_loss):
            for _ in range(40):
                layers[0](x)
                use()
