"""Expert-parallel layers against the float64 mathematics of the whole layer."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from megablocks import MoE, dMoE
from megablocks.functional import ClampedSwiGLU, moe_experts
from megablocks.functional._exchanges import Sharding
from megablocks.functional._expert_parallel import Spread, run_sharded
from megablocks.layers import moe, mpu
from megablocks.layers.all_to_all import all_to_all
from megablocks.layers.mlp import scale_gradient
from tests.checks import assert_rows_close
from tests.layers.reference import arguments, assert_steps_close, build, clear_losses, reference_step, step


def twins(cls, **fields):
    """The whole layer and this rank's part of it, from one seed."""
    layers = []
    for parallel in (False, True):
        torch.manual_seed(1)
        layers.append(build(cls, moe_expert_model_parallelism=parallel, **fields))
    return layers


def my_shard(name, whole, args):
    """Rank r holds expert block r mod esd and feature block r div esd."""
    experts, features, group = args.moe_num_experts, args.ffn_hidden_size, args.expert_parallel_group
    rank, esd = dist.get_rank(group), min(dist.get_world_size(group), experts)
    transposed = whole.dim() == 3 and name.endswith("w1")
    matrices = whole.mT if transposed else whole.view(experts, features, -1)
    shard = matrices.chunk(esd)[rank % esd].chunk(dist.get_world_size(group) // esd, 1)[rank // esd]
    return shard.mT if transposed else shard.flatten(0, 3 - whole.dim())


def assert_matches_whole(whole, layer, tokens, call=None, tolerance=None):
    group, dtype = layer.args.expert_parallel_group, layer.router.layer.weight.dtype
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    x, grad = torch.randn(2, sum(tokens[:ranks]), 16).abs_().sub_(0.5).to(dtype)
    mine = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    clear_losses()
    actual = step(layer, x[mine], grad[mine], call)
    (counts, _), ids = moe.get_load_balancing_loss().pop(), whole.router(x[mine])[2]
    assert not moe.get_load_balancing_loss()
    torch.testing.assert_close(counts, ids.flatten().bincount(minlength=layer.args.moe_num_experts).int())

    expected, of_all_ranks = reference_step(whole, x[mine], grad[mine]), reference_step(whole, x, grad)
    for name, weight in layer.experts.mlp.named_parameters(prefix="experts.mlp"):
        assert weight.expert_model_parallel
        assert torch.equal(weight, my_shard(name, whole.get_parameter(name), layer.args))
        expected[name] = my_shard(name, of_all_ranks[name], layer.args) / ranks
    assert_steps_close(actual, expected, tolerance)


def equals_the_whole_layer(cls, tokens, **fields):
    assert_matches_whole(*twins(cls, moe_capacity_factor=0, **fields), tokens)


@pytest.mark.parametrize("tokens", [(6, 6, 6, 6), (9, 0, 1, 4), (0, 0, 0, 0)])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 3), (4, 2), (2, 2), (2, 1), (1, 1)])
@pytest.mark.parametrize(("cls", "mlp_type"), [(MoE, "mlp"), (dMoE, "mlp"), (dMoE, "glu")])
def test_equals_the_whole_layer(world, cls, mlp_type, experts, top_k, tokens):
    world.run(equals_the_whole_layer, cls, tokens, mlp_type=mlp_type, moe_num_experts=experts, moe_top_k=top_k)


def all_tokens_go_to_one_expert(cls, mlp_impl, hooked):
    whole, layer = twins(cls, moe_top_k=1, moe_capacity_factor=0, mlp_impl=mlp_impl)
    nn.init.zeros_(whole.router.layer.weight)
    nn.init.zeros_(layer.router.layer.weight)
    if hooked:
        layer.experts.mlp.register_forward_hook(lambda *_: None)
    assert_matches_whole(whole, layer, (5, 3, 0, 2))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("cls", "mlp_impl"), [(MoE, "grouped"), (dMoE, "grouped"), (dMoE, "sparse")])
def test_ranks_that_receive_nothing(world, cls, mlp_impl, hooked):
    world.run(all_tokens_go_to_one_expert, cls, mlp_impl, hooked)


def with_code_of_a_client(exchange, kind):
    """The exchange's own scaling of gradients must not reach an activation's parameters, nor reach a weight twice."""
    activation = nn.PReLU() if kind == "activation" else nn.GELU()
    whole, layer = twins(dMoE, activation_fn=activation, expert_parallel_exchange=exchange)
    if kind == "hook":
        layer.experts.mlp.register_forward_hook(lambda *_: None)
    elif kind == "scale_grad":
        layer.experts.mlp.scale_grad = lambda weight: scale_gradient(weight, 0.5)
    x = torch.randn(5, 16)  # on both ranks
    expected, actual = step(whole, x, x), step(layer, x, x)
    for name in ("experts.mlp.w1", "experts.mlp.w2"):
        expected[name] = my_shard(name, expected[name], layer.args)
    if kind == "activation":  # each rank's is the sum over the slots that it ran
        dist.all_reduce(actual["experts.mlp.activation_fn.weight"].div_(2))
    assert_steps_close(actual, expected)


@pytest.mark.parametrize("kind", ["hook", "activation", "scale_grad"])
@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
def test_with_code_of_a_client(worlds, exchange, kind):
    worlds[2].run(with_code_of_a_client, exchange, kind)


def called_another_way(way):
    whole, layer = twins(dMoE, dtype=torch.bfloat16 if way == "bfloat16" else torch.float32, shared_expert=True)
    calls = {
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compile": torch.compile(layer, backend="eager"),
    }
    assert_matches_whole(whole, layer, (9, 7, 5, 3), calls.get(way), 5e-2 if way == "bfloat16" else None)


@pytest.mark.parametrize("way", ["bfloat16", "checkpoint", "compile"])
def test_called_another_way(worlds, way):
    worlds[2].run(called_another_way, way)


def in_a_subgroup():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    assert_matches_whole(*twins(dMoE, expert_parallel_group=group), (4, 7))


def test_in_a_subgroup(worlds):
    worlds[4].run(in_a_subgroup)


def capacity_keeps_the_first_arrivals(exchange):
    whole, layer = twins(MoE, moe_capacity_factor=0.25, expert_parallel_exchange=exchange)
    ranks, x = dist.get_world_size(), torch.randn(dist.get_world_size(), 6, 16)
    capacity = int(0.25 * 2 * (6 * 2) * ranks / 4)
    assert whole.router(x)[2].flatten().bincount().max() > capacity
    expected = reference_step(whole, x, x, capacity)
    actual = step(layer, x[dist.get_rank()], x[dist.get_rank()])
    for name in ("output", "input"):
        assert_rows_close(actual[name], expected[name][dist.get_rank()], name=name)


@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
def test_capacity_keeps_the_first_arrivals(world, exchange):
    world.run(capacity_keeps_the_first_arrivals, exchange)


def biases_and_skipped_ids(experts):
    shapes = [(7, 16), (7, 2), (experts, 16, 16), (experts, 16, 8), (experts, 16), (experts, 16)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ids, sharding = torch.randint(-1, experts + 1, (7, 2)), Sharding.of_group(experts, None)

    def run(x, ids, weights, w_up, w_down, up_bias, down_bias):
        options = dict(up_bias=up_bias, down_bias=down_bias, activation=ClampedSwiGLU(), gate="interleaved")
        return moe_experts(x, ids, weights, w_up, w_down, **options)

    def shards(tensors):
        mine = [tensor.chunk(sharding.expert_degree)[sharding.expert_shard] for tensor in tensors]
        return [t.chunk(sharding.hidden_degree, d)[sharding.hidden_shard] for t, d in zip(mine, (1, 2, 1))] + mine[3:]

    whole = run(leaves[0], ids, *leaves[1:])
    grads = torch.autograd.grad(whole.square().sum(), leaves)
    local = shards(leaves[2:])
    for ids_here in (torch.full_like(ids, -1), ids):  # all ranks have the same tokens
        out, _ = run_sharded(
            leaves[0],
            ids_here,
            leaves[1],
            lambda *arrived: run(*arrived[:3], *local[:3], sharding.add_once(local[3])),
            Spread(experts, None),
            trains=True,
        )
        actual = [out, *torch.autograd.grad(out.square().sum(), leaves[:2] + local)]
        assert ids_here is ids or not any(value.any() for value in actual)
    for value, expected in zip(actual, [whole, *grads[:2], *(g * dist.get_world_size() for g in shards(grads[2:]))]):
        assert_rows_close(value, expected)


@pytest.mark.parametrize("experts", [1, 2, 4])
def test_biases_and_skipped_ids(world, experts):
    world.run(biases_and_skipped_ids, experts)


def sizes_that_do_not_shard():
    with pytest.raises(ValueError, match="cannot shard 3 experts over 4 ranks"):
        build(moe_num_experts=3, moe_expert_model_parallelism=True)
    with pytest.raises(ValueError, match="ffn_hidden_size: expected a multiple of the 2 ranks"):
        build(moe_num_experts=2, ffn_hidden_size=7, moe_expert_model_parallelism=True)
    args = arguments(moe_num_experts=2, moe_expert_model_parallelism=True)
    degrees = (mpu.expert_sharding_degree, mpu.hidden_sharding_degree, mpu.experts_per_rank, mpu.features_per_rank)
    assert [degree(args) for degree in degrees] == [2, 2, 1, 12]


def test_sizes_that_do_not_shard(worlds):
    worlds[4].run(sizes_that_do_not_shard)


def exchanges_rows(async_op):
    """Rank r sends d rows to rank d, each holding r."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x = torch.full((3, sum(range(ranks))), float(rank)).T.requires_grad_()
    out, handle = all_to_all(x, [rank] * ranks, list(range(ranks)), None, async_op)
    assert (handle is not None) == async_op
    if async_op:
        handle.wait()
    assert out[:, 0].tolist() == [source for source in range(ranks) for _ in range(rank)]
    (out.sum() * rank).backward()
    assert x.grad[:, 0].tolist() == [target for target in range(ranks) for _ in range(target)]
    with pytest.raises(ValueError, match="x: expected shape"):
        all_to_all(x, [0] * ranks, [9] * ranks, None)
    with pytest.raises(ValueError, match="output_split_sizes"):
        all_to_all(x, [0], list(range(ranks)), None)
    mpu.synchronized_print(None, "done")


@pytest.mark.parametrize("async_op", [False, True])
def test_all_to_all(world, async_op):
    world.run(exchanges_rows, async_op)
