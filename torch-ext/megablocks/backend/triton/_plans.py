"""The tiles of the grouped GEMMs, by card and product.

Nothing here depends on the number of rows, so a row has the same bits in any batch. Only sm_90's tiles have been
timed. `python -m scripts.check_triton` compiles every entry, and checks its shared memory and its spills.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ._precision import wide


class Tiles(NamedTuple):
    rows: int
    columns: int  # of the product: a gate and its up column are two
    step: int  # along the reduction
    warps: int
    stages: int
    descriptors: bool = False  # for the operands that are not gathered
    pieces: int = 1  # into which the activation's gradient cuts a tile's columns, to need fewer registers
    registers: int | None = None  # a thread's limit, so that two programs share an SM


SHORT = 512  # a reduction up to this long is a "short_matmul", which spends much of its time storing

# For aligned operands of 16 bits. A card takes the entry of the architecture whose shared memory it has.
TILES = {
    "sm_90": {  # 227 KB
        "matmul": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "short_matmul": Tiles(128, 128, 64, 4, 3, descriptors=True),
        "activated": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4, registers=128),
        "weight_grad": Tiles(128, 256, 64, 8, 4, descriptors=True),
    },
    "sm_100": {  # 227 KB
        "matmul": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "short_matmul": Tiles(128, 128, 64, 4, 3, descriptors=True),
        "activated": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4),
        "weight_grad": Tiles(128, 256, 64, 8, 4, descriptors=True),
    },
    "sm_80": {  # 163 KB
        "matmul": Tiles(128, 256, 32, 8, 4),
        "short_matmul": Tiles(128, 128, 32, 4, 4),
        "activated": Tiles(128, 256, 32, 8, 4),
        "activation_grad": Tiles(128, 128, 32, 8, 4, pieces=2),
        "weight_grad": Tiles(128, 128, 32, 4, 4),
    },
    "sm_89": {  # 99 KB
        "matmul": Tiles(128, 128, 32, 4, 4),
        "short_matmul": Tiles(128, 128, 32, 4, 4),
        "activated": Tiles(128, 128, 32, 4, 4),
        "activation_grad": Tiles(128, 64, 32, 4, 4, pieces=2),
        "weight_grad": Tiles(128, 128, 32, 4, 4),
    },
    "sm_120": {  # 99 KB
        "matmul": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "short_matmul": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "activated": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=2),
        "weight_grad": Tiles(128, 128, 64, 8, 3, descriptors=True),
    },
    "gfx942": {  # 64 KB
        "matmul": Tiles(128, 128, 64, 4, 2),
        "short_matmul": Tiles(128, 128, 64, 4, 2),
        "activated": Tiles(128, 128, 64, 4, 2),
        "activation_grad": Tiles(128, 128, 64, 8, 2, pieces=2),
        "weight_grad": Tiles(128, 128, 64, 4, 2),
    },
}
# On any card. Loads of single elements, and products without tensor cores, need more registers.
TF32 = Tiles(128, 128, 32, 8, 3, pieces=2)
UNALIGNED = Tiles(64, 64, 32, 4, 3)
WITHOUT_TENSOR_CORES = Tiles(64, 64, 16, 4, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What a kernel is compiled for, as one constant. A launch hashes it by identity, and the compiler by `repr`."""

    rows: tl.constexpr
    columns: tl.constexpr
    step: tl.constexpr
    pieces: tl.constexpr
    vector: tl.constexpr
    wide: tl.constexpr
    precision: tl.constexpr


@functools.cache
def architecture(device: torch.device) -> str:
    """The entry of TILES. Triton's interpreter takes the smallest."""
    if device.type != "cuda" or torch.version.hip:
        return "gfx942"
    card = torch.cuda.get_device_properties(device)
    kilobytes = card.shared_memory_per_block_optin // 1024
    if kilobytes >= 227:
        return "sm_90" if card.major == 9 else "sm_100"
    if kilobytes >= 99:
        return "sm_120" if card.major >= 10 else "sm_80" if kilobytes >= 163 else "sm_89"
    return "gfx942"


@functools.cache
def choose(card: str, product: str, dtype: torch.dtype, vector: int, precision: str) -> tuple[Tiles, dict[str, Any]]:
    """The tiles, and a launch's keywords: PLAN and the compiler's options."""
    if dtype.itemsize == 2:
        tiles = TILES[card][product] if vector > 1 else UNALIGNED
    else:
        tiles = TF32 if vector > 1 and precision == "tf32" else WITHOUT_TENSOR_CORES
    plan = Plan(*map(tl.constexpr, (tiles.rows, tiles.columns, tiles.step, tiles.pieces, vector, wide(dtype), precision)))
    limit = {} if tiles.registers is None else {"maxnreg": tiles.registers}
    return tiles, {"PLAN": plan, "num_warps": tiles.warps, "num_stages": tiles.stages, **limit}
