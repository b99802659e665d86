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
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from .._ops import ops

_Layout = tuple[torch.dtype, int, Sequence[int], Sequence[int]]  # dtype, address modulo 16, shape, strides
_HOPPER_SPAN = 8 * (2**32 - 1)  # elements: the Hopper GEMM numbers the 16-byte vectors of a matrix in 32 bits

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
    return _choose(operation, device, _forced, None)


def grouped_gemm(*operands: Tensor, activated: tuple[int, int] | None = None) -> ModuleType:
    """The grouped GEMM for these matrices: Hopper's where it can take them all, and the results that follow.

    `activated` is (rows, features) of an activated product, which its operands do not show.
    """
    device = operands[0].device
    fits = device.type == "cuda" and is_hopper(device) and _fits_hopper(tuple(map(_layout, operands)), activated)
    return _choose("grouped_gemm", device, _forced, None if fits else "cuda")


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


def _layout(operand: Tensor) -> _Layout:
    return operand.dtype, operand.data_ptr() % 16, operand.shape, operand.stride()


@functools.lru_cache(maxsize=1024)
def _fits_hopper(layouts: tuple[_Layout, ...], activated: tuple[int, int] | None) -> bool:
    if not all(_fits_tma(*layout) for layout in layouts):
        return False
    rows, features = activated or (max((shape[0] for _, _, shape, _ in layouts if len(shape) == 2), default=1), 0)
    weights = [(shape, strides) for _, _, shape, strides in layouts if len(shape) == 3]
    alike = len({strides[2] == 1 for _, strides in weights}) < 2  # gate and up
    widest_result = sum(max(shape[1:]) for shape, _ in weights)
    return alike and rows > 0 and features % 8 == 0 and rows * widest_result < _HOPPER_SPAN


def _fits_tma(dtype: torch.dtype, misalignment: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """16-bit, and made of whole, aligned 16-byte vectors. Only weights may be column-major."""
    if dtype not in (torch.bfloat16, torch.float16) or misalignment or 0 in shape:
        return False
    *outer, (_, pitch), (length, step) = axes = list(zip(shape, strides))
    if outer and step != 1:
        (length, step), (_, pitch) = axes[1:]
    counts = (*shape[1:], strides[0], pitch)
    whole = step == 1 and length <= pitch < 2**30 and all(count > 0 and count % 8 == 0 for count in counts)
    return whole and all(size * stride < _HOPPER_SPAN for size, stride in axes)


@functools.cache
def _choose(operation: str, device: torch.device, forced: str | None, excluded: str | None) -> ModuleType:
    for backend in (forced, *_candidates(device)):
        name = f"{__package__}.{backend}.{operation}"
        if backend not in (None, excluded) and importlib.util.find_spec(name):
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
