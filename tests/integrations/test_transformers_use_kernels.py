"""transformers' routes to the kernels hub, from the tree that `make hub` writes, against its own gpt-oss.

5.17 binds the layer under `use_kernels=True`. 5.27 does not, and calls it from its own MXFP4 block on the CPU.
"""

import importlib
import json
import types

import pytest
import torch
from packaging.version import Version

from megablocks.functional import quantize_mxfp4
from megablocks.integrations.transformers import keep_mxfp4
from scripts.build_hub import build_hub
from tests.checks import assert_rows_close
from tests.layers.test_hub import triton_tensor
from tests.small_models import (
    HIDDEN,
    assert_same_results,
    logits_and_gradients,
    random_tokens,
    runs_our_experts,
    small_model,
    transformers,
    write_mxfp4_checkpoint,
)

pytest.importorskip("kernels")
pytest.importorskip("accelerate")
hub_kernels = importlib.import_module("transformers.integrations.hub_kernels")
pytestmark = [pytest.mark.transformers, pytest.mark.filterwarnings(r"ignore:\sNo kernel mapping found")]

MAPPING = {name: layer for name, layer in hub_kernels.get_kernel_mapping_transformers().items() if "MegaBlocks" in name}
binds_the_layer = pytest.mark.skipif(not MAPPING, reason="this transformers has no layer of ours for use_kernels=True")


@pytest.fixture(scope="module")
def hub_namespaces(tmp_path_factory):
    """Puts a local build in the hub repository's place. Yields the operator namespaces of its variants."""
    root = tmp_path_factory.mktemp("hub")
    variants = build_hub(root / "build", None)
    version = root / "cache/kernels--kernels-community--megablocks/refs/v1"
    version.parent.mkdir(parents=True)
    version.write_text("0" * 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_KERNELS", f"kernels-community/megablocks={root}")
        patch.setenv("KERNELS_CACHE", str(root / "cache"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        # On CUDA, transformers would also download other authors' kernels, for the norms and the rotary embedding.
        patch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: MAPPING)
        yield {json.loads((variant / "metadata.json").read_text())["id"] for variant in variants}


def load(path, device, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, use_kernels=True, device_map=device, dtype=torch.float32, **arguments
    )


def test_the_versions_that_bind_the_layer():
    """Those that docs/transformers.md gives."""
    assert bool(MAPPING) == (Version(transformers.__version__).release < (5, 25))


@binds_the_layer
@pytest.mark.parametrize("router_logits", [False, True])
def test_logits_and_gradients(device, tmp_path, hub_namespaces, router_logits):
    original, tokens = small_model("gpt_oss", device), random_tokens(device)
    original.save_pretrained(tmp_path)
    expected = logits_and_gradients(original, tokens, output_router_logits=router_logits)
    model = load(tmp_path, device).train(device.type == "cuda")  # on the CPU, transformers has no layer for training
    with runs_our_experts() as namespaces:
        actual = logits_and_gradients(model, tokens, output_router_logits=router_logits)
    assert set(namespaces) <= hub_namespaces
    assert_same_results(actual, expected, 1e-4)


@binds_the_layer
@torch.no_grad()
def test_an_mxfp4_checkpoint(device, tmp_path, hub_namespaces):
    expanded, _ = write_mxfp4_checkpoint(tmp_path, layers=1)
    model = load(tmp_path, device, config=keep_mxfp4(transformers.AutoConfig.from_pretrained(tmp_path)))
    tokens = random_tokens(device)
    with runs_our_experts() as namespaces:
        assert_rows_close(model(tokens).logits, expanded.to(device)(tokens).logits)
    assert set(namespaces) <= hub_namespaces


@torch.no_grad()
def test_transformers_own_mxfp4_block_on_the_cpu(tmp_path, hub_namespaces, monkeypatch):
    mxfp4 = importlib.import_module("transformers.integrations.mxfp4")
    if not hasattr(mxfp4, "megablocks_moe_forward"):
        pytest.skip("this transformers has no such block")
    monkeypatch.setattr(mxfp4, "_MEGABLOCKS", None)  # its two caches
    monkeypatch.setitem(hub_kernels._KERNEL_MODULE_MAPPING, "megablocks", None)
    expanded, _ = write_mxfp4_checkpoint(tmp_path, layers=1)
    dense, experts = expanded.model.layers[0].mlp, mxfp4.Mxfp4GptOssExperts(expanded.config)
    for name in ("gate_up_proj", "down_proj"):  # as its loader leaves them, which needs another repository's kernels
        weight = quantize_mxfp4(getattr(dense.experts, name).mT)
        delattr(experts, name)
        setattr(experts, name, triton_tensor(weight.blocks))
        setattr(experts, f"{name}_precision_config", types.SimpleNamespace(weight_scale=triton_tensor(weight.scales)))
        setattr(experts, f"{name}_bias", getattr(dense.experts, f"{name}_bias"))
    x = torch.randn(2, 5, HIDDEN)
    with runs_our_experts() as namespaces:
        assert_rows_close(mxfp4.Mxfp4GptOssMLP(dense.router, experts)(x)[0], dense(x)[0])
    assert set(namespaces) <= hub_namespaces
