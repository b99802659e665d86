"""build.toml, flake.nix, the binding's view of torch's ABI, and the build scripts."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megablocks._ops import ops
from megablocks.backend import dispatch
from scripts import build_library, check_spills
from scripts.build_library import PACKAGE, ROOT, manifest, units


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"needs {program}")


def gencode(cuda):
    found = [unit for unit in units(cuda) if unit.source.endswith(".cu")]
    return {unit.source: [flag for flag in unit.flags if flag.startswith("-gencode")] for unit in found}


def sources_on_disk():
    found = [*(ROOT / "csrc").rglob("*"), *(ROOT / "torch-ext").glob("*.cpp"), *(ROOT / "torch-ext/binding").iterdir()]
    return sorted(path.relative_to(ROOT).as_posix() for path in found if path.is_file())


def test_build_toml_lists_every_source_once():
    tables = [manifest()["torch"], *(table for name, table in manifest()["kernel"].items() if name != "cpu")]
    assert sorted(source for table in tables for source in table["src"]) == sources_on_disk()


def test_the_wheel_compiles_what_build_toml_lists():
    compiled = sorted(unit.source for unit in units((13, 0)))
    assert compiled == [source for source in sources_on_disk() if source.endswith((".cu", ".cpp"))]


@pytest.mark.parametrize(
    ("cuda", "only", "blackwell"), [((12, 6), "", False), ((12, 8), "", True), ((13, 0), "8.0 9.0", False)]
)
def test_hopper_code_is_sm_90a_and_the_rest_runs_from_sm_80_on(monkeypatch, cuda, only, blackwell):
    monkeypatch.setenv("MEGABLOCKS_CUDA_ARCH", only)
    hopper = ["-gencode=arch=compute_90a,code=[sm_90a]"]
    portable = ["-gencode=arch=compute_80,code=[sm_80]", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
    if blackwell:
        portable += ["-gencode=arch=compute_100,code=[sm_100]", "-gencode=arch=compute_120,code=[sm_120]"]
    for source, flags in gencode(cuda).items():
        assert flags == (hopper if source.startswith(("csrc/grouped_gemm/", "csrc/packed/", "csrc/fp8/")) else portable)


def test_the_hubs_builder_can_build_every_backend():
    """It needs a table with sources for each. Its one CUDA 12 is 12.6, and version 1 is another implementation."""
    general, tables = manifest()["general"], manifest()["kernel"].values()
    assert {table["language"] for table in tables if table["src"]} == {f"cpp-{name}" for name in general["backends"]}
    assert general["cuda"]["minver"] == "12.6" and general["version"] > 1


@needs("g++")
def test_the_hubs_cpu_variant_needs_no_cuda_and_reports_no_library(tmp_path):
    sources = {*manifest()["kernel"]["cpu"]["src"], *manifest()["torch"]["src"]}
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-Itorch-ext", "-DTORCH_EXTENSION_NAME=_cpu_variant"]
    command += [f"-L{Path(torch.__file__).parent / 'lib'}", "-Wl,--no-as-needed", "-ltorch", "-o", tmp_path / "cpu.so"]
    subprocess.run([*command, *(source for source in sources if source.endswith(".cpp"))], cwd=ROOT, check=True)
    torch.ops.load_library(tmp_path / "cpu.so")
    assert not hasattr(torch.ops._cpu_variant, "cuda_library")


def test_the_docs_name_the_versions_that_make_compat_tests():
    makefile, docs = (ROOT / "Makefile").read_text(), (ROOT / "docs/install.md").read_text()
    pins = [dict(re.findall(r"(\w+)==(\S+)", line)) for line in re.findall(r"^PACKAGES_.*", makefile, re.MULTILINE)]
    assert [list(end) for end in pins] == [["torch", "transformers", "peft", "kernels"]] * 2
    for name in pins[0]:
        assert f"| {name} | {pins[0][name]} | {pins[1][name]} |" in docs
    nvcc = manifest()["general"]["cuda"]["minver"]
    assert f"OLDEST_CUDA := {nvcc}\n" in makefile and f"| nvcc | {nvcc} |" in docs


def test_every_exported_name_exists_in_a_fresh_process():
    command = [sys.executable, Path(__file__).with_name("exported_names.py"), "megablocks", "gpt_oss_metal_kernels"]
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    assert subprocess.check_output(command, env=environment, text=True) == "[]\n"


def test_the_hubs_parser_accepts_build_toml(newer_kernels):
    program = "import sys, kernels._rust as rust; print(len(rust.Build.open(sys.argv[1]).general.backends))"
    command = [sys.executable, "-W", "error", "-c", program, str(ROOT)]
    result = subprocess.run(command, env=newer_kernels, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("3\n", "")


@needs("nix-instantiate")
def test_the_flake_hands_this_folder_to_the_builder(tmp_path):
    expression = """{ root }: let flake = import (/. + root + "/flake.nix"); in {
        url = flake.inputs.kernel-builder.url;
        call = flake.outputs {
            self = "self";
            kernel-builder.lib.genKernelFlakeOutputs = { self, path }: [ self (toString path) ];
        };
    }"""
    command = ["nix-instantiate", "--store", "dummy://", "--eval", "--strict", "--json", "--argstr", "root", str(ROOT)]
    output = subprocess.check_output([*command, "--expr", expression], cwd=tmp_path)
    assert json.loads(output) == {"url": "github:huggingface/kernels", "call": ["self", str(ROOT)]}


def test_the_package_keeps_the_hubs_rules():
    """Python 3.9 syntax, relative imports, and nothing from `_ops` that the builder's own version lacks."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), str(path), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert all(alias.name.split(".")[0] != "megablocks" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level or node.module.split(".")[0] != "megablocks", path
                if node.module == "_ops":
                    assert {alias.name for alias in node.names} <= {"ops", "add_op_namespace_prefix"}, path
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert "_megablocks::" not in node.value, path


@needs("g++")
def test_our_prototypes_are_torchs():
    """The compiler refuses a second declaration that differs. Each name must also be one of torch 2.10."""
    include = Path(torch.__file__).parent / "include"
    header = ROOT / "torch-ext/binding/torch_abi.h"
    theirs = ["g++", "-std=c++17", "-xc++", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000", f"-I{include}"]
    theirs += ["-include", "torch/csrc/stable/c/shim.h"]
    subprocess.run([*theirs, "-fsyntax-only", "-w", header], check=True)
    declared = subprocess.check_output([*theirs, "-E", os.devnull], text=True)
    names = re.findall(r"\b(?:aoti_)?torch_\w+(?=\()", header.read_text())
    assert names and not set(names) - set(re.findall(r"\w+", declared))


@pytest.mark.skipif(not dispatch.has_compiled_library(), reason="needs the compiled library")
def test_the_library_has_every_operator_that_python_calls():
    called = {name for path in PACKAGE.rglob("*.py") for name in re.findall(r"\bops\.(cuda_\w+)", path.read_text())}
    assert called and not [name for name in called if not hasattr(ops, name)]


@pytest.mark.gpu
def test_the_binding_refuses_mixed_devices():
    with pytest.raises(ValueError, match="one CUDA device"):
        ops.cuda_histogram(torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int32, device="cuda"))


@needs("nvcc")
def test_an_object_is_compiled_again_only_when_its_input_changes(tmp_path, monkeypatch, capsys):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/a.cpp").write_text('#include "a.h"\n')
    (tmp_path / "build.toml").write_text('[torch]\ninclude = ["csrc"]\nsrc = ["csrc/a.cpp"]\n[kernel]\n')
    monkeypatch.setattr(build_library, "ROOT", tmp_path)
    for header, compiles in (("int a;", True), ("int a;", False), ("int b;", True)):
        (tmp_path / "csrc/a.h").write_text(header)
        assert build_library.build_library("nvcc", tmp_path).exists()
        assert ("nvcc csrc/a.cpp" in capsys.readouterr().out) == compiles


def test_a_loss_of_performance_is_printed_by_every_build(tmp_path, monkeypatch, capsys):
    loss = "ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    monkeypatch.setattr(build_library, "ROOT", tmp_path)
    monkeypatch.setattr(build_library, "_run", lambda *command: f"ptxas info    : 0 bytes gmem\n{loss}\n")
    monkeypatch.setattr(build_library, "_fingerprint", lambda compiler, rule: "unchanged")
    for progress in ("nvcc csrc/a.cu\n", ""):
        build_library.compile_units("nvcc", [build_library.Unit("csrc/a.cu", (), (12, 8))])
        assert capsys.readouterr() == (progress, f"{loss}\n")


def test_each_release_of_nvcc_has_its_own_objects():
    assert not {unit.output(".o") for unit in units((12, 8))} & {unit.output(".o") for unit in units((13, 0))}


@pytest.mark.skipif(sys.platform != "linux", reason="the library is built on Linux alone")
@pytest.mark.parametrize(("release", "usable"), [(None, False), ("12.5", False), ("12.6", True), ("12.10", True)])
def test_a_missing_or_old_nvcc_is_passed_over(tmp_path, monkeypatch, release, usable):
    nvcc = tmp_path / "nvcc"
    if release:
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "absent"))
    monkeypatch.delenv("MEGABLOCKS_NO_CUDA", raising=False)
    assert build_library.find_nvcc() == (str(nvcc) if usable else None)


def test_the_spill_check_reads_ptxas():
    report = (
        "ptxas info    : Function properties for gemm\n"
        "    8 bytes stack frame, {} bytes spill stores, 0 bytes spill loads\n"
    )
    serialised = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    found = [len(list(check_spills.faults(log))) for log in (report.format(0), report.format(40), serialised)]
    assert found == [0, 1, 1]
    entry = "ptxas info    : Compiling entry function 'gemm' for 'sm_{}'\n" + report
    (fault,) = check_spills.faults(entry.format(100, 24) + entry.format(90, 40) + entry.format(120, 24))
    assert "40 bytes spill" in fault


def test_a_divergent_main_loop_is_found():
    stage = "R2UR UR16, R8\nHGMMA R24, gdesc[UR16]\n{}\nHGMMA R24, gdesc[UR16], gsb0\nR2UR UR4, R2\n"
    sass = f"Function : good\n{stage.format('UIADD3 UR16') * 2}Function : bad\n{stage.format('R2UR UR16, R9')}"
    assert [fault.split(":")[0] for fault in check_spills.divergent_loops(sass)] == ["bad"]
