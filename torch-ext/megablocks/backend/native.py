"""The passes of composed.py as one compiled call each, by binding/experts.cpp. They take packed arguments.

The first result of each says whether it ran. It declines whatever its kernels cannot take, and bad input too.
"""

from __future__ import annotations

from torch import Tensor

from .._custom_op import on_meta, without_autograd
from .._ops import ops
from . import dispatch
from .operands import Kept, Layer, Routing, RowMap, pack

if hasattr(ops, "cuda_forward"):
    forward = without_autograd(ops.cuda_forward.default)
    infer = without_autograd(ops.cuda_infer.default)  # `forward`'s result or None, from its usual arguments alone
    down_backward = without_autograd(ops.cuda_down_backward.default)
    up_backward = without_autograd(ops.cuda_up_backward.default)
    # One meta tensor among unchecked operands sends the call there.
    on_meta(ops.cuda_forward.default, lambda *_: (False, None, None, *Kept(), *RowMap()))
    on_meta(ops.cuda_infer.default, lambda *_: None)


def serves(x: Tensor) -> bool:
    return x.is_cuda and dispatch.runs_cuda(x.get_device())


def choose(x: Tensor, routing: Routing, layer: Layer, *, major: int, training: bool, batch_invariant: bool) -> str:
    """The kernels that `forward` runs on a GPU of compute capability `major`: "stream", "dense", "packed", "fp8",
    "expanded", or "none: " and the reason. The tensors may be meta tensors.
    """
    return ops.cuda_choose(x, *routing, *pack(*layer), major, training, batch_invariant)
