"""`fuse_adapters`, against peft's own forward over transformers' eager experts."""

import copy
import io
import types
import warnings

import pytest
import torch

from megablocks.integrations.peft import fuse_adapters
from megablocks.integrations.transformers import _setup, register, set_precision
from megablocks.layers import MegaBlocksMoeMLP
from tests.checks import assert_rows_close
from tests.integrations.test_transformers_convert import family
from tests.integrations.test_transformers_experts import E, H, K, experts_module
from tests.peft_models import TARGETS, lora_config, never_merges, peft, randomize, recent_peft, with_adapters
from tests.small_models import MODELS, assert_same_results, logits_and_gradients, random_tokens, small_model

pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings("error:These adapters stay")]


def twins(name="qwen3_moe", device="cpu", dtype=torch.float32, layers=1, **options):
    """A fused model, and peft's own with the same values."""
    plain = with_adapters(small_model(name, device, dtype, layers), **options)
    return fuse_adapters(copy.deepcopy(plain)), plain


def assert_same_step(fused, plain, tolerance=1e-4, length=13):
    """peft runs in float64: in float32 its own error reaches the tolerance, in a row whose terms cancel."""
    tokens = random_tokens(fused.device, length)
    with never_merges():
        actual = logits_and_gradients(fused, tokens)
    expected = logits_and_gradients(copy.deepcopy(plain).double(), tokens)
    assert_same_results(actual, {name: value.float() for name, value in expected.items()}, tolerance)
    return actual


@torch.no_grad()
def assert_same_logits(actual, expected, tolerance=1e-4):
    tokens = random_tokens(actual.device)
    assert_rows_close(actual(tokens).logits, expected(tokens).logits, tolerance)


def experts_of(model):
    return model.get_base_model().model.layers[0].mlp.experts


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_every_gradient(device, name):
    targets = {"target_modules": ["o_proj"], "target_parameters": [*TARGETS, "experts.up_proj"]}
    fused, plain = twins(name, device, layers=2, **targets)
    assert sum("lora_" in key and ".experts." in key for key in assert_same_step(fused, plain)) == 8
    tokens = random_tokens(device)
    with plain.disable_adapter():
        unadapted = plain(tokens).logits
    assert (fused(tokens).logits - unadapted).norm() > 0.1 * unadapted.norm()


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_float32_adapters_beside_bfloat16(device, name, autocast):
    """One layer, whose router comes before anything that differs."""
    fused, plain = twins(name, device, torch.float32 if autocast else torch.bfloat16)
    tokens = random_tokens(device, 60)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        expected = logits_and_gradients(plain, tokens)
        with never_merges():
            results = logits_and_gradients(fused, tokens)
    for key, value in results.items():  # whole: rounding takes single values across gpt-oss's clamps
        assert_rows_close(value.flatten(), expected[key].flatten(), 6e-2, key)
    assert {value.dtype for key, value in results.items() if "lora_" in key} == {torch.float32}


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": TARGETS[:1]},
        {"target_parameters": TARGETS[1:]},
        {"r": 8},  # as many as there are experts
        {"r": 1, "use_rslora": True},
        {"r": 5, "use_rslora": True, "rank_pattern": {"down_proj": 11}, "alpha_pattern": {"gate_up_proj": 2}},
        {"target_parameters": [*TARGETS, "mlp.gate.weight"], "modules_to_save": ["lm_head"]},
        {"target_parameters": None, "target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
    ],
    ids=["up", "down", "square", "rank one", "patterns", "router", "names of transformers 4"],
)
def test_configurations(device, options):
    assert_same_step(*twins(device=device, **options))


class Host(torch.nn.Module):
    """As much of a transformers model as holds one experts module."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def set_experts_implementation(self, name):
        next(each for each in self.modules() if hasattr(each, "has_gate")).config._experts_implementation = name

    def forward(self, *arguments):
        return self.experts(*arguments)


@pytest.mark.parametrize("transposed", [False, True], ids=["", "transposed"])
@pytest.mark.parametrize(
    "flags", [{"has_gate": False}, {"is_concatenated": False, "has_bias": True}, {"act": "mish"}], ids=str
)
def test_each_layout_of_the_interface(device, flags, transposed):
    """The gated weight is square, so only values can tell whether it is read the right way round."""
    host = Host(experts_module(**flags, is_transposed=transposed)).to(device)
    plain = with_adapters(host, target_parameters=[*TARGETS, "experts.up_proj"])
    fused, x = fuse_adapters(copy.deepcopy(plain)), torch.randn(30, H, device=device, requires_grad=True)
    routing = torch.randint(E, (30, K), device=device), torch.rand(30, K, device=device)

    def step(model):
        out, leaves = model(x, *routing), {name: each for name, each in model.named_parameters() if each.requires_grad}
        return dict(zip(["out", "x", *leaves], [out, *torch.autograd.grad(out, [x, *leaves.values()], x)]))

    with never_merges():
        actual = step(fused)
    assert_same_results(actual, step(plain), 1e-4)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@recent_peft
def test_what_we_train_is_the_same_model_without_us(device, tmp_path, name):
    base, tokens = small_model(name, device, layers=1), random_tokens(device)
    model = peft.get_peft_model(fuse_adapters(copy.deepcopy(base)), lora_config())
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-2), []
    with never_merges():
        for _ in range(4):
            losses.append(logits_and_gradients(model, tokens)["loss"].item())
            optimizer.step()
    assert losses[-1] < losses[0] - 0.5
    model.save_pretrained(tmp_path)

    plain = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert type(experts_of(plain)) is peft.tuners.lora.ParamWrapper
    assert plain.state_dict().keys() == model.state_dict().keys()
    assert_same_logits(model, plain)
    assert_same_logits(model, plain.merge_and_unload())
    again = peft.PeftModel.from_pretrained(fuse_adapters(base), tmp_path)
    with never_merges():
        assert_same_logits(again, plain)


def test_disabling_merging_and_unloading(device):
    base = small_model("gpt_oss", device, layers=1)
    plain = with_adapters(copy.deepcopy(base))
    fused = fuse_adapters(copy.deepcopy(plain))
    with fused.disable_adapter():
        assert_same_logits(fused, base)
    fused.merge_adapter()
    with never_merges(), torch.no_grad():
        tokens = random_tokens(device)
        merged = fused(tokens).logits
    assert_rows_close(merged, plain(tokens).logits)
    with fused.disable_adapter():  # which unmerges
        assert_same_logits(fused, base)
    assert_same_step(fused, plain)
    assert_same_logits(copy.deepcopy(fused).unload(), base)
    unloaded = fused.merge_and_unload()
    assert unloaded.state_dict().keys() == base.state_dict().keys()
    assert_same_logits(unloaded, plain)


@recent_peft
def test_adding_switching_summing_and_deleting_adapters(device):
    models = fused, plain = twins(device=device)
    for model in models:
        model.add_adapter("other", lora_config(r=3, lora_alpha=1))
        model.add_adapter("attention", lora_config(target_modules=["q_proj"], target_parameters=None))
        randomize(randomize(model, "other"), "attention")
    for active in (["other"], ["default", "other"], ["attention"]):
        for model in models:
            model.base_model.set_adapter(active)
        gradients = [key for key in assert_same_step(fused, plain) if "lora_" in key]
        assert {key.split(".")[-2] for key in gradients} == set(active)
    for model in models:
        model.set_adapter("other")
        model.delete_adapter("default")
    assert_same_step(fused, plain)


def test_transformers_own_add_adapter():
    plain = small_model("qwen3_moe", layers=1)
    fused = fuse_adapters(copy.deepcopy(plain))
    for model in (fused, plain):
        model.add_adapter(lora_config())
        randomize(model)
    assert_same_step(fused, plain)


def test_beside_set_precision(device):
    fused, plain = twins(device=device)
    assert_same_step(set_precision(fused, "fp8", reuse_casts=True), plain, 0.2)


def test_reused_casts_follow_a_merge_and_its_undoing(device):
    reusing = set_precision(twins(device=device)[0], "fp8", reuse_casts=True)
    with reusing.disable_adapter():
        reusing(random_tokens(device))
    plain = copy.deepcopy(reusing)
    for model in (reusing, plain):
        model.merge_adapter()
    assert_same_logits(reusing, set_precision(plain, "fp8"), 0.2)
    with reusing.disable_adapter(), plain.disable_adapter():  # which unmerges
        assert_same_logits(reusing, plain, 0.2)


def test_under_the_hubs_layer():
    fused, plain = twins("gpt_oss")
    block = fused.get_base_model().model.layers[0].mlp
    block.forward = types.MethodType(MegaBlocksMoeMLP.forward, block)
    assert_same_step(fused, plain)


def test_generate(device):
    (fused, plain), prompt = twins(device=device), random_tokens(device, 5)
    options = {"input_ids": prompt, "max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    with never_merges():
        tokens = fused.eval().generate(**options)
    assert tokens.tolist() == plain.eval().generate(**options).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    fused, plain = twins("gpt_oss", device, layers=2)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused.enable_input_require_grads()
    calls = []
    experts_of(fused).get_base_layer().register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_step(fused.train(), plain)
    assert len(calls) == 2


def test_compiles_whole():
    experts = experts_of(twins("gpt_oss")[0])
    arguments, leaves = (torch.randn(9, 64), torch.randint(8, (9, 2)), torch.rand(9, 2)), experts.lora_B.parameters()
    torch.compiler.reset()
    outs = [each(*arguments) for each in (torch.compile(experts, fullgraph=True, backend="eager"), experts)]
    (leaf,) = leaves
    assert torch.equal(*outs) and torch.equal(*(torch.autograd.grad(out.sum(), leaf)[0] for out in outs))


def test_copies_have_their_own_adapters_and_fusing_again_changes_nothing():
    (fused, plain), file = twins(), io.BytesIO()
    torch.save(experts_of(fuse_adapters(fused)), file)
    twin = copy.deepcopy(fused)
    torch.nn.init.zeros_(experts_of(fused).lora_B["default"].weight)
    assert_same_step(twin, plain)
    twin.get_base_model().model.layers[0].mlp.experts = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_step(twin, plain)


def test_other_models_and_other_implementations_keep_pefts_forward():
    fused, plain = twins()
    assert type(experts_of(with_adapters(small_model("qwen3_moe", layers=1)))) is peft.tuners.lora.ParamWrapper
    fused.set_experts_implementation("eager")
    assert_same_logits(fused, plain, 0)


def test_the_hooks_of_every_level_run_and_accelerates_too():
    hooks = pytest.importorskip("accelerate.hooks")
    plain, calls = with_adapters(small_model("qwen3_moe", layers=1)), []
    fused = copy.deepcopy(plain)
    levels = [experts_of(fused), experts_of(fused).base_layer, experts_of(fused).get_base_layer()]
    for module in levels:
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
        module.register_forward_hook(lambda module, *_: calls.append(module))
    assert_same_step(fuse_adapters(fused), plain)
    assert calls == levels[::-1]


def test_mixed_batches_are_refused_as_by_peft():
    with pytest.raises(ValueError, match="does not support mixed"):
        twins()[0].eval()(random_tokens("cpu"), adapter_names=["default", "__base__"])


def replace_forward(module):
    forward = type(module).forward
    module.forward = types.MethodType(lambda self, *args, **_: forward(self, *args), module)


def subclass(wrapper):
    wrapper.__class__ = type("ParamWrapper", (type(wrapper),), {})


@pytest.mark.parametrize(
    "targets, spoil, reason",
    [
        (
            [*TARGETS, "experts.down_proj_bias"],
            id,
            r"GptOssExperts.down_proj_bias \(it is not one of the two weights\)$",
        ),
        (TARGETS, lambda outer: replace_forward(outer.get_base_layer()), "the module's forward is replaced"),
        (TARGETS, lambda outer: replace_forward(outer.base_layer), r"down_proj \(a Param.*gate_up_proj \(a Param"),
        (TARGETS, subclass, r"call: GptOssExperts.down_proj \(a ParamWrapper has a class[^;]*$"),
    ],
    ids=["bias", "experts' forward", "wrapper's forward", "wrapper's class"],
)
def test_what_cannot_be_fused_stays_with_peft(targets, spoil, reason):
    plain, tokens = with_adapters(small_model("gpt_oss"), target_parameters=targets), random_tokens("cpu")
    fused = copy.deepcopy(plain)
    for layer in fused.get_base_model().model.layers:
        spoil(layer.mlp.experts)
    with pytest.warns(UserWarning, match=reason) as caught:
        fuse_adapters(fuse_adapters(fused))
    assert [each.filename for each in caught] == [__file__]
    assert_same_results(logits_and_gradients(fused, tokens), logits_and_gradients(plain, tokens), 1e-4)


def test_a_family_outside_the_interface_stays_with_peft():
    plain, tokens = with_adapters(family("llama4")), random_tokens("cpu")
    with pytest.warns(UserWarning, match="outside transformers' experts interface"):
        fused = fuse_adapters(copy.deepcopy(plain))
    assert_same_results(logits_and_gradients(fused, tokens), logits_and_gradients(plain, tokens), 1e-4)


def test_a_flag_that_we_do_not_know_stays_with_peft(monkeypatch):
    plain = with_adapters(small_model("gpt_oss", layers=1))
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(_setup, "FLAGS", [flag for flag in _setup.FLAGS if flag != "has_bias"])
        assert_same_logits(fuse_adapters(copy.deepcopy(plain)), plain)
    register()
    assert "(the module depends on has_bias)" in str(caught[0].message)


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match="model: expected a transformers model, got Linear"):
        fuse_adapters(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="model: expected experts"):
        fuse_adapters(Host(torch.nn.Linear(2, 2)))
