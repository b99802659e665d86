"""What `set_precision` leaves on an experts module, and how a call reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...functional._reused_casts import ReusedCasts, hides_changes


def mark(module: Any, precision: str | None, reuse_casts: bool) -> None:
    module.megablocks_precision, module.megablocks_casts = precision, ReusedCasts() if reuse_casts else None


def in_precision(module: Any, weights: Sequence[Any]) -> tuple[Sequence[Any], str | None]:
    """The weights and the `precision` to call `moe_experts` with."""
    precision = getattr(module, "megablocks_precision", None)
    if precision is None or module.megablocks_casts is None or hides_changes(module):
        return weights, precision
    return module.megablocks_casts(weights), precision
