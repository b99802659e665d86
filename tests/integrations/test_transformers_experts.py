"""Single experts modules: every layout of the interface, gate functions, activations and sentinel ids."""

import copy
import functools
import importlib
import inspect
import types
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megablocks.functional._activations import fused_function
from megablocks.integrations.transformers import _experts, register
from tests.checks import assert_rows_close
from tests.small_models import assert_same_results, runs_our_experts, transformers

ACT2FN = importlib.import_module("transformers.activations").ACT2FN
moe = importlib.import_module("transformers.integrations.moe")
pytestmark = pytest.mark.transformers

H, F, E, K = 64, 32, 4, 2


@pytest.fixture(autouse=True)
def registered():
    register()


def experts_module(act="silu", gate_function=None, **flags):
    """A model author's module, whose own forward computes every expert for every token."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn, self.num_experts = ACT2FN[act], E

        def forward(self, x, ids, weights):
            name = "gate_up_proj" if self.has_gate else "up_proj"
            rows = self.between(self.project(x, name))
            rows = self.project(rows, "down_proj")
            if getattr(self, "has_post_expert_norm", False):
                owners = torch.arange(E, device=x.device).repeat_interleave(len(x))
                rows = self._apply_post_expert_norm(rows.flatten(0, 1), owners).view_as(rows)
            shares = ((ids[..., None] == torch.arange(E, device=x.device)) * weights[..., None]).sum(1)
            return (rows * shares.T[..., None]).sum(0)

        def project(self, x, name):
            weight = getattr(self, name)
            out = x @ (weight if self.is_transposed else weight.mT)
            return out + getattr(self, name + "_bias")[:, None] if self.has_bias else out

        def between(self, rows):
            if not self.has_gate:
                return self.act_fn(rows)
            if gate_function or self.is_concatenated:
                return self._apply_gate(rows)
            return self.act_fn(rows[..., 0::2]) * rows[..., 1::2]

    if gate_function:
        Experts._apply_gate = gate_function
    module = moe.use_experts_implementation(Experts, **flags)(types.SimpleNamespace(_experts_implementation="eager"))
    for name, shape in [
        ("gate_up_proj", (2 * F, H)) if module.has_gate else ("up_proj", (F, H)),
        ("down_proj", (H, F)),
    ]:
        weight = torch.randn(E, *shape) * shape[1] ** -0.5
        setattr(module, name, nn.Parameter(weight.mT.contiguous() if module.is_transposed else weight))
        if module.has_bias:
            setattr(module, name + "_bias", nn.Parameter(torch.randn(E, shape[0])))
    return module


def normed_experts_module(**flags):
    """With a norm after each expert. Its bias would reach the result from a skipped slot, if one were counted."""
    module = experts_module(**flags)
    module.has_post_expert_norm = True  # by hand, as transformers 5.17 cannot
    module.gain, module.shift = nn.Parameter(torch.randn(E, H)), nn.Parameter(torch.randn(E, H))
    type(module)._apply_post_expert_norm = lambda self, rows, ids: (
        nn.functional.rms_norm(rows, (H,), eps=1e-6) * self.gain[ids] + self.shift[ids]
    )
    return module


def inputs(device, tokens=19, sentinels=False):
    ids = torch.rand(tokens, E).topk(K).indices
    if sentinels:
        ids[torch.rand(tokens, K) < 0.4] = E
    return torch.randn(tokens, H).to(device), ids.to(device), torch.rand(tokens, K).add(0.1).to(device)


def results(module, implementation, x, ids, weights, call=None):
    module.config._experts_implementation = implementation
    module.zero_grad()
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = (module if call is None else call)(x, ids, weights)
    out.backward(torch.linspace(-1, 2, out.numel(), device=x.device).view_as(out).sin().to(out.dtype))
    gradients = {f"experts.{name}": parameter.grad for name, parameter in module.named_parameters()}
    return {"out": out, "x": x.grad, "weights": weights.grad, **gradients}


def assert_matches_eager(module, *arguments):
    module.to(arguments[0].device)
    expected = results(module, "eager", *arguments)
    with runs_our_experts():
        actual = results(module, "megablocks", *arguments)
    assert_same_results(actual, expected, 1e-4)


def is_fused(module):
    return fused_function(_experts._between_projections(module)[0]) is not None


def reversed_gate(self, rows):
    up, gate = rows.chunk(2, -1)
    return torch.tanh(gate) * up.clamp(max=1.0)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "gate",
    [{}, {"is_concatenated": False}, {"has_gate": False}, {"gate_function": reversed_gate}],
    ids=["concatenated", "interleaved", "none", "own"],
)
def test_every_layout_with_sentinels(device, gate, is_transposed, has_bias):
    module = experts_module(has_bias=has_bias, is_transposed=is_transposed, **gate)
    assert is_fused(module) == ("gate_function" not in gate)
    assert_matches_eager(module, *inputs(device, sentinels=True))


@given(st.integers(0, 40), st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["relu2", "gelu", "mish"]))
def test_any_batch(tokens, has_gate, has_bias, sentinels, act):
    torch.manual_seed(tokens)
    module = experts_module(act, has_gate=has_gate, has_bias=has_bias)
    x, ids, weights = inputs("cpu", tokens, sentinels)
    expected = module(x, ids, weights)
    module.config._experts_implementation = "megablocks"
    assert_rows_close(module(x, ids, weights), expected)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("skipped", [E, -1])
@pytest.mark.parametrize("flags", [{"has_bias": True}, {"has_gate": False, "is_transposed": True}])
def test_a_norm_after_each_expert(device, flags, skipped, tokens):
    module, (x, ids, weights) = normed_experts_module(**flags), inputs(device, tokens, sentinels=tokens > 1)
    ids = ids.masked_fill(ids == E, skipped)
    assert_matches_eager(module, x, ids, weights)
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, H)


@pytest.fixture
def later_release(monkeypatch):
    """A transformers with one more flag, `has_doubling`, which its `grouped_mm` obeys."""
    decorator, grouped_mm = moe.use_experts_implementation, moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"]

    def with_the_flag(experts_class=None, *, has_doubling=False):
        return decorator(experts_class)

    with monkeypatch.context() as patch:
        patch.setattr(moe, "use_experts_implementation", with_the_flag)
        patch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", lambda *args: 2 * grouped_mm(*args))
        register()
        yield
    register()


@pytest.mark.parametrize("attribute", ["has_doubling", "stored_under_another_name"])
def test_an_unknown_flag_falls_back_with_a_warning(later_release, attribute):
    module, arguments = experts_module(), inputs("cpu")
    expected = 2 * module(*arguments)
    setattr(module, attribute, True)
    module.config._experts_implementation = "megablocks"
    with pytest.warns(UserWarning, match="Experts depends on has_doubling"):
        assert_rows_close(module(*arguments), expected)


def test_an_unknown_flag_at_its_default_changes_nothing(later_release):
    module = experts_module()
    module.has_doubling = False
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has_doubling")
        assert_matches_eager(module, *inputs("cpu"))
        torch.compiler.reset()
        compiled, arguments = torch.compile(module, fullgraph=True, backend="eager"), inputs("cpu")
        assert_rows_close(compiled(*arguments), module(*arguments))


FUSED = ["silu", "swish", "relu", "relu2", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate"]
FUSED += ["gelu_pytorch_tanh", "gelu_python_tanh"]


@pytest.mark.parametrize("act", [*FUSED, "quick_gelu", "gelu_10", "prelu"])
def test_activations(act):
    """In float64, which tells the two GELUs apart."""
    module = experts_module(act).double()
    assert is_fused(module) == (act in FUSED)
    x, ids, weights = inputs("cpu")
    arguments = (x.double() * 3, ids, weights.double())
    assert_same_results(results(module, "megablocks", *arguments), results(module, "eager", *arguments), 1e-8)


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_an_altered_activation_runs(how):
    module = experts_module()
    if how == "hook":
        module.act_fn.register_forward_hook(lambda module, args, out: out + 1)
    else:
        module.act_fn.forward = torch.tanh
    assert_matches_eager(module, *inputs("cpu"))


class AnyConfig:
    """Answers for every model's own names of the sizes."""

    _experts_implementation, moe_latent_size = "eager", None
    hidden_size = moe_hidden_size = H
    swiglu_alpha, swiglu_limit, swiglu_limits, limit_after_act = 1.3, 1.5, (1.5,), False
    hidden_act, hidden_activation, mlp_hidden_act = "silu", "gelu_pytorch_tanh", "relu2"

    def __getattr__(self, name):
        if name.endswith(("size", "dim")):
            return F
        if name.endswith("experts"):
            return E
        if name.endswith("eps"):
            return 1e-6
        if name.endswith("softcap"):
            return 1.5
        raise AttributeError(name)


def model_experts(model, name):
    cls = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    module = cls(AnyConfig(), 0) if "layer_idx" in inspect.signature(cls).parameters else cls(AnyConfig())
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


@pytest.mark.parametrize(
    ("model", "name", "fused"),
    [
        ("gpt_oss", "GptOssExperts", True),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", True),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", True),
        ("nemotron_h", "NemotronHExperts", True),
        ("deepseek_v4", "DeepseekV4Experts", True),
        ("glm5_next", "Glm5NextTextExperts", True),
        ("hy_v4", "HYV4Experts", True),
    ],
)
def test_gate_functions_of_real_models(device, model, name, fused):
    module = model_experts(model, name)
    if hasattr(module, "alpha"):
        module.alpha, module.limit = 1.1, 0.9
    assert is_fused(module) == fused
    assert_matches_eager(module, *inputs(device))


def experts_classes():
    """(model, class name) of every class that the installed transformers has decorated."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "use_experts_implementation" in file.read_text("utf-8"):
            source = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for name, cls in inspect.getmembers(source, inspect.isclass):
                code = getattr(getattr(cls, "forward", None), "__code__", None)
                if cls.__module__ == source.__name__ and code and code.co_filename == moe.__file__:
                    yield file.parent.name, name


def test_every_experts_class_of_transformers(device):
    """Outputs and gradients. A flag that we do not know fails here, since our operators then do not run."""
    classes = list(experts_classes())
    assert len(classes) >= 55  # transformers 5.17 has these many
    for model, name in classes:
        print(name)  # shown on a failure
        module, arguments = model_experts(model, name), inputs(device)
        assert_matches_eager(module, *arguments)
        with torch.no_grad():  # inference takes other kernels
            actual = module(*arguments)
            module.config._experts_implementation = "eager"
            assert_rows_close(actual, module(*arguments))


@pytest.mark.parametrize("how", ["instance", "subclass", "decorator"])
def test_a_replaced_gate_function_is_honoured(how):
    module = model_experts("gpt_oss", "GptOssExperts")
    original = type(module)._apply_gate

    def doubled(self, rows):
        return 2 * original(self, rows)

    if how == "instance":
        module._apply_gate = functools.partial(doubled, module)
    else:
        function = functools.wraps(original)(doubled) if how == "decorator" else doubled
        module.__class__ = type("GptOssExperts", (type(module),), {"_apply_gate": function})
    assert_matches_eager(module, *inputs("cpu"))


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "autocast"),
    [
        (torch.float32, torch.float32, True),
        (torch.float32, torch.bfloat16, True),
        (torch.float32, torch.bfloat16, False),
    ],
)
@pytest.mark.parametrize("make", [experts_module, normed_experts_module])
def test_mixed_precision(device, make, x_dtype, weight_dtype, autocast):
    module = make(has_bias=True).to(device, weight_dtype)
    x, ids, weights = inputs(device)
    expected = results(copy.deepcopy(module).float(), "eager", x, ids, weights)
    call = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(module.forward)
    actual = results(module, "megablocks", x.to(x_dtype), ids, weights, call)
    assert actual["out"].dtype == x_dtype and actual["experts.down_proj"].dtype == weight_dtype
    assert_same_results({name: value.float() for name, value in actual.items()}, expected, 3e-2)


@pytest.mark.parametrize(
    ("make", "gate_function"), [(experts_module, None), (experts_module, reversed_gate), (normed_experts_module, None)]
)
def test_compiles_whole(make, gate_function):
    module = make(gate_function=gate_function, has_bias=True)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in (16, 17):
        arguments = inputs("cpu", tokens, sentinels=True)
        assert_same_results(
            results(module, "megablocks", *arguments, compiled), results(module, "eager", *arguments), 1e-4
        )
