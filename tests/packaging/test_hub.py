"""The tree that `make hub` writes, loaded by both versions of `kernels`."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts.build_hub import build_hub
from scripts.build_library import ROOT, cuda_version, find_nvcc, units

kernels = pytest.importorskip("kernels")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """It has the compiled variant when `make lib` has left its objects: compiling them here would take minutes."""
    root, nvcc = tmp_path_factory.mktemp("hub"), find_nvcc()
    (root / "build/objects").mkdir(parents=True)  # as in a checkout
    compiled = nvcc and all((ROOT / unit.output(".stamp")).exists() for unit in units(cuda_version(nvcc)))
    build_hub(root / "build", nvcc if compiled else None)
    return root


@pytest.fixture
def download(repository, tmp_path):
    """As the Hub's cache holds it: each file is a link to a blob that is named by its hash."""
    snapshot, blobs = tmp_path / "snapshots" / ("0" * 40), tmp_path / "blobs"
    blobs.mkdir()
    for file in repository.glob("build/torch-*/**/*"):
        if file.is_file() and file.suffix != ".pyc":
            content, link = file.read_bytes(), snapshot / file.relative_to(repository)
            blob = blobs / hashlib.sha256(content).hexdigest()
            blob.write_bytes(content)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


def check_loading(repository, version, environment):
    environment = {
        **environment,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "torch-ext"), environment.get("PYTHONPATH", "")]),
        "LOCAL_KERNELS": f"kernels-community/megablocks={repository}",
        "KERNELS_CACHE": str(repository / "cache"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # a load leaves bytecode in the tree, which must not spoil its digest
    }
    command = [sys.executable, Path(__file__).with_name("load_from_hub.py"), repository, version]
    variant = subprocess.check_output(command, cwd=repository, env=environment, text=True).strip()
    assert ("-cu" in variant) == (torch.version.cuda is not None)


def test_the_installed_kernels_loads_a_download(download):
    check_loading(download, kernels.__version__, os.environ)


def test_kernels_0_19_loads_it(repository, newer_kernels):
    check_loading(repository, "0.19.", newer_kernels)


def test_each_variant_has_its_own_id_and_the_shaders(repository):
    variants = list(repository.glob("build/torch-*"))
    assert {"torch-cpu", "torch-cuda", "torch-metal"} <= {variant.name for variant in variants}
    assert len({json.loads((variant / "metadata.json").read_text())["id"] for variant in variants}) == len(variants)
    shaders = {path.name for path in (ROOT / "csrc/metal").iterdir()}
    for variant in variants:
        assert {path.name for path in (variant / "backend/metal/shaders").iterdir()} == shaders
