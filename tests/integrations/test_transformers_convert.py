"""`convert(model)`, against the model's own code."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megablocks.integrations.transformers import convert, register
from tests.small_models import (
    MODELS,
    VOCABULARY,
    assert_same_results,
    logits_and_gradients,
    random_tokens,
    runs_our_experts,
    small_model,
    transformers,
)

pytestmark = pytest.mark.transformers

_SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_LLAMA4 = {**_SIZES, "intermediate_size": 96, "intermediate_size_mlp": 96, "head_dim": 32, "num_local_experts": 4}
FAMILIES = {
    "llama4": ("llama4_text", _LLAMA4),
    "llama4_top2": ("llama4_text", {**_LLAMA4, "num_experts_per_tok": 2}),
    "dbrx": (
        "dbrx",
        {
            "d_model": 64,
            "n_layers": 1,
            "n_heads": 2,
            "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
            "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
        },
    ),
    "jetmoe": ("jetmoe", {**_SIZES, "num_attention_heads": 4, "kv_channels": 16, "intermediate_size": 96}),
    "aria": ("aria_text", {**_SIZES, "intermediate_size": 96, "moe_num_experts": 4}),
    "longcat": (
        "longcat_flash",
        {
            **_SIZES,
            **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "head_dim"], 16),
            **dict.fromkeys(["ffn_hidden_size", "expert_ffn_hidden_size", "v_head_dim"], 32),
            "num_layers": 1,
            "num_hidden_layers": 2,  # it counts both attentions of a layer
            "n_routed_experts": 4,
            "zero_expert_num": 2,
            "moe_topk": 3,
        },
    ),
}


def family(name, device="cpu", dtype=torch.float32):
    model_type, sizes = FAMILIES[name]
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **copy.deepcopy(sizes), **tokens)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=1 / 8)
    return model.to(device, dtype).eval()


class OurOperators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "megablocks" in operator.namespace
        return operator(*args, **(kwargs or {}))


# In bfloat16 both sides round, and DBRX's flat weights are compared by single features.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 8e-2)])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_gradients_and_state(device, name, dtype, tolerance):
    if name == "jetmoe" and dtype == torch.bfloat16:
        pytest.skip("its attention's experts come before a router, which would see their rounding")
    model, tokens = family(name, device, dtype), random_tokens(device, 40)
    expected, state = logits_and_gradients(model, tokens), copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model
    with OurOperators() as operators:
        actual = logits_and_gradients(model, tokens)
    assert operators.count
    assert_same_results(actual, expected, tolerance)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [None, 0.5])
def test_step3p7(device, limit):
    from transformers.models.step3p7 import modeling_step3p7 as step

    model = family("llama4")  # any model, to hold the experts
    config = step.Step3p7TextConfig(hidden_size=64, moe_intermediate_size=96, n_routed_experts=4)
    config._experts_implementation = "eager"
    experts = model.extra = step.Step3p7Experts(config, limit).to(device)
    if hasattr(experts, "is_transposed"):
        pytest.skip("this release has taken the family into the interface")
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=1 / 8)
    inputs = [each.to(device) for each in (torch.randn(20, 64), torch.randint(4, (20, 2)), torch.rand(20, 2))]
    expected = experts(*inputs)
    convert(model)
    with runs_our_experts():
        assert_same_results({"out": experts(*inputs)}, {"out": expected}, 1e-4)


@pytest.mark.parametrize("name", [name for name in ("olmoe", "ergo") if name in MODELS])
def test_a_model_on_the_interface(name):
    model, tokens = small_model(name, layers=1), random_tokens("cpu")
    expected = logits_and_gradients(model, tokens)
    with runs_our_experts():
        assert_same_results(logits_and_gradients(convert(model), tokens), expected, 1e-4)


@pytest.mark.parametrize("name", ["llama4", "dbrx"])
def test_generation_and_autocast(device, name):
    model, prompt = family(name, device), random_tokens(device, 3)
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
    expected, exact = model.generate(prompt, **options), model(prompt).logits
    assert torch.equal(convert(model).generate(prompt, **options), expected)
    with torch.autocast(device.type, torch.float16):
        assert_same_results({"logits": model(prompt).logits.float()}, {"logits": exact}, 1e-2)


def test_llama4_compiles_to_one_graph(device):
    block, x = convert(family("llama4_top2", device)).model.layers[0].feed_forward, torch.randn(1, 9, 64).to(device)
    torch.testing.assert_close(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(clone):
    model, tokens = convert(family("dbrx")), random_tokens("cpu")
    twin, expected = clone(model), model(tokens).logits
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    with runs_our_experts():
        torch.testing.assert_close(twin(tokens).logits, expected)


def test_offloaded_weights():
    accelerate = pytest.importorskip("accelerate")
    model, tokens = family("llama4"), random_tokens("cpu")
    expected = model(tokens).logits
    accelerate.cpu_offload(model.model.layers[0], torch.device("cpu"))
    with runs_our_experts():
        assert_same_results({"logits": convert(model)(tokens).logits}, {"logits": expected}, 1e-4)


def test_the_warning_names_convert_until_it_has_been_called():
    register()
    with pytest.warns(UserWarning, match=r"convert\(model\)"):
        family("dbrx").set_experts_implementation("megablocks")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*megablocks")
        convert(family("dbrx")).set_experts_implementation("megablocks")


def test_refusals_change_nothing():
    with pytest.raises(TypeError, match="model: expected a transformers model, got Linear"):
        convert(torch.nn.Linear(2, 2))
    dense = transformers.LlamaConfig(vocab_size=VOCABULARY, intermediate_size=8, **_SIZES)
    with pytest.raises(ValueError, match="got none in LlamaModel"):
        convert(transformers.LlamaModel(dense))
    model = family("llama4")
    block = model.model.layers[0].feed_forward
    block.experts.forward = lambda x: x
    with pytest.raises(ValueError, match="experts to have the forward of its class"):
        convert(model)
    model._tp_size = 2
    with pytest.raises(NotImplementedError, match="tp_size=2"):
        convert(model)
    assert "forward" not in vars(block)
