"""Finds the shaders, has Metal compile each file on its first use, and launches their kernels."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import torch

SIMD_WIDTH = 32

_HERE = Path(__file__).parent  # not resolved: in a hub download each file is a link into one flat folder


def source(name: str) -> str:
    """The text of a shader file with our headers written out: Metal compiles a string, and has no include path."""
    packaged = _HERE / "shaders"  # the builds copy csrc/metal here
    folder = packaged if packaged.is_dir() else _HERE.parents[3] / "csrc" / "metal"
    included = set()

    def expand(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = (folder / file).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)"', lambda include: expand(include[1]), text, flags=re.MULTILINE)

    return expand(f"{name}.metal")


@functools.cache
def kernel(file: str, name: str) -> Any:
    return getattr(library(file), name)


@functools.cache
def library(file: str) -> Any:
    return torch.mps.compile_shader(source(file))


def launch(file: str, name: str, groups: tuple[int, int, int], simds: int, *arguments: object) -> None:
    """Runs whole threadgroups of `simds` SIMD groups.

    An argument's position is its buffer index. An int arrives as a long, a float as a float, and a list of ints as a
    struct of longs.
    """
    group_size = simds * SIMD_WIDTH
    kernel(file, name)(*arguments, threads=(groups[0] * group_size, *groups[1:]), group_size=(group_size, 1, 1))
