"""The two settings of the whole process. The compiled library keeps a copy, so that no call has to pass them."""

from __future__ import annotations

from .._checks import check_int
from .._ops import ops
from .dispatch import has_compiled_library

batch_invariant = False
sm_limit: int | None = None


def set_batch_invariant(enabled: bool) -> bool:
    """On a GPU, gives a token's result the same bits alone, in any batch, and with or without autograd.

    It covers `moe_experts`, `grouped_experts`, `route` and the layers, and makes small batches slower. It is off
    at first. Returns the setting before.
    """
    global batch_invariant
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled: expected True or False, got {enabled!r}")
    previous, batch_invariant = batch_invariant, enabled
    _tell_library()
    return previous


def set_sm_limit(sms: int | None) -> int | None:
    """Keeps the persistent expert kernels to `sms` SMs, 2 or more, so that communication can run beside them.

    Results do not change. None, the setting at first, lifts the limit. Returns the setting before.
    """
    global sm_limit
    if sms is not None:
        check_int("sms", sms, 2, 2**31 - 1)
    previous, sm_limit = sm_limit, sms
    _tell_library()
    return previous


def _tell_library() -> None:
    if has_compiled_library():
        ops.cuda_configure(sm_limit, batch_invariant)
