"""Makes each public function a `torch.ops` operator of the same name and arguments.

The checks are inside the operator, so they also guard calls from a compiled graph or straight through `torch.ops`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._aliasing import repeats_elements
from .._custom_op import refuse_vmap
from .._flops import register_flops
from .._ops import add_op_namespace_prefix, ops
from .._transforms import blame_subclass, refuse_tangents
from ..backend import dispatch

Function = TypeVar("Function", bound=Callable[..., Any])


def backend(tensor: Tensor) -> Any:
    """The module with the functions of backend/reference/gpt_oss.py for `tensor`'s device."""
    return dispatch.implementation("gpt_oss", tensor.device)


def writes(*outputs: str, flops: Callable[..., int] | None = None) -> Callable[[Function], Function]:
    """For a function that writes into these arguments, and returns the first of them or None.

    Its body sees tensors on one device, which is the current one, and contiguous outputs. `flops` gets the same
    arguments.
    """

    def register(function: Function) -> Function:
        name, parameters = function.__name__, list(inspect.signature(function).parameters)
        tensors = {key: index for index, key in enumerate(parameters) if function.__annotations__[key] == "Tensor"}
        written = {key: tensors[key] for key in outputs}
        schema, result = torch.library.infer_schema(function, mutates_args=outputs).split(" -> ")

        qualified = add_op_namespace_prefix(name)
        torch.library.define(qualified, f"{schema} -> ()")  # torch.compile refuses a result that aliases an argument
        torch.library.impl(qualified, "default", lambda *arguments: _run(function, tensors, written, arguments))
        torch.library.register_fake(qualified, lambda *arguments: _check_placement(tensors, written, arguments))
        operator, returned, position = getattr(ops, name).default, result == "Tensor", written[outputs[0]]
        refuse_vmap(name)
        if flops is not None:
            register_flops(operator, flops)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Tensor | None:
            values = (*args, *kwargs.values()) if kwargs else args
            refuse_tangents(name, values)
            try:
                operator(*args, **kwargs)
            except (RuntimeError, TypeError) as error:
                blame_subclass(name, error, values)
                raise
            if not returned:
                return None
            return args[position] if position < len(args) else kwargs[outputs[0]]

        return cast(Function, call)

    return register


def _run(function: Callable[..., Any], tensors: dict[str, int], written: dict[str, int], given: Sequence[Any]) -> None:
    _check_placement(tensors, written, given)
    arguments, outputs = list(given), [given[index] for index in written.values()]
    with torch.no_grad(), torch.cuda.device_of(outputs[0]):
        for index in written.values():
            arguments[index] = given[index].contiguous()
        function(*arguments)
        for index in written.values():
            if arguments[index] is not given[index]:
                given[index].copy_(arguments[index])
    torch.autograd.graph.increment_version(outputs)  # so that a backward that saved their old contents fails aloud


def _check_placement(tensors: dict[str, int], written: dict[str, int], arguments: Sequence[Any]) -> None:
    for name, index in tensors.items():
        tensor = arguments[index]
        if tensor is None:  # the one wrong type that the dispatcher lets through
            raise RuntimeError(f"{name}: expected a tensor, got None")
        if tensor.device != arguments[0].device:
            raise RuntimeError(f"{name}: expected a tensor on {arguments[0].device}, got one on {tensor.device}")
    for name, index in written.items():
        output = arguments[index]
        if output.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name}: expected a tensor outside autograd, got one that requires a gradient")
        if repeats_elements(output):
            raise RuntimeError(f"{name}: expected memory of its own for each element, got strides {output.stride()}")
