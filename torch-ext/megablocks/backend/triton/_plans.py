"""The tiles of the grouped GEMMs, by card and product.

`scripts.check_triton` compiles every entry, and checks its shared memory and its spills. `benchmarks.triton_sweep`
times other tiles beside those of the card at hand. docs/triton.md says which cards have been timed.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .. import settings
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


_SHORT = 512  # a product with a reduction this short spends much of its time storing, which a second program hides
_THIN = 128  # a result this narrow would leave half of a wide tile empty

# For aligned operands of 16 bits. A card takes the entry of the architecture whose shared memory it has.
# "small" is for a short reduction or a thin result, and "packed" for every product that unpacks.
TILES = {
    "sm_90": {  # 227 KB
        "matmul": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "small": Tiles(128, 128, 64, 4, 3, descriptors=True),
        "activated": Tiles(128, 128, 64, 4, 3, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4, registers=128),
        "weight_grad": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "packed": Tiles(128, 128, 64, 8, 3, pieces=8, registers=128),
    },
    "sm_100": {  # 227 KB
        "matmul": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "small": Tiles(128, 128, 64, 4, 3, descriptors=True),
        "activated": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4),
        "weight_grad": Tiles(128, 256, 64, 8, 4, descriptors=True),
        "packed": Tiles(128, 128, 64, 8, 3, pieces=4),
    },
    "sm_80": {  # 163 KB
        "matmul": Tiles(128, 256, 32, 8, 4),
        "small": Tiles(128, 128, 32, 4, 4),
        "activated": Tiles(128, 128, 32, 4, 4),
        "activation_grad": Tiles(128, 128, 32, 8, 4, pieces=2),
        "weight_grad": Tiles(128, 128, 32, 4, 4),
        "packed": Tiles(128, 128, 32, 8, 4, pieces=4),
    },
    "sm_89": {  # 99 KB
        "matmul": Tiles(128, 128, 32, 4, 4),
        "small": Tiles(128, 128, 32, 4, 4),
        "activated": Tiles(128, 128, 32, 4, 4),
        "activation_grad": Tiles(128, 64, 32, 4, 4, pieces=2),
        "weight_grad": Tiles(128, 128, 32, 4, 4),
        "packed": Tiles(128, 128, 32, 8, 4, pieces=4),
    },
    "sm_120": {  # 99 KB
        "matmul": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "small": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "activated": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "activation_grad": Tiles(128, 128, 64, 8, 3, descriptors=True, pieces=4),
        "weight_grad": Tiles(128, 128, 64, 8, 3, descriptors=True),
        "packed": Tiles(128, 128, 32, 8, 4, pieces=4),
    },
    "gfx942": {  # 64 KB
        "matmul": Tiles(128, 128, 64, 4, 2),
        "small": Tiles(128, 128, 64, 4, 2),
        "activated": Tiles(128, 128, 64, 4, 2),
        "activation_grad": Tiles(128, 128, 64, 8, 2, pieces=2),
        "weight_grad": Tiles(128, 128, 64, 4, 2),
        "packed": Tiles(128, 128, 64, 8, 2, pieces=4),
    },
}
# On any card. The first two are bound by memory: an adapter's thin products, and packed weights under a few rows.
NARROW = Tiles(64, 64, 64, 4, 4)
FEW_ROWS = Tiles(16, 64, 128, 4, 3)
# Loads of single elements, and products without tensor cores, need more registers.
TF32 = Tiles(128, 128, 32, 8, 3, pieces=8)
UNALIGNED = Tiles(64, 64, 32, 4, 3, pieces=4)
WITHOUT_TENSOR_CORES = Tiles(64, 64, 16, 4, 3, pieces=4)
FLOAT64 = Tiles(32, 32, 16, 4, 2)


class Product(NamedTuple):
    """What the choice of tiles depends on."""

    kernel: str  # "matmul", "activated", "activation_grad" or "weight_grad"
    card: str
    dtype: torch.dtype
    vector: int
    precision: str
    format: str  # of the weights: "DENSE", or a packed format's name
    width: int  # of the result: its columns, or a weight gradient's shorter side
    depth: int  # of the reduction, where the host knows it
    mean_rows: int  # of a group


def choose(product: Product) -> Tiles:
    """Only FEW_ROWS depends on the batch. No tile splits a reduction, so the order of a sum is always the same."""
    if product.dtype == torch.float64:
        return FLOAT64
    if product.dtype == torch.float32:
        on_tensor_cores = product.vector > 1 and product.precision == "tf32" and product.format == "DENSE"
        return TF32 if on_tensor_cores else WITHOUT_TENSOR_CORES
    if product.vector == 1:
        return UNALIGNED
    if product.format != "DENSE":
        if product.mean_rows <= FEW_ROWS.rows and not settings.batch_invariant:
            return FEW_ROWS
    elif product.kernel in ("matmul", "weight_grad") and product.width <= NARROW.columns:
        return NARROW
    return TILES[product.card][entry(product)]


def entry(product: Product) -> str:
    """Which of a card's tiles serves a product on aligned operands of 16 bits."""
    if product.format != "DENSE":
        return "packed"
    thin = product.kernel in ("matmul", "weight_grad") and product.width <= _THIN
    return "small" if thin or (product.kernel == "matmul" and product.depth <= _SHORT) else product.kernel


class Plan(str):
    """What a kernel is compiled for, as attributes. It is a string since Triton hashes, prints and serialises it."""

    def __new__(cls, **constants: Any) -> Plan:
        plan = super().__new__(cls, repr(constants))
        vars(plan).update({name: tl.constexpr(value) for name, value in constants.items()})
        return plan


@functools.cache
def options(tiles: Tiles, dtype: torch.dtype, vector: int, precision: str, format: str) -> dict[str, Any]:
    """A launch's keywords: PLAN and the compiler's options."""
    sizes = {"rows": tiles.rows, "columns": tiles.columns, "step": tiles.step, "pieces": tiles.pieces, "vector": vector}
    element = getattr(tl, str(dtype).removeprefix("torch."))
    plan = Plan(**sizes, dtype=element, wide=wide(dtype), precision=precision, format=format)
    limit = {} if tiles.registers is None else {"maxnreg": tiles.registers}
    return {"PLAN": plan, "num_warps": tiles.warps, "num_stages": tiles.stages, **limit}


@functools.cache
def architecture(device: torch.device) -> str:
    """The entry of TILES. Triton's interpreter takes the smallest."""
    if device.type != "cuda" or torch.version.hip:
        return "gfx942"
    card = torch.cuda.get_device_properties(device)
    kilobytes = card.shared_memory_per_block_optin // 1024  # type: ignore[attr-defined]
    if kilobytes >= 227:
        return "sm_90" if card.major == 9 else "sm_100"
    if kilobytes >= 99:
        return "sm_120" if card.major >= 10 else "sm_80" if kilobytes >= 163 else "sm_89"
    return "gfx942"
