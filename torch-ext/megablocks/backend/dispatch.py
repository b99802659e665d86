"""The one place that chooses an implementation.

An operation is a module name. `reference/NAME.py` always exists; `cuda/NAME.py`, `triton/NAME.py` and
`metal/NAME.py` may, and then have the same functions.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

from .._ops import ops

# Process-wide, not thread-local: autograd runs backward on threads of its own.
_forced: str | None = None


@contextlib.contextmanager
def force(backend: str) -> Iterator[None]:
    """For tests and benchmarks: use `backend` wherever it has the operation."""
    global _forced
    previous, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = previous


def implementation(operation: str, device: torch.device) -> ModuleType:
    """The module that runs `operation` for tensors on `device`."""
    return _choose(operation, device, _forced)


def runs_cuda(gpu: int) -> bool:
    """Whether the compiled kernels are the ones in use on the CUDA device of this index."""
    return _forced in (None, "cuda") and _best_on_gpu(gpu) == "cuda"


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def has_compiled_library() -> bool:
    return hasattr(ops, "cuda_library")


def why_not_cuda(device: torch.device) -> str | None:
    """What keeps the compiled library from running on this GPU, with the remedy. None if it runs."""
    if torch.version.hip is not None:
        return "It is for NVIDIA GPUs alone."
    if not has_compiled_library():
        return "On an NVIDIA GPU from Ampere on, install megablocks again with nvcc on PATH."
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "It needs Ampere or later."
    # One small launch, unseen by whatever traces the caller. Only the driver knows which code it can load.
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        offsets = torch.empty(1, dtype=torch.int32, device=device)
        try:
            ops.cuda_send_offsets([0], offsets)
        except RuntimeError as error:
            return (
                f"The driver refused it ({error}). Update the driver, or install megablocks again with an nvcc that "
                "knows this GPU and is no newer than the CUDA version that nvidia-smi shows."
            )
    return None


@functools.cache
def _choose(operation: str, device: torch.device, forced: str | None) -> ModuleType:
    for backend in (forced, *_candidates(device)):
        name = f"{__package__}.{backend}.{operation}"
        if backend is not None and importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise LookupError(f"no backend has the operation {operation!r}")


@functools.cache
def _candidates(device: torch.device) -> tuple[str, ...]:
    """The backends that can run on `device`, best first."""
    if device.type == "mps":
        return ("metal", "reference")
    if device.type != "cuda":
        return ("reference",)
    if (reason := why_not_cuda(device)) is None:
        return ("cuda", "triton", "reference")
    _warn_once(reason)
    return ("triton", "reference")


@functools.cache
def _best_on_gpu(index: int) -> str:
    return _candidates(torch.device("cuda", index))[0]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        "megablocks has no compiled CUDA library for this GPU, so it runs its slower Triton and PyTorch "
        f"code. {reason}",
        stacklevel=2,
    )
