"""`python -m megablocks`: the versions, the device, and the implementation that each operation would use."""

from __future__ import annotations

import pkgutil
import platform
from collections.abc import Iterator

import torch

from ._version import __version__
from .backend import dispatch, native, reference
from .backend.activation import Activation, Function, Gate
from .backend.formats import Weight
from .backend.mxfp4 import MXFP4Weight
from .backend.operands import Layer, Projection, Routing

_BACKEND_NAMES = {"cuda": "CUDA", "triton": "Triton", "metal": "Metal", "reference": "PyTorch"}
_COMPOSED = "composed of the operations below"
_KERNEL_NAMES = {
    "stream": "CUDA, streaming",
    "dense": "CUDA, Hopper GEMM",
    "packed": "CUDA, Hopper GEMM that unpacks",
    "fp8": "CUDA, Hopper GEMM in FP8",
    "expanded": "CUDA, Hopper GEMM on expanded weights",
    "none": _COMPOSED,
}
_CALLS = (  # its name, whether the weights are packed, the precision, the tokens, and whether it trains
    ("bfloat16 training", False, None, 8192, True),
    ("bfloat16 prefill", False, None, 8192, False),
    ("bfloat16 decoding", False, None, 1, False),
    ("FP8 training", False, "fp8", 16384, True),
    ("MXFP4 prefill", True, None, 8192, False),
    ("MXFP4 decoding", True, None, 1, False),
)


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


def _implementations(device: torch.device) -> Iterator[tuple[str, str]]:
    for module in pkgutil.iter_modules(reference.__path__):
        if not module.name.startswith("_"):
            name = _BACKEND_NAMES[dispatch.implementation(module.name, device).__name__.split(".")[-2]]
            if (module.name, name) == ("grouped_gemm", "CUDA"):
                name = "CUDA for 16 bits, else Triton" if dispatch.is_hopper(device) else "Triton"
            yield module.name, name


def _expert_kernels(device: torch.device) -> Iterator[tuple[str, str]]:
    if device.type == "cuda" and dispatch.runs_cuda(torch.cuda.current_device()):
        yield from _choices(torch.cuda.get_device_capability()[0])
    else:
        yield "experts", _COMPOSED


def _choices(major: int) -> Iterator[tuple[str, str]]:
    """What the chooser says of a layer with 64 experts, 8 of them for each token, at this compute capability."""

    def weight(outputs: int, packed: bool) -> Weight:
        blocks = torch.empty(64, outputs, 32, 16, dtype=torch.uint8, device="meta")
        dense = blocks.new_empty(64, outputs, 1024, dtype=torch.bfloat16)
        return MXFP4Weight(blocks, blocks.new_empty(blocks.shape[:3])) if packed else dense

    swiglu = Activation(Function.SILU, Gate.CONCATENATED)
    for name, packed, precision, tokens, training in _CALLS:
        x = torch.empty(tokens, 1024, dtype=torch.bfloat16, device="meta")
        routing = Routing(x.new_empty(tokens, 8, dtype=torch.int64), x.new_empty(tokens, 8))
        layer = Layer(Projection(weight(2048, packed)), Projection(weight(1024, packed)), swiglu, precision == "fp8")
        kernels = native.choose(x, routing, layer, major=major, training=training, batch_invariant=False)
        yield name, _KERNEL_NAMES[kernels.partition(":")[0]]


def main() -> None:
    device, description = _default_device()
    lines = {
        "megablocks": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA library": _library(device),
        "device": description,
    }
    for section in (lines.items(), _expert_kernels(device), _implementations(device)):
        print(*(f"{label:24}{value}" for label, value in section), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
