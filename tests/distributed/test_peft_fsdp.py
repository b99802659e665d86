"""Fused adapters under FSDP2 and DDP on two ranks, against peft's own forward on the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from megablocks.integrations.peft import fuse_adapters
from tests.checks import assert_rows_close
from tests.peft_models import never_merges, quantize_twins, with_adapters
from tests.small_models import logits_and_gradients, random_tokens, small_model

pytestmark = pytest.mark.transformers


def equals_peft_on_one_rank(name, format, units, precision):
    dense = small_model(name, dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32, layers=1)
    model, tokens = copy.deepcopy(dense), random_tokens("cpu", 40)
    if format:
        quantize_twins(model, dense, format)
    model, plain = with_adapters(fuse_adapters(model)), with_adapters(dense)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = model.train().get_base_model().model.layers[0]
    if units == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        wrapper = layer.mlp.experts
        inner = [wrapper.get_base_layer(), wrapper.base_layer, wrapper] if units == "every level" else []
        policy = MixedPrecisionPolicy(torch.bfloat16 if precision == "policy" else None)
        # A policy would cast FP8 codes, as it does every float.
        ignored = set(wrapper.get_base_layer().parameters()) if (format, precision) == ("fp8", "policy") else None
        for module in (*inner, layer, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy, ignored_params=ignored)

    expected = logits_and_gradients(plain.bfloat16() if precision == "policy" else plain, tokens)
    for _ in range(2):
        with never_merges():
            actual = logits_and_gradients(model, tokens[dist.get_rank()][None])
    gradients = {key.removeprefix("module."): value for key, value in actual.items() if "lora_" in key}
    assert len(gradients) == 4
    for key, value in gradients.items():
        whole = value if units == "ddp" else value.full_tensor()
        assert_rows_close(whole.flatten(), expected[key].flatten(), 6e-2 if precision else 1e-4, key)


@pytest.mark.parametrize(
    "name, format, units, precision",
    [
        ("qwen3_moe", None, "layers", None),
        ("gpt_oss", None, "every level", None),
        ("qwen3_moe", None, "layers", "bfloat16"),
        ("gpt_oss", "mxfp4", "layers", None),
        ("qwen3_moe", "int4", "layers", "policy"),
        ("qwen3_moe", "fp8", "layers", None),
        ("qwen3_moe", "fp8", "layers", "policy"),
        ("qwen3_moe", "int4", "ddp", None),
    ],
)
def test_equals_peft_on_one_rank(worlds, name, format, units, precision):
    worlds[2].run(equals_peft_on_one_rank, name, format, units, precision)
