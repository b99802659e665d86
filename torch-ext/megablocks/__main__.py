"""`python -m megablocks`: the versions, the device, and the implementation that each operation would use."""

from __future__ import annotations

import pkgutil
import platform
from collections.abc import Iterator
from types import ModuleType

import torch

from ._version import __version__
from .backend import dispatch, reference

_BACKEND_NAMES = {"cuda": "CUDA", "triton": "Triton", "metal": "Metal", "reference": "PyTorch"}


def _default_device() -> tuple[torch.device, str]:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        return torch.device("cuda"), f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
    if torch.backends.mps.is_available():
        return torch.device("mps"), "Apple GPU"
    return torch.device("cpu"), "CPU"


def _library(device: torch.device) -> str:
    if not dispatch.has_compiled_library():
        return "not compiled"
    reason = dispatch.why_not_cuda(device) if device.type == "cuda" else None
    return f"cannot run on this GPU. {reason}" if reason else "loaded"


def _implementations(device: torch.device) -> Iterator[tuple[str, ModuleType]]:
    for module in pkgutil.iter_modules(reference.__path__):
        if module.name == "grouped_gemm":  # the one choice that depends on the operands
            for label, dtype in (("16-bit", torch.bfloat16), ("float32", torch.float32)):
                yield f"grouped_gemm, {label}", dispatch.grouped_gemm(torch.empty(8, 8, dtype=dtype, device=device))
        elif not module.name.startswith("_"):
            yield module.name, dispatch.implementation(module.name, device)


def main() -> None:
    device, description = _default_device()
    lines = {
        "megablocks": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA library": _library(device),
        "device": description,
        "": "",
        **{name: _BACKEND_NAMES[module.__name__.split(".")[-2]] for name, module in _implementations(device)},
    }
    for label, value in lines.items():
        print(f"{label:24}{value}".rstrip())


if __name__ == "__main__":
    main()
