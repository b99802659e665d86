"""Adapters over packed experts, against peft over eager ones that hold the same values."""

import copy

import pytest
import torch

from megablocks.integrations.peft import fuse_adapters
from megablocks.integrations.transformers import keep_mxfp4, quantize_experts, register
from tests.integrations.test_peft import assert_same_logits, assert_same_step, experts_of, replace_forward
from tests.packed_checkpoints import (
    AutoModel,
    load,
    write_compressed_checkpoint,
    write_fp8_checkpoint,
)
from tests.peft_models import (
    TARGETS,
    lora_config,
    never_merges,
    peft,
    quantize_twins,
    randomize,
    recent_peft,
    with_adapters,
)
from tests.small_models import small_model, transformers, write_mxfp4_checkpoint

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("error:These adapters stay")]


def quantized(name="qwen3_moe", format="int4", device="cpu"):
    dense = small_model(name, device, layers=1)
    packed = copy.deepcopy(dense)
    quantize_twins(packed, dense, format)
    return packed, dense


def assert_trains_like(packed, dense, path, expanded=None, tolerance=1e-4):
    """The two get the same gradients, and each loads what the other saves. The adapter merges into `expanded`."""
    state, bare = packed.state_dict(), copy.deepcopy(packed)
    fused, plain = with_adapters(fuse_adapters(packed)), with_adapters(copy.deepcopy(dense))
    assert_same_step(fused, plain)
    trained = [{name for name, each in model.named_parameters() if each.requires_grad} for model in (fused, plain)]
    assert trained[0] == trained[1] and len(trained[0]) == 4

    fused.save_pretrained(path / "ours")
    merged = peft.PeftModel.from_pretrained(expanded or dense, path / "ours").merge_and_unload()
    assert_same_logits(fused, merged.to(fused.device), tolerance)
    merged.save_pretrained(path / "merged", save_original_format=False)
    assert_same_logits(fused, load(path / "merged").to(fused.device), tolerance)
    plain.save_pretrained(path / "theirs")
    with never_merges():
        assert_same_logits(peft.PeftModel.from_pretrained(fuse_adapters(bare), path / "theirs"), fused, 0)
    assert list(fused.unload().state_dict()) == list(state)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
@recent_peft
def test_quantize_experts(device, tmp_path, name, format):
    assert_trains_like(*quantized(name, format, device), tmp_path)


def test_keep_mxfp4(device, tmp_path):
    dense, _ = write_mxfp4_checkpoint(tmp_path, layers=1)
    config = keep_mxfp4(transformers.AutoConfig.from_pretrained(tmp_path))
    packed = AutoModel.from_pretrained(tmp_path, config=config, dtype=torch.float32)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    expanded = AutoModel.from_pretrained(tmp_path, **options).float()
    assert_trains_like(packed.to(device), dense.to(device), tmp_path, expanded)


@pytest.mark.parametrize("options", [{}, {"fp4": True, "scale_fmt": "ue8m0"}], ids=["fp8", "fp4"])
@recent_peft
def test_transformers_fp8_experts(device, tmp_path, fp8_anywhere, options):
    register()
    dense = write_fp8_checkpoint(tmp_path, features=128, **options)
    packed = load(tmp_path / "packed", experts_implementation="megablocks")
    expanding = transformers.FineGrainedFP8Config(dequantize=True)
    expanded = None if options else load(tmp_path / "packed", quantization_config=expanding)
    assert_trains_like(packed.to(device), dense.to(device), tmp_path, expanded)


@pytest.mark.parametrize("scheme", ["int4-32", "fp8-channel"])
@recent_peft
def test_keep_packed(tmp_path, scheme):
    dense = write_compressed_checkpoint(tmp_path, scheme)
    expanding = transformers.CompressedTensorsConfig(run_compressed=False)
    expanded = AutoModel.from_pretrained(tmp_path / "packed", quantization_config=expanding, dtype=torch.float32)
    assert_trains_like(load(tmp_path / "packed", keep=True), dense, tmp_path, expanded, 2e-2)  # its expansion rounds


def test_quantising_after_the_adapters_are_there():
    dense = small_model("gpt_oss", layers=1)
    early, late = fuse_adapters(with_adapters(copy.deepcopy(dense))), with_adapters(copy.deepcopy(dense))
    quantize_twins(copy.deepcopy(dense), dense, "mxfp4")
    plain = with_adapters(dense)
    assert_same_step(quantize_experts(early, "mxfp4"), plain)
    assert_same_step(quantize_experts(late, "mxfp4"), plain)
    assert_same_step(fuse_adapters(late), plain)


@recent_peft
def test_more_adapters_and_none(tmp_path):
    packed, dense = quantized(format="fp8")
    fused, plain = with_adapters(fuse_adapters(packed)), with_adapters(dense)
    plain.add_adapter("other", lora_config(r=3))
    randomize(plain, "other").save_pretrained(tmp_path)
    fused.load_adapter(tmp_path / "other", "other", is_trainable=True, low_cpu_mem_usage=True)
    for model in (fused, plain):
        model.base_model.set_adapter(["default", "other"])
    assert_same_step(fused, plain)
    with fused.disable_adapter(), plain.disable_adapter():
        assert_same_logits(fused, plain)


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_replicated_layers(format):
    ours, dense = quantized(format=format) if format else [small_model("qwen3_moe", layers=1)] * 2
    models = fuse_adapters(copy.deepcopy(ours)), dense
    assert_same_step(*(with_adapters(each, layer_replication=[(0, 1), (0, 1)]) for each in models))


def test_adapters_on_the_biases_too_are_saved_as_over_dense_experts():
    packed, dense = quantized("gpt_oss")
    targets = [*TARGETS, "experts.gate_up_proj_bias"]
    with pytest.warns(UserWarning, match="gate_up_proj_bias"):
        fused = with_adapters(fuse_adapters(packed), target_parameters=targets)
    assert_same_logits(fused, with_adapters(dense, target_parameters=targets))


@pytest.mark.parametrize("upcast, dtype", [(True, torch.float32), (False, torch.bfloat16)])
def test_adapters_get_the_dtype_that_they_would_over_dense_experts(upcast, dtype):
    packed = fuse_adapters(quantize_experts(small_model("mixtral", dtype=torch.bfloat16, layers=1), "fp8"))
    model = peft.get_peft_model(packed, lora_config(), autocast_adapter_dtype=upcast)
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {dtype}


def test_a_merge_is_refused_before_it_changes_anything():
    model = with_adapters(fuse_adapters(quantized()[0]), target_modules=["q_proj"])
    before = copy.deepcopy(model.state_dict())
    for merge in (model.merge_and_unload, model.merge_adapter, experts_of(model).merge):
        with pytest.raises(ValueError, match="expected dense experts to merge an adapter with"):
            merge()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_fusing_too_late_is_refused(tmp_path, fp8_anywhere):
    """peft would train the attention alone in the first model, and has rounded the second one's A to FP8."""
    with pytest.warns(RuntimeWarning, match="no parameter was matched"):
        missed = with_adapters(quantized()[0], target_modules=["q_proj"])
    write_fp8_checkpoint(tmp_path, features=128)
    for model in (missed, with_adapters(load(tmp_path / "packed"))):
        with pytest.raises(ValueError, match=r"expected fuse_adapters\(model\) before peft.*experts.gate_up_proj"):
            fuse_adapters(model)


def test_packed_experts_cannot_stay_with_peft():
    packed = fuse_adapters(quantized()[0])
    replace_forward(packed.model.layers[0].mlp.experts)
    with pytest.raises(ValueError, match="as it is packed, but the module's forward is replaced"):
        with_adapters(packed)


@pytest.mark.parametrize("whole", ["mlp", "mlp.experts"])
def test_packed_experts_cannot_be_modules_to_save(whole):
    packed, dense = quantized(format="fp8")
    with pytest.raises(ValueError, match=rf"modules_to_save: .* got '{whole}': model\.layers\.0\.mlp\.experts is"):
        with_adapters(fuse_adapters(packed), target_modules=["q_proj"], target_parameters=None, modules_to_save=[whole])
    assert_same_step(*(with_adapters(each, modules_to_save=["mlp.gate"]) for each in (packed, dense)))


def test_a_failed_injection_leaves_the_parameters_as_they_were():
    packed = fuse_adapters(quantized()[0])
    names = list(packed.state_dict())
    with pytest.raises(ValueError, match="lora_dropout"):
        with_adapters(packed, lora_dropout=0.1)
    assert list(packed.state_dict()) == names
