"""Run by test_hub.py with a repository and a version of `kernels`: loads each variant beside the plain package."""

import importlib
import json
import sys
import warnings
from pathlib import Path

import kernels
import torch
from exported_names import missing_names

import megablocks


def train_step(package, device):
    torch.manual_seed(0)
    arguments = package.Arguments(
        hidden_size=16, ffn_hidden_size=24, moe_num_experts=4, moe_top_k=2, return_bias=False, fp16=False, device=device
    )
    layer = package.dMoE(arguments)
    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):  # for the library's own GEMM
        output = layer(torch.randn(2, 5, 16, device=device))
    output.square().sum().backward()
    assert len(package._layers.moe.get_load_balancing_loss()) == 1, "each copy has one list of losses"
    return output, [parameter.grad for parameter in layer.parameters()]


repository, version = Path(sys.argv[1]), sys.argv[2]
assert kernels.__version__.startswith(version), kernels.__version__
with warnings.catch_warnings():
    warnings.simplefilter("error")
    hub = kernels.get_local_kernel(repository)
    for asked in (1, 2):  # transformers asks for 1, and LOCAL_KERNELS serves any
        assert kernels.get_kernel("kernels-community/megablocks", version=asked) is hub
missing = missing_names(hub)
assert not missing, missing
assert hub.dMoE is not megablocks.dMoE and hub.layers.MegaBlocksMoeMLP and hub.layers.CPUMegaBlocksMoeMLP

shaders = importlib.import_module(f"{hub.__name__}.backend.metal._shaders")
assert "kernel void" in shaders.source("attention")

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.testing.assert_close(train_step(hub, device), train_step(megablocks, device))
assert hub.backend.dispatch.has_compiled_library() == ("stable-abi" in Path(hub.__file__).parent.name)

for variant in repository.glob("build/*-cu1*"):
    # `kernels` picks this variant only under a CUDA build of torch, but its library loads under any.
    torch.ops.load_library(variant / "libmegablocks.so")
    namespace = json.loads((variant / "metadata.json").read_text())["id"]
    assert hasattr(getattr(torch.ops, namespace), "cuda_sort")
assert hub._ops.add_op_namespace_prefix("sort") != megablocks._ops.add_op_namespace_prefix("sort")
print(Path(hub.__file__).parent.name)
