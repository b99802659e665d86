"""A weight with a low-rank adapter, and the way from several such to the one `Adapter` of a projection."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_tensor
from ..backend.formats import PackedWeight
from ..backend.operands import Adapter
from ._accumulated import AccumulatedWeight

MAX_RANK = 1024  # of all the adapters of one projection together


@dataclasses.dataclass(frozen=True, eq=False)
class LoRAWeight:
    """Stands for `base + scale * b @ a`, which is never made. The factors are rounded to the rows' dtype in each call.

    Attributes:
        base: [E, out, in]: a tensor, a packed weight, an `AccumulatedWeight`, or a `LoRAWeight` for several adapters.
        a: [E, r, in], of any float dtype and with any strides.
        b: [E, out, r], likewise.
    """

    base: Any
    a: Tensor
    b: Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        base = split_adapters(self.base)[0]
        base = base.weight if isinstance(base, AccumulatedWeight) else base
        if not isinstance(base, PackedWeight):
            check_tensor("base", base, shape=("E", "out", "in"), dtypes=COMPUTE_DTYPES)
        (experts, outputs, inputs), device = base.shape, base.device
        check_tensor("a", self.a, shape=(experts, "r", inputs), dtypes=COMPUTE_DTYPES, device=device)
        check_tensor("b", self.b, shape=(experts, outputs, self.a.shape[1]), dtypes=COMPUTE_DTYPES, device=device)
        if not 0 < self.a.shape[1] <= MAX_RANK:
            raise ValueError(f"a: expected a rank of 1 to {MAX_RANK}, got shape {list(self.a.shape)}")
        if not isinstance(self.scale, (int, float)) or not -math.inf < self.scale < math.inf:
            raise ValueError(f"scale: expected a finite number, got {self.scale!r}")


def split_adapters(weight: Any) -> tuple[Any, list[LoRAWeight]]:
    """The innermost base, and the adapters around it."""
    adapters = []
    while isinstance(weight, LoRAWeight):
        adapters.append(weight)
        weight = weight.base
    return weight, adapters


def join_adapters(name: str, parts: Sequence[Sequence[LoRAWeight]], dtype: torch.dtype) -> Adapter | None:
    """From those of each part of a projection. They lie side by side along r, and are zero at the other part's rows."""
    a_factors, b_factors = [], []
    for index, adapters in enumerate(parts):
        for each in adapters:
            a, b = each.a, _dense(each.b, dtype)
            if each.scale != 1:  # in the wider dtype, or a half-precision factor would cost float32 rows their accuracy
                a = a.to(torch.promote_types(a.dtype, dtype)) * each.scale
            before, after = index * b.shape[1], (len(parts) - 1 - index) * b.shape[1]
            a_factors.append(_dense(a, dtype))
            b_factors.append(b if len(parts) == 1 else F.pad(b, (0, 0, before, after)))
    if not a_factors:
        return None
    a, b = (a_factors[0], b_factors[0]) if len(a_factors) == 1 else (torch.cat(a_factors, 1), torch.cat(b_factors, 2))
    if a.shape[1] > MAX_RANK:
        raise ValueError(f"{name}: expected adapters whose ranks sum to {MAX_RANK} at most, got {a.shape[1]}")
    spare = -a.shape[1] % 8
    return Adapter(F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))) if spare else Adapter(a, b)


def _dense(factor: Tensor, dtype: torch.dtype) -> Tensor:
    return factor.to(dtype, memory_format=torch.contiguous_format).contiguous()  # one copy at most
