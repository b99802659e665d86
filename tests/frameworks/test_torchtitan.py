"""torchtitan's own `MoE` on our experts, against the same on its own."""

import copy
import dataclasses
import functools
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import frameworks
from benchmarks._workload import Shape
from benchmarks.frameworks import TOLERANCE, largest_error, step, torchtitan_config, torchtitan_layer
from megablocks.backend import settings

torchtitan = pytest.importorskip("torchtitan")

import spmd_types  # noqa: E402
import torch_remat  # noqa: E402
from torchtitan.config.override import OverrideConfig, apply_overrides  # noqa: E402
from torchtitan.distributed.spmd_types import set_spmd_meshes  # noqa: E402
from torchtitan.models import common  # noqa: E402
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher  # noqa: E402

from megablocks.integrations import torchtitan as ours  # noqa: E402

SHAPE, CPU = Shape(48, 64, 96, 4, 2), torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """The names of our functions, as the adapter calls them."""
    names = []

    def counted(name, function, *args, **kwargs):
        names.append(name)
        return function(*args, **kwargs)

    for name in ("moe_experts", "grouped_experts"):
        monkeypatch.setattr(ours, name, functools.partial(counted, name, getattr(ours, name)))
    return names


def pair(config, device, dtype=torch.bfloat16):
    default = torchtitan_layer(config, device, dtype)
    return default, ours.convert(copy.deepcopy(default))


def data(device, dtype=torch.bfloat16):
    return torch.randn(2, SHAPE.tokens, SHAPE.hidden).to(device, dtype)


def results(layer, x, grad):
    return step(layer, x, grad) | {name: parameter.grad for name, parameter in layer.named_parameters()}


def assert_same_step(default, converted, x, grad):
    actual, expected = results(converted, x, grad), results(default, x, grad)
    assert all(actual[name].dtype == value.dtype for name, value in expected.items())
    assert largest_error(actual, expected) <= TOLERANCE


def gpt_oss_linears():
    """From their file alone: the package around it needs torch 2.15."""
    name = "torchtitan.models.gpt_oss.moe"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, Path(torchtitan.__file__).parent / "models/gpt_oss/moe.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    plain, config = torchtitan_config(SHAPE).routed_experts, sys.modules[name].GptOssGroupedLinear.Config
    return {key: ours.derive(getattr(plain, key), config) for key in ("w13", "w2")}


NORM = {"output_postprocess": common.RMSNorm.Config(normalized_shape=SHAPE.hidden)}
SITU = {"activation_fn": common.SiTUGLU.Config(beta=2.0, linear_beta=3.0)}
OPTIONS = {
    "swiglu": {},
    "local": {"token_dispatcher": LocalTokenDispatcher.Config(num_experts=SHAPE.experts, top_k=SHAPE.top_k)},
    # A limit that values reach would let a rounding decide whether they get a gradient.
    "gpt_oss": {"activation_fn": common.ClampedSwiGLU.Config(swiglu_alpha=1.5), **gpt_oss_linears()},
    "situ": SITU,
    "norm": NORM,
    "situ_and_norm": SITU | NORM,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients(device, calls, name, dtype):
    default, converted = pair(torchtitan_config(SHAPE, **OPTIONS[name]), device, dtype)
    assert_same_step(default, converted, *data(device, dtype))
    assert calls == ["grouped_experts" if "norm" in name else "moe_experts"]
    torch.testing.assert_close(converted.state_dict(), default.state_dict(), rtol=0, atol=0)


def test_the_clamps(device):
    config = torchtitan_config(SHAPE, activation_fn=common.ClampedSwiGLU.Config(swiglu_limit=0.5))
    x = data(device)[0]
    assert largest_error(*({"out": layer(x)} for layer in pair(config, device))) <= TOLERANCE


def test_the_override(device):
    config = torchtitan_config(SHAPE)
    default = torchtitan_layer(config, device)
    apply_overrides(OverrideConfig(imports=["megablocks.integrations.torchtitan.experts"]), config)
    overridden = torchtitan_layer(config, device)
    overridden.load_state_dict(default.state_dict())
    assert type(overridden.routed_experts) is ours.RoutedExperts
    assert overridden.routed_experts._sharding_config is not None
    assert overridden.routed_experts._cache_pos_arg_names() == default.routed_experts._cache_pos_arg_names()
    assert_same_step(default, overridden, *data(device))


# (saved, recomputed, passes). The last is the trainer's default.
POLICIES = [([], [], 2), (["*"], [], 1), (["*"], ["*routed_experts.w13.*"], 2)]


def assert_same_with_remat(layer, saved, recomputed, x, grad):
    expected, layer = results(layer, x, grad), copy.deepcopy(layer)
    layer.configure_remat_regions(saved, recomputed)

    def block(x, forward=layer.forward):
        out = forward(x * 1)
        torch_remat.recompute_needs_tensor(out)  # as torchtitan's blocks do before they add the residual
        return (out * 1).clone()

    layer.forward = torch_remat.checkpoint(determinism_check="default")(block)
    torch.testing.assert_close(results(layer, x, grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["swiglu", "situ_and_norm"])
@pytest.mark.parametrize(("saved", "recomputed", "passes"), POLICIES)
def test_the_policy_for_w13_decides_on_recomputation(device, calls, name, saved, recomputed, passes):
    layer = pair(torchtitan_config(SHAPE, **OPTIONS[name]), device)[1]
    assert_same_with_remat(layer, saved, recomputed, *data(device))
    assert len(calls) == 1 + passes


def test_compiled(device):
    default, converted = pair(torchtitan_config(SHAPE), device)
    converted.routed_experts.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(default, converted, *data(device))


def test_under_fsdp(device, rank):
    default, converted = pair(torchtitan_config(SHAPE), device)
    fully_shard(converted, mesh=init_device_mesh(device.type, (1,)))
    x, grad = data(device)
    actual = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in results(converted, x, grad).items()}
    assert largest_error(actual, results(default, x, grad)) <= TOLERANCE


def uneven_all_to_all(outputs, inputs, group):
    """Gloo has it only for one tensor."""
    sizes = [[len(each) for each in tensors] for tensors in (outputs, inputs)]
    received = torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0])):
        output.copy_(part)


@mock.patch.object(dist, "all_to_all", uneven_all_to_all)
def behind_all_to_all(name, idle):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    dense, sparse = (init_device_mesh("cpu", (ranks,), mesh_dim_names=(axis,)) for axis in ("dp", "ep"))
    layers = pair(torchtitan_config(SHAPE, **OPTIONS[name]), CPU)
    for layer in layers:
        for linear in (layer.routed_experts.w13, layer.routed_experts.w2):
            for parameter in linear.parameters():
                parameter.data = parameter.data.chunk(ranks)[rank].clone()
        if idle:  # the last rank's experts are never chosen
            layer.expert_bias_E = -10.0 * (torch.arange(SHAPE.experts) >= SHAPE.experts // ranks)
            layer.router.route_norm = False  # or their rows of the router's gradient would be rounding errors alone
    torch.manual_seed(rank)
    set_spmd_meshes(dense_mesh=dense, sparse_mesh=sparse, dense_sp_enabled=False)
    try:
        assert layers[1].routed_experts.token_dispatcher.ep_mesh.size() == ranks
        assert_same_step(*layers, *data(CPU))
        for saved, recomputed, _ in POLICIES:
            assert_same_with_remat(layers[1], saved, recomputed, *data(CPU))
    finally:
        set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)


@pytest.mark.parametrize(("name", "idle"), [("swiglu", False), ("swiglu", True), ("gpt_oss", False), ("norm", False)])
def test_expert_parallelism(worlds, name, idle):
    worlds[2].run(behind_all_to_all, name, idle)


def test_other_linears_are_refused():
    class Quantised(common.GroupedLinear):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(common.GroupedLinear.Config):
            pass

    config = torchtitan_config(SHAPE).routed_experts
    config.w2 = ours.derive(config.w2, Quantised.Config)
    for attempt in (lambda: ours.convert(config.build()), ours.experts(config).build):
        with pytest.raises(NotImplementedError, match="w2: expected a plain GroupedLinear, got Quantised"):
            attempt()


def test_convert_refuses_what_it_cannot_change():
    with pytest.raises(TypeError, match="model: expected an nn"):
        ours.convert(torchtitan_config(SHAPE))
    with pytest.raises(ValueError, match="got none in Linear"):
        ours.convert(torch.nn.Linear(2, 2))
    layer = torchtitan_layer(torchtitan_config(SHAPE), CPU)
    layer.routed_experts.forward = layer.routed_experts.forward
    with pytest.raises(ValueError, match="not yet parallelized"):
        ours.convert(layer)


def test_torchtitans_modes_are_not_ignored(monkeypatch):
    layer, x = pair(torchtitan_config(SHAPE), CPU)[1], data(CPU)[0]
    inputs = x, *layer.router(x)
    monkeypatch.setattr(ours, "is_in_batch_invariant_mode", lambda: True)
    with pytest.raises(RuntimeError, match="set_batch_invariant"):
        layer.routed_experts(*inputs)
    monkeypatch.setattr(settings, "batch_invariant", True)
    layer.routed_experts(*inputs)
    monkeypatch.setattr(spmd_types, "is_type_checking", lambda: True)
    with pytest.raises(NotImplementedError, match="SPMD type checking"):
        layer.routed_experts(*inputs)


def test_the_benchmark(device, monkeypatch):
    monkeypatch.setattr(frameworks._timing, "take_turns", lambda steps, **_: {k: len(f()) for k, f in steps.items()})
    with torch.compiler.set_stance("force_eager"):
        assert 0 < frameworks.measure("torchtitan", SHAPE, device)[-1] <= TOLERANCE
