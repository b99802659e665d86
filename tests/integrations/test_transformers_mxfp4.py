"""A gpt-oss MXFP4 checkpoint through `keep_mxfp4`, against the same weights expanded and run by `eager`."""

import gc
import json

import pytest
import torch

from megablocks.integrations.transformers import keep_mxfp4
from tests.checks import assert_rows_close
from tests.small_models import (
    assert_same_results,
    logits_and_gradients,
    random_tokens,
    runs_our_experts,
    small_model,
    transformers,
    write_mxfp4_checkpoint,
)

pytestmark = pytest.mark.transformers


def load(path, device, dtype=torch.float32):
    config = keep_mxfp4(transformers.AutoConfig.from_pretrained(path))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, config=config, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values())
    return model.to(device)


@torch.no_grad()
def test_loads_packed_and_generates(device, tmp_path):
    expanded, stored = write_mxfp4_checkpoint(tmp_path)
    model, prompt = load(tmp_path, device), random_tokens(device, 5)
    assert model.state_dict().keys() == stored.keys()
    for name, tensor in model.state_dict().items():
        assert tensor.dtype == stored[name].dtype and torch.equal(tensor.cpu(), stored[name]), name

    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    with runs_our_experts():
        tokens = model.generate(prompt, **options)
    assert tokens.tolist() == expanded.to(device).generate(prompt, **options).tolist()
    assert_rows_close(model(tokens).logits, expanded(tokens).logits)


@pytest.mark.gpu
@torch.no_grad()
def test_the_gpu_holds_one_copy_of_the_weights(tmp_path):
    """Expanded to bfloat16, these experts would take 3.8 times the memory."""
    pytest.importorskip("accelerate")
    _, stored = write_mxfp4_checkpoint(tmp_path, intermediate_size=16384)
    packed = sum(tensor.nbytes for tensor in stored.values() if tensor.dtype == torch.uint8)
    config = keep_mxfp4(transformers.AutoConfig.from_pretrained(tmp_path))
    options = {"config": config, "dtype": torch.bfloat16, "device_map": "cuda"}
    prompt = random_tokens("cuda", 3)

    def loaded_and_used():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        model.generate(prompt, max_new_tokens=2, attention_mask=torch.ones_like(prompt))
        gc.collect()
        return model, torch.cuda.memory_allocated()

    _first, before = loaded_and_used()  # this one also pays for cuBLAS's workspace
    _second, after = loaded_and_used()
    assert packed < after - before < 1.3 * packed


@torch.no_grad()
@pytest.mark.parametrize("length", [1, 100])
def test_bfloat16(device, tmp_path, length):
    expanded, _ = write_mxfp4_checkpoint(tmp_path, layers=1)
    model, tokens = load(tmp_path, device, torch.bfloat16), random_tokens(device, length)
    expanded.to(device).model.layers.bfloat16()  # as on loading, the rotary frequencies stay in float32
    for module in (expanded.model.embed_tokens, expanded.model.norm, expanded.lm_head):
        module.bfloat16()
    assert_rows_close(model(tokens).logits, expanded(tokens).logits, 3e-2)


@torch.no_grad()
def test_compiled_generation(device, tmp_path):
    write_mxfp4_checkpoint(tmp_path, layers=1)
    model, prompt = load(tmp_path, device), random_tokens(device, 3)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    actual = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert hasattr(model, "_compiled_call")
    assert actual.tolist() == model.generate(prompt, **options).tolist()


@torch.no_grad()
def test_saves_an_ordinary_checkpoint(tmp_path):
    write_mxfp4_checkpoint(tmp_path / "first")
    model, tokens = load(tmp_path / "first", "cpu", torch.bfloat16), random_tokens("cpu")
    model.save_pretrained(tmp_path / "second")
    assert json.loads((tmp_path / "second/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    assert torch.equal(load(tmp_path / "second", "cpu", torch.bfloat16)(tokens).logits, model(tokens).logits)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "second", quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.bfloat16
    )
    arguments = (torch.randn(9, 64).bfloat16(), torch.randint(8, (9, 2)), torch.rand(9, 2).bfloat16())
    assert_rows_close(
        model.model.layers[0].mlp.experts(*arguments), theirs.model.layers[0].mlp.experts(*arguments), 2e-2
    )


def test_the_rest_of_the_model_trains(device, tmp_path):
    expanded, _ = write_mxfp4_checkpoint(tmp_path, layers=1)
    model, tokens = load(tmp_path, device), random_tokens(device)
    for name in ("gate_up_proj", "down_proj"):
        getattr(expanded.model.layers[0].mlp.experts, name).requires_grad_(False)
    assert model.hf_quantizer.is_trainable
    assert_same_results(logits_and_gradients(model, tokens), logits_and_gradients(expanded.to(device), tokens), 1e-4)


def test_the_given_config_is_unchanged(tmp_path):
    write_mxfp4_checkpoint(tmp_path, layers=1)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert keep_mxfp4(keep_mxfp4(config)).quantization_config == keep_mxfp4(config).quantization_config
    assert config.quantization_config["quant_method"] == "mxfp4"


@pytest.mark.parametrize("option", ["dequantize", "hadamard_rotation"])
def test_other_quantization_options_are_refused(option):
    config = transformers.GptOssConfig(quantization_config={"quant_method": "mxfp4", option: True})
    with pytest.raises(ValueError, match=f"expected plain MXFP4, got {option}=True"):
        keep_mxfp4(config)
    config.quantization_config[option] = False
    assert keep_mxfp4(config).quantization_config["quant_method"] != "mxfp4"


@pytest.mark.parametrize("name", ["_apply_gate", "has_doubling"])
def test_altered_experts_are_refused(tmp_path, monkeypatch, name):
    write_mxfp4_checkpoint(tmp_path, layers=1)
    cls = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts
    original = cls.__init__

    def altering(self, config):
        original(self, config)
        setattr(self, name, torch.tanh if name == "_apply_gate" else True)

    monkeypatch.setattr(cls, "__init__", altering)
    if name == "has_doubling":  # a flag of a later release
        monkeypatch.setitem(transformers.integrations.moe.use_experts_implementation.__kwdefaults__, name, False)
    with pytest.raises(ValueError, match=rf"layers\.0\.mlp\.experts: keep_mxfp4 expected .* {name}"):
        load(tmp_path, "cpu")


def test_other_configs_are_refused():
    with pytest.raises(ValueError, match="expected a GptOssConfig, got str"):
        keep_mxfp4("openai/gpt-oss-20b")
    with pytest.raises(ValueError, match=r"quant_method 'mxfp4'.* got None"):
        keep_mxfp4(small_model("gpt_oss").config)
