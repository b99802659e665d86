"""Packed experts in transformers: `FP8Experts`, `keep_packed` and `quantize_experts`, against `eager`."""

import copy
import weakref

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import parametrize

from megablocks import functional
from megablocks.integrations.transformers import _experts, _weights, keep_packed, quantize_experts, register
from megablocks.layers import MegaBlocksMoeMLP
from tests.checks import assert_rows_close
from tests.integrations.test_transformers_experts import is_fused
from tests.packed_checkpoints import (
    EXPERT_MATRIX,
    AutoModel,
    fp8,
    load,
    safetensors,
    write_compressed_checkpoint,
    write_fp8_checkpoint,
)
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
    register()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def assert_acts_like(model, expanded, device, kind):
    """It holds weights of this `kind`, generates the same tokens, and gives the other layers the same gradients."""
    model, expanded, prompt = model.to(device).eval(), expanded.to(device).eval(), random_tokens(device, 5)
    assert all(isinstance(weight, kind) for weight in _weights.read_weights(experts_of(model)))
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    tokens = model.generate(prompt, **options)
    assert tokens.tolist() == expanded.generate(prompt, **options).tolist()
    for name in _weights.projections(experts_of(expanded)).values():
        getattr(experts_of(expanded), name).requires_grad_(False)
    with runs_our_experts():
        actual = logits_and_gradients(model, tokens)
    assert_same_results(actual, logits_and_gradients(expanded, tokens), 1e-4)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each.cpu().flatten().view(torch.uint8) for each in (actual[name], tensor))), name


def assert_saves_and_loads(model, path, **options):
    model.save_pretrained(path)
    assert_same_tensors(load(path, **options).state_dict(), model.state_dict())


def assert_compiles_whole(model):
    experts, hidden = experts_of(model), model.config.hidden_size
    arguments = torch.randn(5, hidden), torch.randint(8, (5, 2)), torch.rand(5, 2)
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*arguments), experts(*arguments))


# transformers' FP8Experts


@pytest.mark.parametrize(
    "options",
    [{}, {"name": "deepseek_v3", "scale_fmt": "ue8m0"}, {"block": None}, {"fp4": True, "scale_fmt": "ue8m0"}],
    ids=["blocks", "exponents", "matrices", "fp4"],
)
def test_fp8_experts(device, tmp_path, fp8_anywhere, options):
    expanded = write_fp8_checkpoint(tmp_path, **options)
    model = load(tmp_path / "packed", experts_implementation="megablocks")
    assert isinstance(experts_of(model), fp8.FP8Experts) and is_fused(experts_of(model))
    if "block" not in options:  # transformers drops a scale's dimensions of size one on saving, and cannot load that
        assert_saves_and_loads(model, tmp_path / "saved", experts_implementation="megablocks")
    assert_acts_like(model, expanded, device, functional.MXFP4Weight if "fp4" in options else functional.FP8Weight)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"block": (64, 64)}, r"weight_block_size: expected \[128, 128\]"),
        ({"features": 192}, "expert width that is a multiple of 128, got 192"),
        ({"features": 64}, "expert width that is a multiple of 128, got 64"),
        ({"fp4": True}, "expected the scale_fmt 'ue8m0'"),
    ],
    ids=["blocks", "partial", "narrow", "fp4"],
)
def test_fp8_experts_that_cannot_run_are_refused_on_loading(tmp_path, fp8_anywhere, options, message):
    write_fp8_checkpoint(tmp_path, **options)
    message = rf"cannot run model\.layers\.0\.mlp\.experts: .*{message}"
    try:
        model = AutoModel.from_pretrained(tmp_path / "packed", experts_implementation="eager")
    except RuntimeError:  # later releases check the scales' shape themselves, before we see the model
        assert options == {"features": 192}
        with pytest.raises(RuntimeError, match="mismatched"):
            load(tmp_path / "packed", experts_implementation="megablocks")
        return
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "packed", experts_implementation="megablocks")
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("megablocks")


@pytest.mark.parametrize(
    "attributes, fused",
    [
        ({"limit": 0.5}, True),
        ({"limit": 0.5, "swiglu_limit": 0.5, "swiglu_alpha": 1.3}, True),
        ({"limit": 0.5, "act_fn": torch.nn.GELU()}, False),
        ({"limit": 0.5, "limit_after_act": True}, False),
        ({"gate_softcap": 0.5, "up_softcap": 0.7}, False),
    ],
    ids=["deepseek-v4", "gpt-oss", "gelu", "after", "softcap"],
)
def test_the_gates_of_fp8_experts(tmp_path, fp8_anywhere, attributes, fused):
    dense = experts_of(write_fp8_checkpoint(tmp_path))
    model = load(tmp_path / "packed", experts_implementation="megablocks")
    experts, arguments = experts_of(model), (torch.randn(9, 256), torch.randint(8, (9, 2)), torch.rand(9, 2))
    for name, value in attributes.items():
        setattr(experts, name, value)
    assert is_fused(experts) == fused
    dense._apply_gate = experts._apply_gate
    dense.config._experts_implementation = "batched_mm"
    assert_rows_close(experts(*arguments), dense(*arguments))
    if attributes == {"limit": 0.5}:
        assert_compiles_whole(model)


def test_an_adapter_on_fp8_codes_is_refused(tmp_path, fp8_anywhere):
    write_fp8_checkpoint(tmp_path)
    model = load(tmp_path / "packed", experts_implementation="megablocks")
    parametrize.register_parametrization(experts_of(model), "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match=r"down_proj: .* got a parametrization"):
        model(random_tokens("cpu"))


@pytest.mark.parametrize("keep", [False, True], ids=["FP8Experts", "keep_packed"])
def test_fp8_codes_that_fsdp_has_cast_are_refused(tmp_path, fp8_anywhere, mesh, keep):
    expanded = write_compressed_checkpoint(tmp_path, "fp8-block") if keep else write_fp8_checkpoint(tmp_path)
    cast, spared = (experts_of(load(tmp_path / "packed", keep, experts_implementation="megablocks")) for _ in range(2))
    x, ids, weights = torch.randn(9, 256).bfloat16(), torch.randint(8, (9, 2)), torch.rand(9, 2).bfloat16()
    sharding = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    with pytest.raises(ValueError, match=r"gate_up_proj: expected FP8 .* got torch\.bfloat16.* ignored_params"):
        fully_shard(cast.requires_grad_(False), **sharding)(x, ids, weights)  # frozen, as under an adapter
    fully_shard(spared, **sharding, ignored_params=set(spared.parameters()))
    assert_rows_close(spared(x, ids, weights), experts_of(expanded)(x.float(), ids, weights.float()), 2e-2)


# keep_packed


@pytest.mark.parametrize(
    "scheme, options",
    [
        ("int4-32", {"name": "deepseek_v3"}),
        ("int4-128", {"name": "mixtral", "pattern": rf"{EXPERT_MATRIX}|self_attn.*proj"}),
        ("fp8-block", {"pattern": rf"{EXPERT_MATRIX}|self_attn.*proj"}),
        ("fp8-channel", {"features": 72}),
        ("fp8-tensor", {"name": "olmoe", "pattern": rf"{EXPERT_MATRIX}|self_attn.*proj"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keep_packed(device, tmp_path, scheme, options):
    expanded = write_compressed_checkpoint(tmp_path, scheme, **options)
    model = load(tmp_path / "packed", keep=True)
    assert_saves_and_loads(model, tmp_path / "saved", keep=True)
    first, saved = (safetensors.load_file(tmp_path / name / "model.safetensors") for name in ("packed", "saved"))
    assert_same_tensors(*({key: each[key] for key in each if ".experts." in key} for each in (saved, first)))
    assert_acts_like(model, expanded, device, functional.INT4Weight if "int4" in scheme else functional.FP8Weight)


@pytest.mark.parametrize("scheme", ["int4-32", "fp8-channel"])
def test_what_keep_packed_saves_loads_without_us(tmp_path, scheme):
    expanded = write_compressed_checkpoint(tmp_path, scheme, pattern=rf"{EXPERT_MATRIX}|self_attn.*proj")
    model = load(tmp_path / "packed", keep=True)
    assert_compiles_whole(model)
    model.save_pretrained(tmp_path / "saved")
    theirs = AutoModel.from_pretrained(tmp_path / "saved", experts_implementation="eager")
    for name, value in expanded.state_dict().items():
        assert_rows_close(theirs.state_dict()[name], value, 5e-3, name)  # it expands FP8 to bfloat16


@pytest.mark.parametrize("scheme", ["int4-32", "fp8-block"])
def test_keep_packed_in_bfloat16_keeps_the_scales_dtype(device, tmp_path, scheme):
    expanded = experts_of(write_compressed_checkpoint(tmp_path, scheme)).to(device)
    experts = experts_of(load(tmp_path / "packed", keep=True, dtype=torch.bfloat16, device_map=device))
    assert all(weight.scales.dtype == torch.float32 for weight in _weights.read_weights(experts))
    x, ids, weights = (each.to(device) for each in (torch.randn(9, 256), torch.randint(8, (9, 2)), torch.rand(9, 2)))
    assert_rows_close(experts(x.bfloat16(), ids, weights), expanded(x.bfloat16().float(), ids, weights), 2e-2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"num_bits": 8}, r"\(type, num_bits\), got \('int', 8\)"),
        ({"type": "float"}, r"\(type, num_bits\), got \('float', 4\)"),
        ({"symmetric": False}, "symmetric, got False"),
        ({"group_size": 16}, "32 or 64 or 128 for group_0.weights.group_size, got 16"),
        ({"strategy": "channel"}, "strategy, got 'channel'"),
        ({"actorder": "group"}, "actorder, got 'group'"),
        ({"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [64, 64]}, r"got \[64, 64\]"),
        ({"format": "marlin-24"}, "format, got 'marlin-24'"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quantization_status": "frozen"}, "quantization_status, got 'frozen'"),
        ({"quant_method": "fp8"}, "'compressed-tensors' in its quantization_config, got 'fp8'"),
    ],
)
def test_other_schemes_are_refused(change, message):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, **change}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
    }
    quantization.update(change, config_groups={"group_0": {"weights": weights}})
    with pytest.raises(ValueError, match=message):
        keep_packed(transformers.Qwen3MoeConfig(quantization_config=quantization))


@pytest.mark.parametrize(
    "scheme, options, message",
    [
        ("int4-32", {"pattern": r"\.experts\.[0-6]\.\w+\.weight$"}, "expected all 16 of its matrices to be quantised"),
        ("int4-32", {"pattern": r"\.experts\.\d\.down_proj"}, "gate_up_proj: expected all 16 .* got 0"),
        ("int4-32", {"pattern": "self_attn.*proj"}, "expected quantised experts"),
        ("fp8-block", {"features": 192}, "expert width that is a multiple of 128, got 192"),
        ("fp8-block", {"features": 64}, "expert width that is a multiple of 128, got 64"),
    ],
    ids=["some experts", "one projection", "no experts", "partial", "narrow"],
)
def test_checkpoints_that_cannot_stay_packed_are_refused(tmp_path, scheme, options, message):
    write_compressed_checkpoint(tmp_path, scheme, **options)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "packed", keep=True)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "int4-32"])
def test_codes_without_their_scales_are_refused(tmp_path, scheme):
    write_compressed_checkpoint(tmp_path, scheme, pattern=rf"{EXPERT_MATRIX}|self_attn.*proj")
    file = tmp_path / "packed/model.safetensors"
    tensors = {key: each.clone() for key, each in safetensors.load_file(file).items()}
    del tensors["model.layers.0.self_attn.v_proj.weight_scale"]
    safetensors.save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"v_proj\.weight: expected .* and their scales"):
        load(tmp_path / "packed", keep=True)


# quantize_experts


@pytest.mark.parametrize(
    "name, format, options",
    [
        ("mixtral", "fp8", {}),
        ("qwen3_moe", "fp8", {"scaling": "row", "scale_dtype": torch.float8_e8m0fnu}),
        ("deepseek_v3", "int4", {"group_size": 64}),
        ("gpt_oss", "int4", {}),
        ("gpt_oss", "mxfp4", {}),
        *[("ergo", "fp8", {})] * ("ergo" in MODELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantize_experts(device, tmp_path, name, format, options):
    expanded = small_model(name, device, layers=1)
    model = copy.deepcopy(expanded)
    assert quantize_experts(model, format, **options) is model
    quantize, dequantize = (getattr(functional, f"{verb}_{format}") for verb in ("quantize", "dequantize"))
    for weight in _weights.read_weights(experts_of(expanded)):
        packed = quantize(weight, **options)
        weight.detach().copy_(dequantize(packed, torch.float32))
    assert_saves_and_loads(model, tmp_path)
    assert_acts_like(model, expanded, device, type(packed))


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4"])
def test_a_quantised_bfloat16_model(device, tmp_path, format):
    model, prompt = quantize_experts(small_model("olmoe", device, torch.bfloat16, 1), format), random_tokens(device, 3)
    assert_saves_and_loads(model, tmp_path, dtype="auto")
    model.set_experts_implementation("grouped_mm")  # which cannot read them, and so does not reach them
    with runs_our_experts():
        assert model.generate(prompt, max_new_tokens=2, attention_mask=torch.ones_like(prompt)).shape == (2, 5)


@pytest.mark.parametrize("scheme", ["fp8", "int4", "fp8-block", "int4-32"])
def test_a_cast_of_the_model_leaves_codes_and_scales_as_they_are(device, tmp_path, scheme):
    if "-" in scheme:
        write_compressed_checkpoint(tmp_path, scheme)
        model = load(tmp_path / "packed", keep=True)
    else:
        model = quantize_experts(small_model("gpt_oss", layers=1), scheme)
    original = experts_of(model)
    x, ids, weights = torch.randn(9, model.config.hidden_size).half(), torch.randint(8, (9, 2)), torch.rand(9, 2)
    expected = original(x.float(), ids, weights)
    stored = {name: each.half() if "bias" in name else each.clone() for name, each in original.state_dict().items()}
    torch.save(original, tmp_path / "pickled")
    copies = [experts_of(copy.deepcopy(model)), torch.load(tmp_path / "pickled", weights_only=False)]
    for experts in [each.half().to(device) for each in copies] + [experts_of(model.to(device, torch.float16))]:
        assert_same_tensors(experts.state_dict(), stored)
        assert_rows_close(experts(x.to(device), ids.to(device), weights.to(device)), expected, 5e-3)
    alive = weakref.ref(copies.pop())
    assert alive() is None


def test_codes_that_were_cast_anyway_are_refused(tmp_path, fp8_anywhere, mesh):
    write_fp8_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=r"gate_up_proj: expected FP8 .* model\.to\(dtype\)"):
        load(tmp_path / "packed", experts_implementation="megablocks").to(torch.bfloat16)(random_tokens("cpu"))
    experts = experts_of(quantize_experts(small_model("mixtral", layers=1), "fp8"))
    fully_shard(experts, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).to("cpu")
    with pytest.raises(ValueError, match=r"up_values: expected FP8 .* ignored_params"):
        experts(torch.randn(9, 64), torch.randint(8, (9, 2)), torch.rand(9, 2))


def test_trainer_trains_the_rest_of_a_packed_checkpoint(tmp_path):
    pytest.importorskip("accelerate")
    expanded = write_compressed_checkpoint(tmp_path, "fp8-channel")
    experts_of(expanded).requires_grad_(False)
    model, data = load(tmp_path / "packed", keep=True), [{"input_ids": x, "labels": x} for x in random_tokens("cpu")]
    frozen, steps = copy.deepcopy(experts_of(model).state_dict()), []
    options = {"use_cpu": True, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no"}
    for each in (model, expanded):
        weight = each.model.layers[0].self_attn.v_proj.weight
        before = weight.detach().clone()
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], dataloader_pin_memory=False, **options)
        transformers.Trainer(each, arguments, train_dataset=data).train()
        steps.append((weight - before).flatten())
    assert steps[1].any()
    assert_rows_close(*steps, 1e-3)
    assert_same_tensors(experts_of(model).state_dict(), frozen)


def test_a_saved_model_does_not_load_with_random_experts_before_registering(tmp_path, monkeypatch):
    quantize_experts(small_model("mixtral", layers=1), "int4").save_pretrained(tmp_path / "first")
    load(tmp_path / "first", experts_implementation="eager").save_pretrained(tmp_path / "second")
    interfaces = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS, fp8.ALL_FP8_EXPERTS_FUNCTIONS
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "megablocks")
    for interface in interfaces:
        monkeypatch.delitem(interface._global_mapping, "megablocks")
    for folder in ("first", "second"):
        with pytest.raises(ValueError, match=r'experts_implementation="megablocks"` is not supported'):
            AutoModel.from_pretrained(tmp_path / folder)


def test_quantised_experts_compile_and_run_under_the_hubs_layer():
    model, x = quantize_experts(small_model("gpt_oss", layers=1), "fp8"), torch.randn(2, 3, 64)
    assert_compiles_whole(model)
    block = model.model.layers[0].mlp
    assert_rows_close(MegaBlocksMoeMLP.forward(block, x)[0], block(x)[0])


def test_other_weights_can_take_the_place_of_a_modules_own():
    """What an adapter needs."""
    dense = small_model("gpt_oss", layers=1)
    packed = experts_of(quantize_experts(copy.deepcopy(dense), "int4"))
    arguments = torch.randn(5, 64), torch.randint(8, (5, 2)), torch.rand(5, 2)
    actual = _experts.run_module(packed, _weights.read_weights(experts_of(dense)), *arguments)
    assert_rows_close(actual, experts_of(dense)(*arguments))


@pytest.mark.parametrize(
    "format, options, message",
    [
        ("nf4", {}, "format: expected one of"),
        ("fp8", {"group_size": 32}, r"options: expected only .* got \['group_size'\]"),
        ("fp8", {"trainable": True}, r"options: expected only .* got \['trainable'\]"),
        ("int4", {"group_size": 16}, "group_size: expected 32 or 64 or 128"),
        ("mxfp4", {}, r"layers\.0\.mlp\.experts\.down_proj: .* multiple of 32, got 40"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(format, options, message):
    model = small_model("mixtral", layers=1, intermediate_size=40)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        quantize_experts(model, format, **options)
    assert_same_tensors(model.state_dict(), before)
    assert not hasattr(model.config, "quantization_config")


def test_other_models_are_refused(tmp_path):
    with pytest.raises(ValueError, match="model: expected a transformers model, got Linear"):
        quantize_experts(torch.nn.Linear(2, 2), "fp8")
    with pytest.raises(ValueError, match="experts interface, got a LlamaForCausalLM"), torch.device("meta"):
        quantize_experts(transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1)), "fp8")
    model = quantize_experts(small_model("mixtral", layers=1), "int4")
    with pytest.raises(ValueError, match="expected one that is not quantised"):
        quantize_experts(model, "fp8")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "up_scales" not in k})
    with pytest.raises(ValueError, match=r"expected a tensor for .*experts\.up_scales, got none"):
        AutoModel.from_pretrained(tmp_path)
