"""The hub layer with its experts spread over ranks, against the float64 mathematics of the whole layer."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from megablocks import layers
from megablocks.functional._exchanges import Sharding
from tests.checks import assert_rows_close
from tests.layers.hub_reference import EXPERT_TENSORS, E, H, K, assert_steps_close, hub_layer, leaves, reference, step

FEATURE_DIMS = {"gate_up_proj": 2, "down_proj": 1, "gate_up_proj_bias": 1}


def my_shard(name, whole):
    sharding = Sharding.of_group(len(whole), None)
    shard = whole.chunk(sharding.expert_degree)[sharding.expert_shard]
    if name in FEATURE_DIMS:
        return shard.chunk(sharding.hidden_degree, FEATURE_DIMS[name])[sharding.hidden_shard]
    return shard


def equals_the_whole_layer(experts, way):
    whole, rank, ranks = hub_layer(experts=experts), dist.get_rank(), dist.get_world_size()
    layer = hub_layer(experts=experts, gradient_scale=1 / ranks)
    layer.router, layer.expert_parallel_group = whole.router, dist.group.WORLD
    if way == "all_gather":
        layer.expert_parallel_exchange, layer.expert_parallel_max_tokens = way, 9
    shards = [my_shard(name, getattr(whole.experts, name)).detach().clone().requires_grad_() for name in EXPERT_TENSORS]
    vars(layer.experts).update(zip(EXPERT_TENSORS, shards))
    batches = [torch.randn(tokens, H) for tokens in (9, 0, 1, 4)[:ranks]]

    def moe_forward(x):
        router = (layer.router.weight, layer.router.bias, K, experts, None, None, False, True)
        return layers.moe_forward(x, *router, *shards, 1 / ranks, 1.0, 0, None, 0, True)

    expected = step(functools.partial(reference, whole), batches[rank], leaves(whole))
    of_all_ranks = step(functools.partial(reference, whole), torch.cat(batches), leaves(whole))
    expected.update({name: my_shard(name, of_all_ranks[name]) / ranks for name in EXPERT_TENSORS})
    assert_steps_close(step(moe_forward if way == "functional" else layer, batches[rank], leaves(layer)), expected)


@pytest.mark.parametrize("way", ["all_to_all", "all_gather", "functional"])
@pytest.mark.parametrize("experts", [2, 8])
def test_equals_the_whole_layer(world, experts, way):
    world.run(equals_the_whole_layer, experts, way)


def finds_the_mesh_in_a_hook():
    """As transformers 4 leaves a sharded block: DTensor weights, and the mesh in a hook's closure."""
    layer, x, device_mesh = hub_layer(), torch.randn(7, H), init_device_mesh("cpu", (dist.get_world_size(),))
    expected, _ = reference(layer, x)
    assert layers.get_device_mesh(layer) is None
    experts = nn.Identity()
    for name in EXPERT_TENSORS:
        setattr(experts, name, nn.Parameter(distribute_tensor(getattr(layer.experts, name), device_mesh, [Shard(0)])))
    experts.register_forward_pre_hook(lambda module, args: (*args, device_mesh))
    layer.experts = experts
    assert layers.get_device_mesh(layer) is device_mesh and len(experts.down_proj.to_local()) < E
    assert_rows_close(layer(x)[0], expected)


def test_finds_the_mesh_in_a_hook(worlds):
    worlds[2].run(finds_the_mesh_in_a_hook)
