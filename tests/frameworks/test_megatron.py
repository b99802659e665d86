"""Megatron-Core's own `MoELayer` on our experts, against the same on its `SequentialMLP`."""

import contextlib
import importlib
import multiprocessing
import queue
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks import frameworks
from benchmarks._workload import Shape
from benchmarks.frameworks import largest_error, megatron_groups, megatron_layer, megatron_tensors, step
from megablocks.integrations.megatron import Experts

core = pytest.importorskip("megatron.core")
activations = importlib.import_module("megatron.core.activations")
quick_gelu = importlib.import_module("megatron.core.fusions.fused_bias_geglu").quick_gelu

SHAPE, CPU = Shape(48, 64, 96, 4, 2), torch.device("cpu")


def as_if_from_a_gpu(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


@contextlib.contextmanager
def megatron_on(device, **sizes):
    """Megatron asks for CUDA's current device and streams on the CPU too, and compiles its small functions."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cpu":
            stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
            for name in ("synchronize", "current_stream", "stream", "Stream"):
                stack.enter_context(mock.patch(f"torch.cuda.{name}"))
            to_host = "megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu"
            stack.enter_context(mock.patch(to_host, as_if_from_a_gpu))
        stack.enter_context(megatron_groups(device, **sizes))
        yield


@pytest.fixture(autouse=True)
def groups(request):
    if "device" not in request.fixturenames:
        yield
        return
    request.getfixturevalue("rank")
    with megatron_on(request.getfixturevalue("device")):
        yield


def layer(device, ours, **options):
    return megatron_layer(SHAPE, device, ours, **{"params_dtype": torch.float32} | options)


def pair(device, **options):
    """Megatron's own fused accumulation needs Apex."""
    default = layer(device, False, **options | {"gradient_accumulation_fusion": False})
    for name, parameter in default.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    for expert in default.experts.local_experts:  # it adds the bias in place, which autograd refuses for a view
        expert.linear_fc2.register_forward_hook(lambda module, inputs, results: (results[0].clone(), results[1]))
    ours = layer(device, True, **options)
    assert not ours.load_state_dict(megatron_tensors(default), strict=False).unexpected_keys
    return default, ours


def data(device, dtype=torch.float32):
    return torch.randn(2, SHAPE.tokens, 1, SHAPE.hidden).to(device, dtype)


def assert_same_step(default, ours, x, grad, tolerance=1e-4):
    assert isinstance(ours.experts, Experts)
    actual, expected = (step(each, x, grad) | megatron_tensors(each, "grad") for each in (ours, default))
    assert largest_error(actual, expected) <= tolerance


OPTIONS = {
    "swiglu": {},
    "bfloat16": {"params_dtype": torch.bfloat16},
    "geglu": {"activation_func": F.gelu},
    "gelu": {"activation_func": F.gelu, "gated_linear_unit": False, "add_bias_linear": True},
    "relu2": {"activation_func": activations.squared_relu, "gated_linear_unit": False},
    "fast_gelu": {"activation_func": activations.fast_gelu},
    "unfused": {"activation_func": torch.tanh},
    "clamped": {"activation_func_clamp_value": 0.8},
    "gpt_oss": {
        "activation_func": quick_gelu,
        "activation_func_clamp_value": 0.8,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
    },
    "probs_on_input": {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_score_function": "sigmoid"},
    "all_gather": {"moe_token_dispatcher_type": "allgather"},
    "capacity": {"moe_expert_capacity_factor": 0.75},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients(device, name):
    dtype = OPTIONS[name].get("params_dtype", torch.float32)
    assert_same_step(*pair(device, **OPTIONS[name]), *data(device, dtype), 3e-2 if name == "bfloat16" else 1e-4)


def test_latent_experts(device):
    """The layer's projections to this size need Transformer Engine, so the experts are compared alone."""
    default, plain = pair(device)
    plain.config.moe_latent_size, plain.config.hidden_size = SHAPE.hidden, 2 * SHAPE.hidden
    groups = core.process_groups_config.ProcessGroupCollection.use_mpu_process_groups()
    latent = Experts(SHAPE.experts, plain.config, groups)
    latent.load_state_dict(plain.experts.state_dict())
    inputs = data(device)[0, :, 0], torch.tensor([20, 0, 1, 27]), torch.rand(SHAPE.tokens).to(device)
    assert largest_error({"out": latent(*inputs)[0]}, {"out": default.experts(*inputs)[0]}) <= 1e-4


def test_a_rank_without_rows_gets_gradients_of_zero(device):
    experts = layer(device, True, add_bias_linear=True).experts
    rows, probs = (torch.empty(size, device=device, requires_grad=True) for size in [(0, SHAPE.hidden), (0,)])
    experts(rows, torch.zeros(SHAPE.experts, dtype=torch.long), probs)[0].sum().backward()
    assert rows.grad.shape == rows.shape and probs.grad.shape == probs.shape
    assert not any(parameter.grad.any() for parameter in experts.parameters())


def wrapped(module):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    return DistributedDataParallel(module.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), module)


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_microbatches_add_up_in_main_grad(device, fusion, dtype, tolerance):
    default, ours = pair(device, gradient_accumulation_fusion=fusion, params_dtype=dtype, add_bias_linear=True)
    batches = [data(device, dtype) for _ in range(2)]
    for model in map(wrapped, (default, ours)):
        for x, grad in batches:
            model(x)[0].backward(grad)
    assert largest_error(*(megatron_tensors(each, "main_grad") for each in (ours, default))) <= tolerance
    assert ours.experts.weight1.grad_added_to_main_grad == ours.experts.weight2.grad_added_to_main_grad == fusion
    assert all(parameter.grad is None for parameter in ours.parameters())


def assert_same_start(device, **options):
    values = []
    for ours in (False, True):
        torch.manual_seed(1)
        if device.type == "cuda":
            core.tensor_parallel.model_parallel_cuda_manual_seed(1)
        values.append(megatron_tensors(layer(device, ours, **options)))
    torch.testing.assert_close(*values, rtol=0, atol=0)


def test_a_seed_gives_megatrons_initial_values(device):
    assert_same_start(device, add_bias_linear=True)


def assert_checkpoints_are_shared(device, folder, apart, **options):
    """Each kind of experts loads what the other saved."""
    from megatron.core import dist_checkpointing, parallel_state

    metadata = {"singleton_local_shards": apart, "dp_cp_group": parallel_state.get_data_parallel_group(True)}
    for saved in (0, 1):
        source, target = pair(device, **options)[saved], layer(device, not saved, **options)
        path = folder / str(saved)
        path.mkdir(exist_ok=True)
        shards = [
            each.experts.sharded_state_dict("layers.experts.", ((0, 0, 1),), metadata) for each in (source, target)
        ]
        dist_checkpointing.save(shards[0], path)
        state = dist_checkpointing.load(shards[1], path)
        target.experts.load_state_dict({key.removeprefix("layers.experts."): value for key, value in state.items()})
        target.router.load_state_dict(source.router.state_dict())
        torch.testing.assert_close(megatron_tensors(target), megatron_tensors(source), rtol=0, atol=0)


@pytest.mark.parametrize(("apart", "name"), [(False, "gpt_oss"), (True, "gpt_oss"), (False, "relu2")])
def test_distributed_checkpoints(device, tmp_path, apart, name):
    assert_checkpoints_are_shared(device, tmp_path, apart, **OPTIONS[name])


def test_an_optimizers_state_is_laid_out_as_its_parameter(device):
    from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

    for factory in list(layer(device, True).experts.sharded_state_dict("mlp.experts.").values())[:2]:
        state = make_sharded_optimizer_tensor(factory, 2 * factory.data, "optimizer.state.exp_avg")
        for moment, weight in zip(state.build(), factory.build(), strict=True):
            assert (moment.key, moment.global_offset) == (f"optimizer.state.exp_avg.{weight.key}", weight.global_offset)
            assert torch.equal(moment.data, 2 * weight.data)


@contextlib.contextmanager
def writers_allowed():
    """0.16.1 saves from child processes, which a daemon may not have. Its manager would outlive a killed rank."""
    no_manager = mock.patch("multiprocessing.context.BaseContext.Manager", lambda _: queue)
    with no_manager, mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        yield


def uneven_all_gather(outputs, tensor, group):
    """Gloo has this and the next for equal sizes only."""
    outputs[group.rank()].copy_(tensor)
    for source, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=source)


def uneven_reduce_scatter(output, inputs, group):
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split([len(each) for each in inputs])[group.rank()])


def on_four_ranks(folder, experts, tensor):
    sizes = {"expert_model_parallel_size": experts, "expert_tensor_parallel_size": tensor}
    with megatron_on(CPU, **sizes), writers_allowed():
        assert_same_start(CPU, **sizes)
        default, ours = pair(CPU, **sizes)
        assert not any(parameter.allreduce for parameter in ours.experts.parameters())
        torch.manual_seed(dist.get_rank())
        with mock.patch.multiple(dist, all_gather=uneven_all_gather, reduce_scatter=uneven_reduce_scatter):
            assert_same_step(default, ours, *data(CPU))
        for apart in (False, True):
            (folder / str(apart)).mkdir(exist_ok=True)
            torch.manual_seed(0)
            assert_checkpoints_are_shared(CPU, folder / str(apart), apart, **sizes)


@pytest.mark.parametrize(("experts", "tensor"), [(2, 2), (2, 1)])
def test_expert_and_tensor_parallelism(worlds, tmp_path, experts, tensor):
    worlds[4].run(on_four_ranks, tmp_path, experts, tensor)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fp8": "e4m3"}, "fp8='e4m3'"),
        ({"delay_wgrad_compute": True, "cpu_offloading": True}, "delay_wgrad_compute=True, cpu_offloading=True"),
        ({"activation_func_tanh_clamp_scale": 4.0}, "activation_func_tanh_clamp_scale=4.0"),
        ({"expert_gtp_weight_remat_size": 2}, "expert_gtp_weight_remat_size=2"),
        ({"add_bias_linear": True, "expert_tensor_parallel_size": 2}, "add_bias_linear with"),
        ({"glu_linear_offset": 0.5}, "glu_linear_offset=0.5"),
        ({"activation_func": F.gelu, "activation_func_clamp_value": 7.0}, "activation_func_clamp_value=7.0"),
        ({"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]}, "'moe_act' in offload_modules"),
        (
            {"recompute_granularity": "selective", "recompute_modules": ["moe_act"], "activation_func": torch.tanh},
            "'moe_act' in recompute_modules",
        ),
    ],
)
def test_other_options_are_refused_by_name(fields, message):
    config = core.transformer.TransformerConfig(
        num_layers=1, num_attention_heads=1, hidden_size=8, gated_linear_unit=True, add_bias_linear=False
    )
    vars(config).update({"activation_func": F.silu} | fields)
    with pytest.raises(NotImplementedError, match=message):
        Experts(2, config, None)


def test_the_benchmark(device, rank, monkeypatch):
    core.parallel_state.destroy_model_parallel()
    monkeypatch.setattr(frameworks._timing, "take_turns", lambda steps, **_: {k: len(f()) for k, f in steps.items()})
    assert 0 < frameworks.measure("megatron", SHAPE, device)[-1] <= frameworks.TOLERANCE
