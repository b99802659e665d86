"""Whole models with `experts_implementation="megablocks"`, against transformers' own `eager` experts."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import megablocks
from megablocks.functional import ClampedSwiGLU, moe_experts
from megablocks.integrations.transformers import _experts
from tests.small_models import (
    MODELS,
    assert_same_results,
    logits_and_gradients,
    random_tokens,
    runs_our_experts,
    small_model,
    transformers,
)

pytestmark = pytest.mark.transformers


@pytest.fixture(autouse=True)
def registered():
    megablocks.integrations.transformers.register()


def on_our_experts(model, tokens):
    model.set_experts_implementation("megablocks")
    with runs_our_experts():
        return logits_and_gradients(model, tokens)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name):
    model, tokens = small_model(name, device), random_tokens(device, 40)
    expected = logits_and_gradients(model, tokens)
    assert_same_results(on_our_experts(model, tokens), expected, 1e-4)


class SameChoices(TorchFunctionMode):
    """Each `topk` takes the indices that it took in the first run, so that no rounding chooses an expert."""

    def __init__(self):
        super().__init__()
        self.choices = []

    def __enter__(self):
        self.calls = 0
        return super().__enter__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if self.calls == len(self.choices):
            self.choices.append(result.indices)
        indices, self.calls = self.choices[self.calls], self.calls + 1
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_within_eagers_bound_of_float32(device, name):
    model, tokens = small_model(name, device, torch.bfloat16, 1), random_tokens(device, 40)
    if name == "gpt_oss":  # at a clamp, a rounding decides whether a value gets a gradient at all
        model.model.layers[0].mlp.experts.gate_up_proj_bias.data /= 8
    routing = SameChoices()
    with routing:
        exact = logits_and_gradients(copy.deepcopy(model).float(), tokens)
    for run in (logits_and_gradients, on_our_experts):
        with routing:
            results = run(model, tokens)
        assert routing.calls
        names = [name for name in exact if "sinks" not in name]  # attention's four sums, which mostly cancel
        assert_same_results(
            {name: results[name].float() for name in names}, {name: exact[name] for name in names}, 4e-2
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_from_pretrained_with_checkpointing(device, tmp_path, reentrant):
    model, tokens = small_model("qwen3_moe", device), random_tokens(device)
    expected = logits_and_gradients(model, tokens)
    model.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="megablocks")
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with runs_our_experts():
        actual = logits_and_gradients(model, tokens)
    assert_same_results(actual, expected, 1e-4)


def test_balancing_loss(device):
    model, tokens = small_model("gpt_oss", device), random_tokens(device)
    expected = logits_and_gradients(model, tokens, output_router_logits=True)
    model.set_experts_implementation("megablocks")
    assert_same_results(logits_and_gradients(model, tokens, output_router_logits=True), expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_compiled_generation_with_a_static_cache(device, name, monkeypatch):
    model, prompt = small_model(name, device, layers=2 if name == "gpt_oss" else 1).eval(), random_tokens(device, 3)
    options = {"max_new_tokens": 5, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    expected = model.generate(prompt, **options)

    class Seen:
        fused_while_compiling = False

    seen = Seen()

    def spy(*args, **kwargs):
        if torch.compiler.is_compiling():
            seen.fused_while_compiling = isinstance(kwargs["activation"], (str, ClampedSwiGLU))
        return moe_experts(*args, **kwargs)

    monkeypatch.setattr(_experts, "moe_experts", spy)
    backend = {} if device.type == "cuda" else {"backend": "aot_eager", "mode": None}  # by default, CUDA graphs
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    model.set_experts_implementation("megablocks")
    torch.compiler.reset()
    actual = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert actual.tolist() == expected.tolist()
    assert seen.fused_while_compiling


def test_transformers_is_optional():
    script = f"import sys; sys.path[:] = {sys.path!r}; sys.modules['transformers'] = None\n"
    script += "import megablocks; megablocks.integrations.transformers.register()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: register() needs transformers" in result.stderr
