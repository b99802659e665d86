"""A dense weight with its FP8 casts, for training. The casts are one flat uint8 tensor of three sections:

    E4M3 codes [E, out, in] | the same codes as [E, in, out] | float32 scales [E, ceil(out / 128), ceil(in / 128)]

Each section is padded to a multiple of 16 bytes. A scale is its block's largest magnitude over 448.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._checks import COMPUTE_DTYPES, check_tensor
from .formats import PackedWeight
from .fp8 import FP8Weight
from .reference._scaled import FP8_BLOCK


@dataclasses.dataclass(frozen=True, eq=False)
class CastWeight(PackedWeight):
    """What `quantize_fp8(weight, trainable=True)` gives. FP8 products read the casts, and all others the weight.

    Attributes:
        values: the weight itself, [E, out, in], which gets the gradient.
        scales: its casts.
    """

    values: Tensor
    scales: Tensor
    format: ClassVar[int] = 4

    def __post_init__(self) -> None:
        check_tensor("weight", self.values, shape=("E", "out", "in"), dtypes=COMPUTE_DTYPES)
        check_tensor("casts", self.scales, shape=(cast_bytes(self.shape),), dtypes=(torch.uint8,), device=self.device)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def is_current(self) -> bool:
        """False once the weight has changed, or any optimizer has stepped. Other writes through `.data` go unseen."""
        return is_current(self.scales)

    def dequantize(self, expert: int) -> Tensor:
        codes, _, scales = sections(self.scales, self.shape)
        return FP8Weight(codes, scales).dequantize(expert)

    def to(self, device: torch.device | str | int) -> Any:
        moved = super().to(device)
        moved.scales.__dict__.update(self.scales.__dict__)
        return moved


def master(weight: Any) -> Any:
    """The dense weight of a `CastWeight`. Anything else passes."""
    return weight.values if isinstance(weight, CastWeight) else weight


def cast_bytes(shape: Sequence[int]) -> int:
    return sum(_padded(math.prod(each) * dtype.itemsize) for each, dtype in _sections(shape))


def sections(casts: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Views of the codes, the transposed codes and the scales."""
    views, start = [], 0
    for each, dtype in _sections(shape):
        size = math.prod(each) * dtype.itemsize
        views.append(casts[start : start + size].view(dtype).view(each))
        start += _padded(size)
    return views


def _sections(shape: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    (experts, outputs, inputs), code = shape, torch.float8_e4m3fn
    blocks = (experts, (outputs + FP8_BLOCK - 1) // FP8_BLOCK, (inputs + FP8_BLOCK - 1) // FP8_BLOCK)
    return [((experts, outputs, inputs), code), ((experts, inputs, outputs), code), (blocks, torch.float32)]


def _padded(size: int) -> int:
    return (size + 15) // 16 * 16


# The weight's state is noted on the tensor of casts, since that is all that an operator in a compiled graph is given.


def watch(casts: Tensor, weight: Tensor) -> None:
    owner = _owner(weight)
    if not owner.is_inference():  # those have no version
        casts.cast_from = owner, owner.untyped_storage(), owner._version, _steps()[0]  # type: ignore[attr-defined]


def is_current(casts: Tensor | None) -> bool:
    if (noted := getattr(casts, "cast_from", None)) is None:
        return True
    owner, storage, version, steps = noted
    return owner._version == version and _steps()[0] == steps and owner.untyped_storage() is storage


def is_cast_of(casts: Tensor, weight: Tensor) -> bool:
    """Whether they are known to be current, and of this weight or of another view of its tensor."""
    return getattr(casts, "cast_from", [None])[0] is _owner(weight) and is_current(casts)


def _owner(weight: Tensor) -> Tensor:
    return weight if weight._base is None else weight._base


@functools.cache
def _steps() -> list[int]:
    """Counts the steps of all optimizers, from the first cast on.

    Fused ones change a parameter and leave its version as it was. Under FSDP or with float32 copies, an optimizer does
    not even hold the tensor that it changes in the end.
    """
    count = [0]

    def after_step(*_: Any) -> None:
        count[0] += 1

    register_optimizer_step_post_hook(after_step)
    return count


def check_current(casts: Sequence[Tensor | None]) -> None:
    """For those of (gate, up, down)."""
    for name, each in zip(("w_gate", "w_up", "w_down"), casts):
        if not is_current(each):
            raise ValueError(
                f"{name}: expected a cast of the weight as it is now, got one from before a change to it or a step of "
                "an optimizer. Call quantize_fp8(weight, trainable=True) again."
            )
