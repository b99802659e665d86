"""Small transformers MoE models with activations near unit scale, and ways to compare two runs of one."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megablocks.functional import dequantize_mxfp4, quantize_mxfp4
from tests.checks import assert_rows_close

transformers = pytest.importorskip("transformers")

HIDDEN, FEATURES, EXPERTS, TOP_K, VOCABULARY = 64, 96, 8, 2, 50
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": FEATURES,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "initializer_range": HIDDEN**-0.5,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": FEATURES, "head_dim": 32, "norm_topk_prob": True},
    "olmoe": {"num_experts": EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": FEATURES,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32, "sliding_window": 8},
}
if "ergo" in transformers.CONFIG_MAPPING:  # it has a norm after each expert
    MODELS["ergo"] = {
        "num_experts": EXPERTS,
        "moe_intermediate_size": FEATURES,
        "shared_intermediate_size": FEATURES,
        "num_dense_blocks": 0,
    }


def small_model(name, device="cpu", dtype=torch.float32, layers=2, **sizes):
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=layers, **_COMMON | MODELS[name] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):  # zero at first; these are large enough to reach gpt-oss's clamps
            torch.nn.init.normal_(parameter, std=4.0 if "gate_up" in key else 1.0)
    return model.to(device, dtype)


def write_mxfp4_checkpoint(path, **sizes):
    """Laid out as gpt-oss's own. Returns a float32 model with the same values, and the checkpoint's tensors."""
    from safetensors.torch import save_file

    model, stored = small_model("gpt_oss", **sizes).eval(), {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            packed = quantize_mxfp4(tensor.mT)
            tensor.copy_(dequantize_mxfp4(packed).mT)
            stored.update({f"{name}_blocks": packed.blocks, f"{name}_scales": packed.scales})
        else:
            stored[name] = tensor.clone()
    config = copy.deepcopy(model.config)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    config.save_pretrained(path)
    save_file(stored, path / "model.safetensors", {"format": "pt"})
    return model, stored


def random_tokens(device, length=13):
    return torch.randint(VOCABULARY, (2, length)).to(device)


def logits_and_gradients(model, tokens, **arguments):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False, **arguments)
    output.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {"logits": output.logits, "loss": output.loss[None], **gradients}


def assert_same_results(actual, expected, tolerance):
    """Activations are compared by token, experts' gradients by expert, and other gradients whole."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        rows = value.numel() // value.shape[-1] if name in ("logits", "out", "x") else 1
        if "experts." in name and "shared" not in name and value.dim() > 1:
            # peft's A is [E * r, in]. Under an expert of one token, a row of it is one dot product, which may cancel.
            rows = EXPERTS if "lora_A" in name else len(value)
        assert actual[name].dtype == value.dtype, name
        assert_rows_close(actual[name].reshape(rows, -1), value.reshape(rows, -1), tolerance, name)


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "experts" in operator.name() and "megablocks" in operator.namespace:
            self.namespaces.append(operator.namespace)
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def runs_our_experts():
    """Fails unless the block calls our expert operators. Yields the namespace of each call."""
    with _Operators() as mode:
        yield mode.namespaces
    assert mode.namespaces, "none of our expert operators ran"
