"""Balancing over several ranks, and expert-parallel layers with a mask or in FP8."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from megablocks import dMoE
from megablocks.functional import balancing_loss, route
from megablocks.layers.distributed import distribute_experts
from megablocks.layers.router import update_selection_biases
from tests.checks import assert_rows_close
from tests.distributed.test_expert_parallel import twins
from tests.functional import balancing_formulas as formulas
from tests.layers.reference import step
from tests.layers.test_precision import FIELDS, counted_casts
from tests.layers.test_routing import ATTACHED, V3, everything, padded


def the_loss_of_the_whole_batch():
    _, ids, scores, _ = route(torch.randn(2, 9, 6), 2, scoring="sigmoid", full=True)
    dist.all_reduce(total := balancing_loss(scores[dist.get_rank()], ids[dist.get_rank()], group=dist.group.WORLD))
    assert_rows_close(total[None] / 2, formulas.balance(scores.flatten(0, 1), ids.flatten(0, 1))[None])


def test_the_loss_of_the_whole_batch(worlds):
    worlds[2].run(the_loss_of_the_whole_batch)


def the_bias_follows_all_ranks(wrapper):
    layer, batches = everything(), torch.randn(2, 3, 2, 9, 16)  # for each rank, three microbatches
    counts = layer.eval().router(batches)[2].flatten().bincount(minlength=8)
    expected = formulas.next_bias(layer.train().router.selection_bias, counts, 0.01)
    model = DistributedDataParallel(layer) if wrapper == "ddp" else fully_shard(layer)
    for x in batches[dist.get_rank()]:
        model(x).sum().backward()
    assert layer.router.counts.sum() == 3 * 2 * 9 * 3
    with pytest.raises(ValueError, match="group: expected the ranks"):
        update_selection_biases(model)
    update_selection_biases(model, 0.01, group=dist.group.WORLD)
    torch.testing.assert_close(layer.router.selection_bias, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_bias_follows_all_ranks(worlds, wrapper):
    worlds[2].run(the_bias_follows_all_ranks, wrapper)


def padding_goes_nowhere(exchange, shared):
    whole, layer = twins(dMoE, expert_parallel_exchange=exchange, shared_expert=shared, **V3, **ATTACHED)
    x, grad, mask = [padded("cpu") for _ in range(2)][dist.get_rank()]
    actual, expected = (step(each, x, grad, lambda x, each=each: each(x, mask)) for each in (layer, whole))
    for name, value in actual.items():
        if "experts.mlp" in name:
            dist.all_reduce(expected[name])
            expected[name] = expected[name].chunk(2)[dist.get_rank()] / 2
        assert_rows_close(value, expected[name], name=name)


@pytest.mark.parametrize("exchange, shared", [("all_to_all", False), ("all_to_all", True), ("all_gather", False)])
def test_padding_goes_nowhere(worlds, exchange, shared):
    worlds[2].run(padding_goes_nowhere, exchange, shared)


def casts_follow_sharded_weights(way):
    whole, layer = (each.bfloat16().float() for each in twins(dMoE, mlp_type="glu", reuse_casts=True, **FIELDS))
    if way == "dtensor":
        distribute_experts(layer, init_device_mesh("cpu", (2,)))
    if way == "fsdp":
        layer = fully_shard(copy.deepcopy(whole))
    x = torch.randn(2, 16, 128)[dist.get_rank()]
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            expected = whole(x)
            with counted_casts() as casts:
                outs = [layer(x) for _ in range(2)]
        sum(outs).sum().backward()
        assert casts.call_count == (0 if way == "fsdp" else 3)
        assert_rows_close(outs[1], expected, 2e-2)
        with torch.no_grad():
            for weight in (*whole.experts.parameters(), *layer.experts.parameters()):
                weight.neg_()


def casts_follow_a_checkpoint(folder):
    layer, x = twins(dMoE, reuse_casts=True, **FIELDS)[1], torch.randn(16, 128)
    distribute_experts(layer, init_device_mesh("cpu", (2,)))
    dcp.save(
        {name: -value if name.endswith("w2") else value for name, value in layer.state_dict().items()},
        checkpoint_id=folder,
    )
    before = layer(x)
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    assert_rows_close(layer(x), -before)


def test_casts_follow_a_checkpoint(worlds, tmp_path):
    worlds[2].run(casts_follow_a_checkpoint, tmp_path)


@pytest.mark.parametrize("way", ["plain", "dtensor", "fsdp"])
def test_casts_follow_sharded_weights(worlds, way):
    worlds[2].run(casts_follow_sharded_weights, way)
