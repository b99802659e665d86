"""Models that transformers shards over two ranks, with our experts, against the whole model with its own."""

import copy
import os
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from megablocks.integrations.transformers import keep_mxfp4, register, set_precision
from megablocks.layers import MegaBlocksMoeMLP
from tests.checks import assert_rows_close
from tests.small_models import (
    EXPERTS,
    MODELS,
    assert_same_results,
    logits_and_gradients,
    random_tokens,
    runs_our_experts,
    small_model,
    transformers,
    write_mxfp4_checkpoint,
)

pytestmark = pytest.mark.transformers


def load_sharded(path, expert_parallel, **arguments):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    config = transformers.distributed.DistributedConfig(dist.get_world_size(), enable_expert_parallel=expert_parallel)
    return transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config, **arguments)


def equals_the_whole_model(path, expert_parallel, hub_layer):
    register()
    whole = transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")
    model, tokens = load_sharded(path, expert_parallel, experts_implementation="megablocks"), random_tokens("cpu")
    block = model.model.layers[0].mlp
    # transformers 5.17's tensor parallelism splits each expert. 5.27's splits only the attention.
    splits_experts = expert_parallel or any("experts" in name for name in model.config.base_model_tp_plan)
    split = block.experts.down_proj if splits_experts else model.model.layers[0].self_attn.q_proj.weight
    assert split.to_local().numel() < split.numel()
    if hub_layer:
        block.forward = types.MethodType(MegaBlocksMoeMLP.forward, block)
    with runs_our_experts():
        actual = logits_and_gradients(model, tokens)
    actual = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in actual.items()}
    assert_same_results(actual, logits_and_gradients(whole, tokens), 1e-4)


CASES = [("mixtral", False, False), ("qwen3_moe", True, False), ("gpt_oss", True, False), ("gpt_oss", True, True)]
CASES += [("ergo", True, False)] if "ergo" in MODELS else []


@pytest.mark.parametrize(("name", "expert_parallel", "hub_layer"), CASES)
def test_equals_the_whole_model(worlds, tmp_path, name, expert_parallel, hub_layer):
    small_model(name, layers=1).save_pretrained(tmp_path)
    worlds[2].run(equals_the_whole_model, tmp_path, expert_parallel, hub_layer)


@torch.no_grad()
def shards_mxfp4_experts(path, tokens, expected):
    model = load_sharded(path, True, config=keep_mxfp4(transformers.AutoConfig.from_pretrained(path)))
    assert len(model.model.layers[0].mlp.experts.down_proj_blocks.to_local()) == EXPERTS // 2
    assert_rows_close(model(torch.tensor(tokens)).logits, torch.tensor(expected))


def test_shards_mxfp4_experts(worlds, tmp_path):
    (expanded, _), tokens = write_mxfp4_checkpoint(tmp_path, layers=1), random_tokens("cpu")
    worlds[2].run(shards_mxfp4_experts, tmp_path, tokens.tolist(), expanded(tokens).logits.tolist())


def casts_follow_weights_that_fsdp_loads():
    whole, tokens = set_precision(small_model("mixtral", layers=1), "fp8"), random_tokens("cpu")
    model = set_precision(copy.deepcopy(whole), "fp8", reuse_casts=True)
    for module in (model.model.layers[0], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for _ in range(2):
        assert_rows_close(*(logits_and_gradients(each, tokens)["logits"] for each in (model, whole)))
        for each in (model, whole):
            each.load_state_dict(
                {key: -value if "down_proj" in key else value for key, value in each.state_dict().items()}
            )


def test_casts_follow_weights_that_fsdp_loads(worlds):
    worlds[2].run(casts_follow_weights_that_fsdp_loads)
