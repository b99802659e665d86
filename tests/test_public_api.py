"""MegaBlocks' paths and names, from its PyPI and hub editions, and `python -m megablocks`."""

import importlib
import operator
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import megablocks
from megablocks.__main__ import _choices, main
from megablocks.backend import dispatch

LAYERS = {
    "": "MoE dMoE",
    ".arguments": "Arguments from_megatron DEFAULT_ACTIVATION_FN InitFn",
    ".moe": "MoE ParallelMLP save_load_balancing_loss get_load_balancing_loss clear_load_balancing_loss "
    "batched_load_balancing_loss",
    ".dmoe": "dMoE ParallelDroplessMLP promote_scalar",
    ".router": "LearnedRouter batched_router_zloss clear_router_zloss",
    ".mlp": "MLP SparseMLP GroupedMLP SharedMLP scale_gradient ScaleGradient resolve_dtensor create_moe_expert_weights "
    "create_dmoe_expert_weights memory_optimized_mlp memory_optimized_grouped_mlp",
    ".glu": "SparseGLU GroupedGLU SharedGLU memory_optimized_grouped_glu",
    ".dmlp_registry": "get _REGISTRY",
    ".sharedexpert_registry": "get",
    ".common": "dtype cast_if_autocast_enabled",
    ".mpu": "get_expert_parallel_world_size get_expert_parallel_rank expert_sharding_degree hidden_sharding_degree "
    "experts_per_rank features_per_rank is_moe_param param_is_expert_model_parallel MoeParam synchronized_print "
    "set_expert_model_parallel_attributes copy_expert_model_parallel_attributes",
    ".all_to_all": "all_to_all",
    ".activation_fn": "act_fn",
    ".gelu": "gelu gelu_backward_",
}
COPIES = "gather scatter padded_gather padded_scatter binned_gather binned_scatter"
OPS = f"sort histogram round_up repeat sum replicate topology {COPIES}"
PRIMITIVES = "exclusive_cumsum inclusive_cumsum histogram indices replicate_forward replicate_backward sort"
TOP_LEVEL = (
    "Arguments MoE dMoE ParallelMLP ParallelDroplessMLP MLP SparseMLP SparseGLU get_load_balancing_loss "
    f"{PRIMITIVES} cumsum argsort layers ops backend grouped_gemm_util gg_ops gg_backend grouped_gemm stk"
)
NAMES = {
    **{f"_layers{module}": names for module, names in LAYERS.items()},
    **{f"layers{module}": names for module, names in LAYERS.items()},
    "layers": "MoE dMoE MegaBlocksMoeMLP CPUMegaBlocksMoeMLP MegaBlocksMoeMLPWithSharedExpert get_device_mesh "
    "create_shared_expert_weights route_tokens moe_forward moe_forward_with_shared_expert forward_once "
    "parallel_forward_once",
    "ops": f"{OPS} inclusive_cumsum exclusive_cumsum",
    "backend.kernels": f"{COPIES} scatter_wgrad padded_scatter_wgrad binned_scatter_wgrad",
    "grouped_gemm_util": "grouped_gemm_is_available assert_grouped_gemm_is_available ops.gmm backend.gmm",
    "grouped_gemm": "ops.gmm backend.gmm",
    "gg_ops": "gmm",
    "gg_backend": "gmm",
    "stk": "Matrix ops.sdd ops.dsd ops.dds random.mask backend.autocast.custom_fwd",
    "benchmark_util": "benchmark_function log_benchmark",
    "_version": "__version__",
    "_ops.ops": f"{PRIMITIVES} gmm",
    "functional": "moe_experts route ClampedSwiGLU sharded_experts",
    "integrations.transformers": "register",
    "integrations": "aliases.register megatron.Experts peft.fuse_adapters transformers.convert",
    "checkpointing": "ops_to_save",
}
PATHS = [*TOP_LEVEL.split(), "torch", *(f"{path}.{name}" for path, names in NAMES.items() for name in names.split())]

BARE_IMPORT = """
import operator, sys
import megablocks
operator.attrgetter(*sys.argv[1:])(megablocks)
print(sorted({"peft", "transformers", "triton"} & set(sys.modules)))
"""


def test_a_bare_import_reaches_every_path_and_loads_no_optional_package():
    """In a new process, since a submodule that any test imports becomes an attribute of its package."""
    site = Path(megablocks.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", BARE_IMPORT, *PATHS], cwd=site, text=True) == "[]\n"


def test_import_star_gives_the_top_level_names():
    names = {}
    exec("from megablocks import *", names)
    assert set(TOP_LEVEL.split()) <= set(names)


def test_every_name_in_an_all_exists():
    for found in pkgutil.walk_packages(megablocks.__path__, "megablocks."):
        if ".backend.triton" not in found.name and not found.name.endswith((".libmegablocks", ".torchtitan")):
            module = importlib.import_module(found.name)
            assert all(hasattr(module, name) for name in getattr(module, "__all__", ())), found.name


def test_each_of_the_ops_is_also_a_submodule():
    modules = {**{name: name for name in OPS.split()}, "inclusive_cumsum": "cumsum", "exclusive_cumsum": "cumsum"}
    for name, module in modules.items():
        assert getattr(importlib.import_module(f"megablocks.ops.{module}"), name) is getattr(megablocks.ops, name)


def test_the_old_name_of_layers_gives_the_same_modules():
    for module in filter(None, LAYERS):
        old = importlib.import_module(f"megablocks._layers{module}")
        assert old is operator.attrgetter(f"layers{module}")(megablocks)


def test_the_report_names_what_will_run(capsys):
    main()
    report = {line[:24].strip(): line[24:] for line in capsys.readouterr().out.splitlines()}
    assert report["megablocks"] == megablocks.__version__
    on_gpu = torch.cuda.is_available()
    assert report["primitives"] == ("CUDA" if on_gpu and report["CUDA library"] == "loaded" else "PyTorch")
    assert report["grouped_gemm"].endswith("Triton" if on_gpu else "PyTorch")


@pytest.mark.skipif(not dispatch.has_compiled_library(), reason="needs the compiled library")
def test_the_report_words_each_answer_of_the_chooser():
    hopper, ampere = dict(_choices(9)), dict(_choices(8))
    assert hopper["bfloat16 training"] == "CUDA, Hopper GEMM" and hopper["FP8 training"].endswith("in FP8")
    assert hopper["MXFP4 prefill"].endswith("that unpacks") and ampere["MXFP4 decoding"].endswith("streaming")
    assert ampere["FP8 training"].startswith("composed")
