"""The hub layer's `forward` on transformers' gpt-oss, bound as `kernels` binds it."""

import types

import pytest
import torch
from torch import nn

from megablocks.layers import MegaBlocksMoeMLP
from tests.checks import assert_rows_close
from tests.small_models import (
    HIDDEN,
    runs_our_experts,
    small_model,
    transformers,
)

pytestmark = pytest.mark.transformers


def bind(model):
    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(MegaBlocksMoeMLP.forward, layer.mlp)
    return model


class Adapter(nn.Module):
    """Holds a module as PEFT does, and changes its result."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, *args):
        return 2 * self.base_layer(*args)


@pytest.mark.parametrize("how", ["hook", "forward", "adapter"])
def test_wrapped_experts_give_their_own_result(how):
    model, x = small_model("gpt_oss", layers=1), torch.randn(2, 5, HIDDEN)
    block = model.model.layers[0].mlp
    expected, original = 2 * block(x)[0], block.experts.forward
    if how == "hook":
        block.experts.register_forward_hook(lambda module, args, out: 2 * out)
    elif how == "forward":
        block.experts.forward = lambda *args: 2 * original(*args)
    else:
        block.experts = Adapter(block.experts)
    bind(model)
    assert_rows_close(block(x)[0], expected)


def doubling_subclass(module, method):
    """Doubles what `method` returns: of a router's three results, the weights."""
    original = getattr(type(module), method)

    def doubled(self, *args):
        result = original(self, *args)
        return (result[0], 2 * result[1], result[2]) if isinstance(result, tuple) else 2 * result

    module.__class__ = type(type(module).__name__, (type(module),), {method: doubled})


def set_later_flag(block):
    """As a later transformers might have it: the flag is on the module, and only transformers' forward obeys it."""
    block.experts.has_doubling = True
    block.experts.config._experts_implementation = "obeys_has_doubling"


ALTERATIONS = {
    "gate_of_the_instance": lambda block: setattr(block.experts, "_apply_gate", lambda rows: rows[:, ::2].tanh()),
    "gate_of_a_subclass": lambda block: doubling_subclass(block.experts, "_apply_gate"),
    "forward_of_a_subclass": lambda block: doubling_subclass(block.experts, "forward"),
    "router_of_a_subclass": lambda block: doubling_subclass(block.router, "forward"),
    "later_flag": set_later_flag,
}


@pytest.mark.parametrize("how", ALTERATIONS)
def test_altered_modules_give_their_own_result(how, monkeypatch):
    moe = transformers.integrations.moe
    functions = moe.ExpertsInterface._global_mapping
    if how == "later_flag":
        monkeypatch.setitem(moe.use_experts_implementation.__kwdefaults__, "has_doubling", False)
    monkeypatch.setitem(functions, "obeys_has_doubling", lambda *args: 2 * functions["batched_mm"](*args))
    model, x = small_model("gpt_oss", layers=1), torch.randn(2, 5, HIDDEN)
    block = model.model.layers[0].mlp
    stock = block(x)[0]
    ALTERATIONS[how](block)
    expected = block(x)[0]
    assert not torch.allclose(expected, stock)
    bind(model)
    assert_rows_close(block(x)[0], expected)


def test_stock_modules_are_read_and_compile_whole():
    model, x = small_model("gpt_oss", layers=1), torch.randn(2, 5, HIDDEN)
    block = model.model.layers[0].mlp
    expected = block(x)[0]
    bind(model)
    with runs_our_experts():
        assert_rows_close(block(x)[0], expected)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_rows_close(compiled(x)[0], expected)
    assert "megablocks" in graphs[0]


@pytest.mark.parametrize("option", ["experts.capacity_factor", "experts.gradient_scale", "expert_parallel_group"])
def test_options_that_altered_experts_cannot_obey(option):
    block = bind(small_model("gpt_oss", layers=1)).model.layers[0].mlp
    doubling_subclass(block.experts, "_apply_gate")
    owner, _, name = option.rpartition(".")
    setattr(block.get_submodule(owner), name, 0.5)
    with pytest.raises(ValueError, match=option):
        block(torch.randn(2, 5, HIDDEN))


def test_accelerate_hooks():
    """Those of a model on several devices do not keep our kernels out, and offloaded weights are fetched."""
    accelerate = pytest.importorskip("accelerate")
    model, x = small_model("gpt_oss", layers=1), torch.randn(2, 5, HIDDEN)
    block = model.model.layers[0].mlp
    expected = block(x)[0]
    bind(model)
    accelerate.hooks.attach_execution_device_hook(block, torch.device("cpu"))
    with runs_our_experts():
        assert_rows_close(block(x)[0], expected)
    accelerate.hooks.remove_hook_from_submodules(block)
    accelerate.cpu_offload(block, torch.device("cpu"))
    assert block.experts.down_proj.is_meta
    assert_rows_close(block(x)[0], expected)
