"""Forward-mode derivatives, `torch.func`, tracers and tensor subclasses: noticing them, and refusing them clearly.

torch has no public way to ask about any of these, so the private names that answer are all in this file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _get_dispatch_mode,
    _is_tracing,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

_FAKE, _PROXY = _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))


def is_transformed() -> bool:
    """Whether forward mode or a `torch.func` transform is on. A path around the operators must then stand back."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_eager(tensors: Sequence[object]) -> bool:
    """Whether these are plain tensors or None, and nothing traces, transforms or watches what is done to them."""
    if is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or _are_functorch_transforms_active():
        return False
    return forward_ad._current_level < 0 and _PLAIN.issuperset(map(type, tensors))


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for arguments that are `is_eager`, without torch's search for transforms in each of them."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def needs_gradient(tensors: Sequence[object]) -> bool:
    """For eager code, where it is several times as quick as a loop."""
    return torch.is_grad_enabled() and _any_requires_grad(*tensors)


def refuse_tangents(name: str, *values: object) -> None:
    """Raises if a tensor among `values`, or in a list among them, has a tangent: torch would take ours for zero."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in _tensors(values)):
        raise NotImplementedError(
            f"megablocks has no forward-mode derivative, and {name} got a tensor with a tangent "
            "(from torch.func.jvp, jacfwd or make_dual). Detach it, or use backward or torch.autograd.grad."
        )


def refuse_transforms(name: str, *values: object) -> None:
    """For the caller of a `torch.autograd.Function`. Ours take their context in `forward`, which `torch.func` forbids.

    The form that it allows costs every call a binding of the signature, in Python.
    """
    if not is_dynamo_compiling() and is_transformed():
        refuse_tangents(name, *values)
        if _are_functorch_transforms_active():
            raise NotImplementedError(
                f"megablocks cannot record a gradient of {name} under a torch.func transform. "
                "Use backward or torch.autograd.grad, outside the transform."
            )


def blame_subclass(name: str, error: Exception, *values: object) -> None:
    """For an operator that was found not to be implemented. Raises if a subclass among `values` intercepted it."""
    for tensor in _tensors(values):
        intercepts = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if intercepts and not isinstance(tensor, (FakeTensor, FunctionalTensor)):
            raise TypeError(
                f"megablocks expected plain tensors for {name}, got a {type(tensor).__name__}, which cannot run it. "
                "Pass the tensor that it stands for, such as its to_local() or its dequantize()."
            ) from error


def current_trace() -> object | None:
    """What is running the code on stand-ins for tensors, or None in a real call. Not for code that Dynamo traces."""
    if _are_functorch_transforms_active():
        return torch.func
    return _get_dispatch_mode(_FAKE) or _get_dispatch_mode(_PROXY)


def has_fakes(*values: object) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in _tensors(values))


def _tensors(values: object) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (list, tuple)):
        for value in values:
            yield from _tensors(value)


def function_result(tensor: Tensor) -> Tensor:
    """What an `autograd.Function` that a compiler traces should return.

    torch 2.11 gives a zero gradient, in silence, to a result that an in-place operation or an idle `to` has returned.
    """
    return tensor.clone() if is_compiling() else tensor
