"""Another build of the package, to measure beside this one in the same process."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import megablocks

SUFFIX = ", baseline"  # of a contender's name


def add_option(parser: argparse.ArgumentParser) -> None:
    text = "also run our contenders on the package in this folder, which needs an operator namespace of its own"
    parser.add_argument("--baseline", type=load, metavar="PATH", help=text)


def packages(baseline: ModuleType | None) -> dict[str, ModuleType]:
    """The builds to measure, each under the suffix of its contenders' names."""
    return {"": megablocks} if baseline is None else {"": megablocks, SUFFIX: baseline}


def load(folder: str) -> ModuleType:
    path = Path(folder, "__init__.py")
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"expected the folder of a package, but there is no {path}")
    spec = importlib.util.spec_from_file_location("megablocks_baseline", path)
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    compiled = hasattr(package._ops.ops, "cuda_library")
    print(f"baseline: {folder}, {'with' if compiled else 'WITHOUT'} its compiled library")
    return package
