"""Compiles the CUDA sources of build.toml into one shared library. Needs nvcc, and no torch.

Run as a script, it builds in place. An object is compiled again only when its command or the content of a file
that it includes has changed, so setup.py, `make lib` and `make hub` share one set of objects.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "torch-ext" / "megablocks"
OBJECTS = Path("build/objects")  # relative to ROOT, as are all paths in commands
LIBRARY_NAME = "libmegablocks.so"
NAMESPACE = "_megablocks"

_FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xptxas=-v", "-Xfatbin=-compress-all")
_FIRST_FOR_BLACKWELL = (12, 8)

Version = tuple[int, int]


@dataclass(frozen=True)
class Unit:
    """One source file with its flags, for one release of nvcc. Its object and the compiler's log lie under OBJECTS."""

    source: str
    flags: tuple[str, ...]
    cuda: Version

    def output(self, suffix: str) -> Path:
        variant = _digest(str(self.cuda), *self.flags, os.environ.get("NVCC_APPEND_FLAGS", ""))[:8]
        return OBJECTS / f"{self.source}.{variant}{suffix}"


def manifest() -> dict[str, Any]:
    return tomllib.loads((ROOT / "build.toml").read_text())


def find_nvcc() -> str | None:
    """The nvcc of CUDA_HOME, or else of PATH. None when it is missing or too old, or MEGABLOCKS_NO_CUDA is 1."""
    if os.environ.get("MEGABLOCKS_NO_CUDA") == "1" or sys.platform != "linux":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = (home and shutil.which("nvcc", path=os.path.join(home, "bin"))) or shutil.which("nvcc")
    oldest = manifest()["general"]["cuda"]["minver"]
    if nvcc is None or cuda_version(nvcc) < _version(oldest):
        print(f"No nvcc {oldest} or later: megablocks will run its Triton and PyTorch code.", file=sys.stderr)
        return None
    return nvcc


def cuda_version(nvcc: str) -> Version:
    return _version(_run(nvcc, "--version").partition("release")[2])


def performance_losses(log: str) -> list[str]:
    """ptxas reports serialised wgmma and an ignored setmaxnreg as "info", and not as warnings."""
    return re.findall(r".*(?:Potential Performance Loss|instructions are serialized).*", log)


def copy_shaders(package: Path) -> None:
    """Metal compiles shaders from their text at run time, so the text ships inside the package."""
    directory = package / "backend" / "metal" / "shaders"
    directory.mkdir(parents=True, exist_ok=True)
    for table in manifest()["kernel"].values():
        if table["language"] == "cpp-metal":
            for source in table["src"]:
                shutil.copy(ROOT / source, directory)


def units(cuda: Version, namespace: str = NAMESPACE, kernels: Sequence[str] = ()) -> Iterator[Unit]:
    """What to compile: the registration, and the named `[kernel.*]` tables (by default all CUDA ones)."""
    tables = manifest()
    yield from _units(cuda, tables["torch"], [f"-DTORCH_EXTENSION_NAME={namespace}"])
    for name in kernels or tables["kernel"]:
        table = tables["kernel"][name]
        if table["language"] == "cpp-cuda":
            yield from _units(cuda, table, [*table.get("cuda-flags", ()), *_gencode(cuda, table["cuda-capabilities"])])


def compile_units(nvcc: str, wanted: Iterable[Unit]) -> list[Path]:
    """The objects, up to date. A loss of performance is printed on every build, also where the object is kept."""
    compiler = _run(nvcc, "--version")
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        objects = list(pool.map(lambda unit: _compile(nvcc, compiler, unit), wanted))
    for target in objects:
        for loss in performance_losses((ROOT / target).with_suffix(".log").read_text()):
            print(loss, file=sys.stderr)
    return objects


def build_library(nvcc: str, directory: Path, namespace: str = NAMESPACE, kernels: Sequence[str] = ()) -> Path:
    """Writes the library into `directory`, with its operators in `torch.ops.<namespace>`."""
    objects = compile_units(nvcc, units(cuda_version(nvcc), namespace, kernels))

    # The library must name libtorch.so as a dependency to see torch's symbols. An empty one does for linking.
    stub = OBJECTS / "libtorch.so"
    _run(nvcc, "-shared", "-cudart=none", "-x", "c++", os.devnull, "-Xlinker=-soname,libtorch.so", "-o", stub)
    library = directory.resolve() / LIBRARY_NAME
    library.parent.mkdir(parents=True, exist_ok=True)
    linker = "-Xlinker=--no-as-needed,-ltorch,--as-needed,--exclude-libs,ALL"
    _run(nvcc, "-shared", "--no-device-link", "-cudart=static", *objects, f"-L{OBJECTS}", linker, "-o", library)
    return library


def _units(cuda: Version, table: dict[str, Any], flags: Sequence[str]) -> Iterator[Unit]:
    includes = [f"-I{directory}" for directory in table["include"]]
    for source in table["src"]:
        if source.endswith((".cu", ".cpp")):
            yield Unit(source, (*_FLAGS, *includes, *flags), cuda)


def _gencode(cuda: Version, capabilities: Sequence[str]) -> Iterator[str]:
    """Machine code for each capability that this nvcc knows, and PTX for "+PTX".

    MEGABLOCKS_CUDA_ARCH="8.0 9.0" keeps those alone, in each table that has one of them.
    """
    known = [each for each in capabilities if _version(each) < (10, 0) or cuda >= _FIRST_FOR_BLACKWELL]
    only = tuple(os.environ.get("MEGABLOCKS_CUDA_ARCH", "").split())
    for capability in [each for each in known if each.startswith(only)] or known:
        number = capability.removesuffix("+PTX").replace(".", "")
        ptx = f",compute_{number}" if capability.endswith("+PTX") else ""
        yield f"-gencode=arch=compute_{number},code=[sm_{number}{ptx}]"


def _compile(nvcc: str, compiler: str, unit: Unit) -> Path:
    target, rule, stamp = unit.output(".o"), unit.output(".d"), ROOT / unit.output(".stamp")
    if stamp.exists() and stamp.read_text() == _fingerprint(compiler, rule):
        return target
    print(f"nvcc {unit.source}", flush=True)
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    log = _run(nvcc, *unit.flags, "-MD", "-MF", rule, "-c", unit.source, "-o", target)
    (ROOT / unit.output(".log")).write_text(log)
    if "warning" in log:
        print(log, file=sys.stderr)
    stamp.write_text(_fingerprint(compiler, rule))
    return target


def _fingerprint(compiler: str, rule: Path) -> str:
    """Covers the compiler's version and our own files in a make rule, which are its relative paths."""
    words = (ROOT / rule).read_text().split()
    sources = [ROOT / word for word in words if word.startswith(("csrc/", "torch-ext/"))]
    return _digest(compiler, *(source.read_text() if source.exists() else "" for source in sources))


def _version(text: str) -> Version:
    major, minor = re.findall(r"(\d+)\.(\d+)", text)[0]
    return int(major), int(minor)


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))}\n{result.stdout}")
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="build only these [kernel.*] tables of build.toml")
    kernels = parser.parse_args().kernels
    if kernels and "routing" not in kernels:
        kernels.append("routing")  # dispatch.py launches one of its kernels to learn whether the library runs
    nvcc = find_nvcc()
    if nvcc is not None:
        print(build_library(nvcc, PACKAGE, kernels=kernels).relative_to(ROOT))


if __name__ == "__main__":
    main()
