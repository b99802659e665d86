"""`set_precision`: FP8 products in transformers' models."""

import copy
import pickle

import pytest
import torch

from megablocks.functional import _reused_casts, moe_experts
from megablocks.integrations.transformers import _weights, quantize_experts, set_precision
from megablocks.layers import MegaBlocksMoeMLP
from tests.checks import row_errors
from tests.integrations.test_transformers_convert import family
from tests.small_models import logits_and_gradients, random_tokens, small_model

pytestmark = pytest.mark.transformers


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.fixture
def casts_made(monkeypatch):
    made, quantize = [], _reused_casts.quantize_fp8
    monkeypatch.setattr(_reused_casts, "quantize_fp8", lambda w, **options: made.append(w) or quantize(w, **options))
    return made


@pytest.mark.parametrize("weights", ["dense", "reused", "fp8"])
def test_the_experts_are_moe_experts_in_fp8(device, weights):
    model = small_model("mixtral", device, torch.bfloat16, 1, hidden_size=256, intermediate_size=128)
    keys = list((quantize_experts(model, "fp8") if weights == "fp8" else model).state_dict())
    assert set_precision(model, "fp8", reuse_casts=weights != "dense") is model and list(model.state_dict()) == keys
    experts, tokens = model.model.layers[0].mlp.experts, 8192 if device.type == "cuda" else 9
    x, ids, scores = torch.randn(tokens, 256).bfloat16(), torch.randint(8, (tokens, 2)), torch.rand(tokens, 2)
    arguments, stored = [each.to(device) for each in (x, ids, scores)], _weights.read_weights(experts)
    rounded, exact = (moe_experts(*arguments, *stored, precision=precision) for precision in ("fp8", None))
    if device.type == "cpu":
        assert torch.equal(experts(*arguments), rounded) and not torch.equal(rounded, exact)
    assert row_errors(experts(*arguments), exact).max() < 0.15
    set_precision(model, None)
    assert torch.equal(experts(*arguments), exact)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "dbrx", "llama4"])
def test_training_with_reused_casts(name, casts_made):
    exact = family(name) if name in ("dbrx", "llama4") else small_model(name, layers=1)
    each_call, reusing = (set_precision(copy.deepcopy(exact), "fp8", reuse_casts=reuse) for reuse in (False, True))
    tokens, matrices = random_tokens("cpu"), 3 if name == "dbrx" else 2
    expected = logits_and_gradients(exact, tokens)
    for key, result in logits_and_gradients(each_call, tokens).items():
        error = row_errors(result.flatten(), expected[key].flatten())
        assert error < 0.3 and (error > 1e-3 or ("experts" not in key and key != "logits")), key

    optimizers = [torch.optim.AdamW(model.parameters(), 1e-2, fused=True) for model in (each_call, reusing)]
    for step in (1, 2):
        for _ in range(2):
            assert_identical(logits_and_gradients(reusing, tokens), logits_and_gradients(each_call, tokens))
        assert len(casts_made) == step * matrices
        for optimizer in optimizers:
            optimizer.step()


def test_casts_are_not_reused_for_other_weights(casts_made):
    model, tokens = set_precision(small_model("mixtral", layers=1), "fp8", reuse_casts=True), random_tokens("cpu")
    other = set_precision(small_model("mixtral", layers=1), "fp8")
    with torch.inference_mode():
        model(tokens)
    expected, size = logits_and_gradients(model, tokens), len(pickle.dumps(other.model.layers[0].mlp.experts))
    assert len(pickle.dumps(model.model.layers[0].mlp.experts)) < 1.1 * size
    assert_identical(logits_and_gradients(copy.deepcopy(model), tokens), expected)
    for assign in (False, True):
        other = set_precision(small_model("mixtral", layers=1), "fp8")
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert_identical(logits_and_gradients(model, tokens), logits_and_gradients(other, tokens))


def test_checkpointing_compiling_and_the_hubs_layer():
    model, tokens = set_precision(small_model("gpt_oss", layers=1), "fp8", reuse_casts=True), random_tokens("cpu")
    expected = logits_and_gradients(model.train(), tokens)
    model.gradient_checkpointing_enable()
    assert_identical(logits_and_gradients(model, tokens), expected)
    block, x = model.model.layers[0].mlp, torch.randn(2, 3, 64)
    assert row_errors(MegaBlocksMoeMLP.forward(block, x)[0], block(x)[0]).max() < 1e-5
    arguments = x[0], torch.randint(8, (3, 2)), torch.rand(3, 2)
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(block.experts, fullgraph=True, backend="eager")(*arguments), block.experts(*arguments)
    )


def test_refusals():
    model = small_model("mixtral", layers=1)
    with pytest.raises(ValueError, match="precision: expected None or 'fp8', got 'int8'"):
        set_precision(model, "int8")
    with pytest.raises(ValueError, match="reuse_casts: expected False, or True with precision='fp8'"):
        set_precision(model, None, reuse_casts=True)
    with pytest.raises(TypeError, match="model: expected a transformers model, got Linear"):
        set_precision(torch.nn.Linear(2, 2), "fp8")
    with pytest.raises(NotImplementedError, match="does not support JetMoeForCausalLM"):
        set_precision(family("jetmoe"), "fp8")
    assert model.config._experts_implementation == "eager"
