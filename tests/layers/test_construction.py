"""Arguments, module paths, state dicts and initialisation."""

import copy
import dataclasses
import importlib
import json
import pickle
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import megablocks
from megablocks import Arguments, MoE, dMoE
from megablocks.layers import common, dmlp_registry, glu, mlp, mpu, sharedexpert_registry
from megablocks.layers.arguments import from_megatron
from tests.checks import assert_rows_close
from tests.layers.reference import arguments, assert_matches_reference, build

STORED = json.loads(Path(__file__).with_name("stored_layers.json").read_text())

PUBLIC = {
    "activation_fn": "act_fn",
    "all_to_all": "all_to_all",
    "arguments": "Arguments from_megatron DEFAULT_ACTIVATION_FN InitFn",
    "common": "dtype cast_if_autocast_enabled",
    "dmlp_registry": "get _REGISTRY",
    "dmoe": "dMoE ParallelDroplessMLP promote_scalar",
    "gelu": "gelu gelu_backward_",
    "glu": "SparseGLU GroupedGLU SharedGLU memory_optimized_grouped_glu",
    "mlp": "MLP SparseMLP GroupedMLP SharedMLP scale_gradient ScaleGradient resolve_dtensor memory_optimized_mlp "
    "create_moe_expert_weights create_dmoe_expert_weights memory_optimized_grouped_mlp",
    "moe": "MoE ParallelMLP save_load_balancing_loss get_load_balancing_loss clear_load_balancing_loss "
    "batched_load_balancing_loss",
    "mpu": "get_expert_parallel_world_size get_expert_parallel_rank expert_sharding_degree hidden_sharding_degree "
    "experts_per_rank features_per_rank is_moe_param param_is_expert_model_parallel synchronized_print MoeParam "
    "set_expert_model_parallel_attributes copy_expert_model_parallel_attributes",
    "router": "LearnedRouter batched_router_zloss clear_router_zloss",
    "sharedexpert_registry": "get",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_module_exists_once_under_both_names(name):
    module = getattr(megablocks.layers, name)
    assert importlib.import_module(f"megablocks._layers.{name}") is module is getattr(megablocks._layers, name)
    assert [member for member in PUBLIC[name].split() if not hasattr(module, member)] == []


def test_star_imports_and_inheritance():
    for package in (megablocks, megablocks.layers):
        assert all(hasattr(package, name) for name in package.__all__)
    assert issubclass(dMoE, MoE) and issubclass(megablocks.ParallelDroplessMLP, megablocks.ParallelMLP)
    assert issubclass(mlp.GroupedMLP, mlp.SparseMLP) and issubclass(glu.SharedGLU, mlp.SharedMLP)
    assert glu.GroupedGLU.__mro__[1:3] == (glu.SparseGLU, mlp.SparseMLP)
    assert not issubclass(mlp.MLP, mlp.SparseMLP) and not issubclass(mlp.SparseMLP, mlp.MLP)


def test_the_fields_keep_their_positions():
    expected = """hidden_size ffn_hidden_size num_layers bias return_bias activation_fn moe_num_experts moe_top_k
        moe_capacity_factor moe_normalize_expert_weights moe_loss_weight moe_jitter_eps moe_lbl_in_fp32
        moe_expert_model_parallelism expert_parallel_group pipeline_model_parallel_size
        num_layers_per_virtual_pipeline_stage memory_optimized_mlp mlp_type mlp_impl fp16 bf16 device init_method
        output_layer_init_method uniform_expert_assignment shared_expert fc_cls fc_kwargs remat_act_fn
        shared_expert_hidden_size shared_expert_weighted_sum moe_zloss_weight moe_zloss_in_fp32"""
    assert " ".join(field.name for field in dataclasses.fields(Arguments)[:34]) == " ".join(expected.split())


def test_defaults():
    assert Arguments().device == (torch.cuda.current_device() if torch.cuda.is_available() else torch.device("cpu"))
    assert Arguments(ffn_hidden_size=7).shared_expert_hidden_size == 7
    dtypes = [common.dtype(Arguments(**flags)) for flags in ({"bf16": True}, {"fp16": False, "bf16": True})]
    assert dtypes == [torch.float16, torch.bfloat16] and common.dtype(Arguments(fp16=False)) is None
    with torch.device("meta"):
        assert dMoE(Arguments()).experts.mlp.w1.is_meta


@pytest.mark.parametrize("field", [{"moe_weight_parallelism": True}, {"quantize_scatter_num_bits": 8}])
def test_removed_features_are_refused(field):
    with pytest.raises(NotImplementedError, match=next(iter(field))):
        Arguments(**field)
    args = from_megatron(types.SimpleNamespace(**field))
    with pytest.raises(NotImplementedError):
        dMoE(args)


@pytest.mark.parametrize(
    "field",
    [
        {"moe_top_k": 5},
        {"moe_top_k": 0},
        {"moe_num_experts": 0},
        {"hidden_size": 16.0},
        {"ffn_hidden_size": -1},
        {"moe_capacity_factor": -1},
        {"moe_jitter_eps": float("nan")},
        {"activation_fn": "gelu"},
        {"mlp_type": "moe"},
        {"mlp_impl": "dense"},
    ],
)
def test_bad_fields(field):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(field))}: expected"):
        build(**field)


def test_registries():
    classes = [
        dmlp_registry.get(arguments(mlp_type=t, mlp_impl=i)) for t in ("mlp", "glu") for i in ("sparse", "grouped")
    ]
    assert list(map(type, classes)) == [mlp.SparseMLP, mlp.GroupedMLP, glu.SparseGLU, glu.GroupedGLU]
    shared = sharedexpert_registry.get(arguments(mlp_type="glu", fc_kwargs={"bias": False, "dtype": torch.float64}))
    assert type(shared) is glu.SharedGLU and shared.down_proj._is_residual
    assert [weight.dtype for weight in shared.parameters()] == [torch.float64] * 3
    with pytest.raises(ValueError, match="mlp_type"):
        sharedexpert_registry.get(arguments(mlp_type="moe"))


def shapes(layer):
    return [(name, *tensor.shape) for name, tensor in layer.state_dict().items()]


def test_state_dicts():
    head = [("router.layer.weight", 4, 16), ("experts.bias", 16)]
    with pytest.warns(UserWarning, match="ignore mlp_type='glu'"):
        layer = build(MoE, mlp_type="glu")
    assert shapes(layer) == [*head, ("experts.mlp.w1", 4, 16, 24), ("experts.mlp.w2", 4, 24, 16)]
    assert all(weight.is_contiguous() for weight in layer.parameters())
    assert shapes(build(activation_fn=nn.SiLU())) == [*head, ("experts.mlp.w1", 96, 16), ("experts.mlp.w2", 96, 16)]
    assert shapes(build(mlp_type="glu", bias=False, shared_expert=True, shared_expert_hidden_size=5)) == [
        head[0],
        *((f"experts.mlp.{name}", 96, 16) for name in ("w1", "w2", "v1")),
        ("shared_expert.up_proj.weight", 5, 16),
        ("shared_expert.down_proj.weight", 16, 5),
        ("shared_expert.gate_proj.weight", 5, 16),
    ]


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: f"{stored['layer']}-{stored['arguments']['mlp_type']}")
def test_a_stored_state_dict_keeps_loading_and_keeps_its_meaning(device, stored):
    """Users' checkpoints are like this file. If the test fails, mend the layer and leave the file."""
    layer = getattr(megablocks, stored["layer"])(Arguments(**stored["arguments"], device=device))
    layer.load_state_dict({name: torch.tensor(values) for name, values in stored["state_dict"].items()})
    assert list(layer.state_dict()) == list(stored["state_dict"])
    assert_rows_close(layer(torch.tensor(stored["input"], device=device)), torch.tensor(stored["output"]))


@pytest.mark.parametrize(("cls", "mlp_type"), [(MoE, "mlp"), (dMoE, "glu")])
def test_a_seed_gives_these_draws(cls, mlp_type):
    layer = cls(arguments(mlp_type=mlp_type, init_method=nn.init.uniform_, output_layer_init_method=nn.init.normal_))
    torch.manual_seed(0)
    nn.Linear(16, 4, bias=False)
    expected = [torch.rand(4, 16), torch.zeros(16), torch.rand(4, 24, 16), torch.randn(4, 24, 16), torch.rand(96, 16)]
    expected[2] = expected[2].mT if cls is MoE else expected[2]
    for weight, drawn in zip(layer.parameters(), expected):
        assert torch.equal(weight.flatten(), drawn.flatten())


def marked(layer):
    return [name for name, weight in layer.named_parameters() if mpu.is_moe_param(weight)]


@pytest.mark.parametrize("how", ["load", "assign", "reset"])
@pytest.mark.parametrize("cls", [MoE, dMoE])
def test_built_on_meta(device, cls, how):
    fields = dict(shared_expert=True, moe_capacity_factor=0)
    layer = cls(arguments("meta", **fields))
    assert all(weight.is_meta for weight in layer.parameters())
    if how != "assign":
        for weight in layer.to_empty(device=device).parameters():
            weight.data.fill_(torch.nan)
    if how == "reset":
        for module in layer.modules():
            getattr(module, "reset_parameters", int)()
    else:
        layer.load_state_dict(build(cls, device, **fields).state_dict(), assign=how == "assign")
    assert marked(layer) == ["experts.mlp.w1", "experts.mlp.w2"]
    assert_matches_reference(layer, torch.randn(9, 16, device=device))


def test_copies_keep_the_marks_and_use_their_own_weights():
    layer, x = build(mlp_type="glu"), torch.randn(9, 16)
    copies, expected = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))], layer(x)
    nn.init.zeros_(layer.experts.mlp.w1)
    for twin in copies:
        assert torch.equal(twin(x), expected) and marked(twin) == marked(layer) and len(marked(twin)) == 3


def test_marks():
    weight, other = build().experts.mlp.w1, torch.zeros(1)
    assert weight.expert_model_parallel is False and not mpu.param_is_expert_model_parallel(other)
    with pytest.raises(AssertionError):
        mpu.set_expert_model_parallel_attributes(weight, True)
    mpu.copy_expert_model_parallel_attributes(weight, other)
    mpu.copy_expert_model_parallel_attributes(other, weight)
    assert other.expert_model_parallel is False


def test_scale_gradient():
    x = torch.randn(3, requires_grad=True)
    out = mlp.scale_gradient(x, 0.25)
    out.sum().backward()
    assert torch.equal(out, x) and x.grad.tolist() == [0.25] * 3
