"""peft's LoRA on the experts' parameters, which it swaps for the adapted ones during each forward."""

import pytest
import torch

import megablocks
from tests.small_models import assert_same_results, logits_and_gradients, random_tokens, runs_our_experts, small_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.transformers


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_lora_gives_eagers_logits_and_gradients(device, name):
    megablocks.integrations.transformers.register()
    base, tokens = small_model(name, device, layers=1), random_tokens(device)
    with torch.no_grad():
        unadapted = base(tokens).logits
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    expected = logits_and_gradients(model, tokens)
    assert sum("lora_" in key for key in expected) == 4
    assert (expected["logits"] - unadapted).norm() > 0.01 * unadapted.norm()

    base.set_experts_implementation("megablocks")
    with runs_our_experts():
        actual = logits_and_gradients(model, tokens)
    assert_same_results(actual, expected, 1e-4)
