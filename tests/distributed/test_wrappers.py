"""The layers with DTensor weights, DDP, FSDP2 and distributed checkpoints."""

import copy
import functools
import io
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from megablocks import MoE, dMoE
from megablocks.layers import moe, mpu
from megablocks.layers.distributed import clip_grad_norm_, distribute_experts
from tests.checks import assert_rows_close
from tests.distributed.test_expert_parallel import my_shard, twins
from tests.layers.reference import build, clear_losses

KINDS = [(MoE, "mlp"), (dMoE, "glu")]


@functools.cache
def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def loss_of(model, args, x):
    clear_losses()
    out = model(x)
    return (sum(out) if isinstance(out, tuple) else out).square().mean() + moe.batched_load_balancing_loss(args)


def assert_trains_like(whole, layer, model=None):
    """Two clipped steps with a batch for each rank, against the whole layer on the mean of those losses."""
    optimizers = [torch.optim.SGD(module.parameters(), lr=10) for module in (whole, layer)]
    for batches, order in zip(torch.randn(2, dist.get_world_size(), 6, 16), (2, math.inf)):
        (sum(loss_of(whole, whole.args, x) for x in batches) / len(batches)).backward()
        loss_of(layer if model is None else model, layer.args, batches[dist.get_rank()]).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.01, order)
        assert norm > 0.01
        torch.testing.assert_close(clip_grad_norm_(layer.parameters(), 0.01, order, foreach=True), norm)
        for (name, weight), expected in zip(layer.named_parameters(), whole.parameters()):
            if isinstance(weight, DTensor):
                assert weight.grad.placements == weight.placements
            for actual, wanted in ((weight, expected), (weight.grad, expected.grad)):
                local = mpu.param_is_expert_model_parallel(weight) and not isinstance(weight, DTensor)
                assert_rows_close(full(actual), my_shard(name, wanted, layer.args) if local else wanted, name=name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def wrapped(cls, mlp_type, wrapper):
    fields = dict(mlp_type=mlp_type, moe_capacity_factor=0, return_bias=True)
    whole, layer = twins(cls, moe_num_experts=2 if "two experts" in wrapper else 4, **fields)
    if "parallel" not in wrapper:
        layer = build(cls, **fields)
        layer.load_state_dict(whole.state_dict())
    if "DTensor" in wrapper:
        distribute_experts(layer, world_mesh())
    sharded = {name: weight for name, weight in layer.named_parameters() if mpu.param_is_expert_model_parallel(weight)}
    model = layer
    if "DDP" in wrapper:
        DDP._set_params_and_buffers_to_ignore_for_model(layer, list(sharded))
        model = DDP(layer)
    elif "each part" in wrapper:
        fully_shard(layer.router, mesh=world_mesh())
        fully_shard(layer.experts, mesh=world_mesh(), reshard_after_forward=True)
        fully_shard(layer, mesh=world_mesh())
    else:
        fully_shard(layer, mesh=world_mesh(), reshard_after_forward=True, ignored_params=set(sharded.values()))
    assert_trains_like(whole, layer, model)


@pytest.mark.parametrize(
    "wrapper",
    [
        "DDP",
        "DDP, parallel",
        "DDP, parallel, DTensor, two experts",
        "FSDP2",
        "FSDP2, each part",
        "FSDP2, parallel, DTensor",
    ],
)
@pytest.mark.parametrize(("cls", "mlp_type"), KINDS)
def test_trains_like_the_whole_layer(world, cls, mlp_type, wrapper):
    world.run(wrapped, cls, mlp_type, wrapper)


def experts_sharded_both_ways(bias):
    """Two expert-parallel groups of two ranks, with FSDP2 across the groups."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "experts"))
    whole, layer = twins(dMoE, mlp_type="glu", bias=bias, expert_parallel_group=mesh["experts"].get_group())
    with pytest.raises(ValueError, match="device_mesh: expected the expert-parallel ranks"):
        distribute_experts(layer, mesh["data"])
    with pytest.warns(UserWarning, match=r"Call distribute_experts\(\) first"):
        fully_shard(copy.deepcopy(layer).experts, mesh=mesh["data"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "these experts differ")
        distribute_experts(layer, mesh["experts"])
        fully_shard(layer.experts.mlp if bias else layer.experts, mesh=mesh["data"])
        fully_shard(layer, mesh=world_mesh())
        assert_trains_like(whole, layer)


@pytest.mark.parametrize("bias", [False, True])
def test_experts_sharded_both_ways(worlds, bias):
    worlds[4].run(experts_sharded_both_ways, bias)


def compiles_with_dtensors():
    whole, layer = twins(dMoE, mlp_type="glu", expert_parallel_exchange="all_gather")
    distribute_experts(layer, world_mesh())
    assert_trains_like(whole, layer_with_replicas(layer), torch.compile(layer, fullgraph=True, backend="aot_eager"))


def layer_with_replicas(layer):
    """Averages the gradients of all but the experts, as DDP would."""
    for weight in layer.parameters():
        if not isinstance(weight, DTensor):
            weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad.div_(dist.get_world_size())))
    return layer


def test_a_layer_with_dtensors_compiles_whole(worlds):
    worlds[2].run(compiles_with_dtensors, timeout=120)


def dtensors_made_by_the_client():
    whole, layer = twins(dMoE)
    layer.experts.bias = nn.Parameter(distribute_tensor(whole.experts.bias.detach(), world_mesh(), [Replicate()]))
    for name, weight in list(whole.experts.mlp.named_parameters()):
        setattr(layer.experts.mlp, name, nn.Parameter(distribute_tensor(weight.detach(), world_mesh(), [Shard(0)])))
    x = torch.randn(5, 16)
    for module in (whole, layer):
        module(x).square().sum().backward()
    for weight, expected in zip(layer.parameters(), whole.parameters()):
        assert type(weight.grad) is (DTensor if isinstance(weight, DTensor) else torch.Tensor)
        assert_rows_close(full(weight.grad), expected.grad)

    whole.experts.mlp.w1 = layer.experts.mlp.w1  # a shard, in a layer that needs all experts
    with pytest.raises(ValueError, match=r"w1: expected shape \[96, 16\], got \[48, 16\]"):
        whole(x)


def test_dtensors_made_by_the_client(worlds):
    worlds[2].run(dtensors_made_by_the_client)


def checkpointed(cls, mlp_type, folder, save):
    """With two experts, four ranks cut the features too."""
    whole, layer = twins(cls, mlp_type=mlp_type, moe_num_experts=2, moe_capacity_factor=0)
    if not save:
        layer.to_empty(device="cpu")
    distribute_experts(layer, world_mesh())
    x = torch.randn(5, 16)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9) for module in (whole, layer)]

    def train(module, optimizer):
        module(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train(whole, optimizers[0])
    if save:
        train(layer, optimizers[1])
    state = dict(zip(("model", "optimizer"), get_state_dict(layer, optimizers[1])))
    (dcp.save if save else dcp.load)(state, checkpoint_id=folder)
    set_state_dict(layer, optimizers[1], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for module, optimizer in zip((whole, layer), optimizers):
        train(module, optimizer)
    for weight, expected in zip(layer.parameters(), whole.parameters()):
        assert_rows_close(full(weight), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("saving", "loading"), [(2, 4), (4, 2)])
@pytest.mark.parametrize(("cls", "mlp_type"), KINDS)
def test_a_checkpoint_loads_at_another_world_size(worlds, tmp_path, cls, mlp_type, saving, loading):
    worlds[saving].run(checkpointed, cls, mlp_type, tmp_path, save=True)
    worlds[loading].run(checkpointed, cls, mlp_type, tmp_path, save=False)

    torch.manual_seed(1)
    whole = build(cls, mlp_type=mlp_type, moe_num_experts=2, moe_capacity_factor=0)
    loaded = {"model": {name: torch.zeros_like(weight) for name, weight in whole.state_dict().items()}}
    dcp.load(loaded, checkpoint_id=tmp_path)
    x = torch.randn(5, 16)
    whole(x).square().mean().backward()
    for name, weight in whole.named_parameters():
        assert_rows_close(loaded["model"][name], weight - 0.1 * weight.grad, name=name)


def clips_in_a_subgroup():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    whole, layer = twins(dMoE, expert_parallel_group=group)
    x = torch.randn(5, 16)
    for module in (whole, layer):
        module(x).square().sum().backward()
    with pytest.raises(ValueError, match="group: expected the experts' group of 2 ranks, got one of 4"):
        clip_grad_norm_(layer.parameters(), 1)
    with pytest.raises(ValueError, match="norm_type"):
        clip_grad_norm_(layer.parameters(), 1, 0)
    expected = nn.utils.clip_grad_norm_(whole.parameters(), 1)
    torch.testing.assert_close(clip_grad_norm_(layer.parameters(), 1, group=group), expected)
    if dist.get_rank(group) == 0:
        layer.experts.mlp.w1.grad[0, 0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(layer.parameters(), 1, error_if_nonfinite=True, group=group)


def test_clips_in_a_subgroup(worlds):
    worlds[4].run(clips_in_a_subgroup)


def clips_a_norm_beyond_float16():
    whole, layer = twins(dMoE, dtype=torch.float16)
    for weight in layer.parameters():
        weight.grad = torch.full_like(weight, 4096)
    root = math.sqrt(sum(weight.numel() for weight in whole.parameters()))
    assert float(clip_grad_norm_(layer.parameters(), 1024)) == pytest.approx(4096 * root, rel=1e-5)
    assert float(layer.router.layer.weight.grad[0, 0]) == pytest.approx(1024 / root, rel=2e-3)


def test_clips_a_norm_beyond_float16(worlds):
    worlds[2].run(clips_a_norm_beyond_float16)


def precision_set_by_fsdp():
    whole, layer = twins(dMoE, mlp_type="glu")
    distribute_experts(layer, world_mesh())
    policy, experts = MixedPrecisionPolicy(torch.bfloat16, torch.float32), set(layer.experts.mlp.parameters())
    fully_shard(layer, mesh=world_mesh(), mp_policy=policy, ignored_params=experts)
    x, grad = torch.randn(2, 64, 16).bfloat16()
    whole.bfloat16()(x).backward(grad)
    layer(x.float()).backward(grad)
    for (name, weight), expected in zip(layer.named_parameters(), whole.parameters()):
        assert weight.grad.dtype == torch.float32
        assert_rows_close(full(weight.grad), expected.grad, 3e-2, name)


def test_precision_set_by_fsdp(worlds):
    worlds[2].run(precision_set_by_fsdp)


def initial_weights(cls, mlp_type, way):
    fields = dict(mlp_type=mlp_type, bias=False, moe_num_experts=2 if "two experts" in way else 4)
    fields.update(init_method=nn.init.kaiming_uniform_, output_layer_init_method=nn.init.kaiming_normal_)
    torch.manual_seed(1)
    whole, mesh = build(cls, **fields), world_mesh()
    if "groups" in way:
        meshes = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "experts"))
        mesh, fields["expert_parallel_group"] = meshes["experts"], meshes["experts"].get_group()
    layer = build(cls, "meta", moe_expert_model_parallelism="parallel" in way, **fields)
    distribute_experts(layer, mesh)
    if "groups" in way:
        fully_shard(layer.experts, mesh=meshes["data"])
    sharded = {weight for weight in layer.parameters() if isinstance(weight, DTensor) and "groups" not in way}
    fully_shard(layer, mesh=world_mesh(), ignored_params=sharded)
    layer.to_empty(device="cpu")
    for module in (whole, layer):
        torch.manual_seed(2 if module is whole else 2 + dist.get_rank())
        module.router.reset_parameters()
        module.experts.mlp.reset_parameters()
    for (name, weight), expected in zip(layer.named_parameters(), whole.parameters()):
        assert torch.equal(full(weight), expected), name


@pytest.mark.parametrize("way", ["FSDP2", "parallel", "parallel, two experts", "parallel, groups"])
@pytest.mark.parametrize(("cls", "mlp_type"), KINDS)
def test_initial_weights_do_not_depend_on_sharding(worlds, cls, mlp_type, way):
    worlds[4].run(initial_weights, cls, mlp_type, way)


def plain_shards(folder):
    _, layer = twins(dMoE)
    for state in (layer.state_dict(), get_state_dict(layer, [])[0], copy.deepcopy(layer.state_dict())):
        with pytest.raises(dcp.CheckpointException, match="distribute_experts"):
            dcp.save(state, checkpoint_id=folder)
    for copied in (lambda value: value.cpu().clone(), lambda value: value.bfloat16(), torch.clone):
        with pytest.raises(dcp.CheckpointException, match="distribute_experts"):
            dcp.save({name: copied(value) for name, value in layer.state_dict().items()}, checkpoint_id=folder)

    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(value) for value in loaded.values()} == {torch.Tensor}
    for state in (loaded, layer.state_dict()):
        other = build(dMoE, "meta", moe_expert_model_parallelism=True)
        other.load_state_dict(state, assign=True)
        for weight, expected in zip(other.parameters(), layer.parameters()):
            assert type(weight) is nn.Parameter and torch.equal(weight, expected)


def test_plain_shards_go_to_a_file_each_and_not_into_one_checkpoint(worlds, tmp_path):
    worlds[2].run(plain_shards, tmp_path)


def copied_and_pickled():
    x, subgroup = torch.randn(5, 16), dist.new_group([0, 1])
    for group in (dist.group.WORLD, subgroup):
        _, layer = twins(dMoE, expert_parallel_group=group)
        twin = copy.deepcopy(layer)
        assert twin.args.expert_parallel_group is group and twin.experts.args is twin.args is not layer.args
        assert torch.equal(twin(x), layer(x))
        if group is subgroup:
            with pytest.raises(TypeError, match="expert_parallel_group: only the default group can be pickled"):
                torch.save(layer, io.BytesIO())
        else:
            torch.save(layer, file := io.BytesIO())
            assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))


def test_copied_and_pickled(worlds):
    worlds[2].run(copied_and_pickled)
