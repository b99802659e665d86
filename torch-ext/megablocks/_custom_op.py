"""`torch.library.custom_op`, without its costs on the host.

Torch's own imports the compiler on an operator's first call, which takes seconds, and goes from the dispatcher to
Python twice on every call. Here an eager call on plain tensors goes there once. Any other call, such as a tracer's,
takes torch's own way through autograd. Where torch's would drop a tangent in silence, ours raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch._C._dynamo import eval_frame
from torch._library.autograd import Info, make_autograd_impl

from ._ops import add_op_namespace_prefix, ops
from ._transforms import blame_subclass, eager_apply, refuse_tangents, refuse_transforms

_Function = Callable[..., Any]

_LIBRARY = torch.library.Library(add_op_namespace_prefix("").removesuffix("::"), "FRAGMENT")
_NEVER_COMPILE = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
_DEVICE_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA, torch.DispatchKey.MPS)


class Operator(Protocol):
    """An overload in `torch.ops`, with two methods as `torch.library.custom_op` gives them."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def register_fake(self, fake: _Function) -> _Function: ...

    def register_autograd(self, backward: _Function, *, setup_context: _Function | None = None) -> None: ...


def custom_op(
    qualified_name: str, *, mutates_args: Sequence[str], schema: str | None = None, tags: Sequence[torch.Tag] = ()
) -> Callable[[_Function], Operator]:
    """Makes an operator of a function, annotated or with a `schema`, that has no default or keyword-only parameters.

    Its results must alias neither its arguments nor each other. Only `torch.library.opcheck` checks that.
    """
    return lambda function: _Definition(qualified_name, mutates_args, schema, tags, function).operator


def without_autograd(operator: Any) -> _Function:
    """A compiled operator that never needs a gradient, past torch's Python wrapper and its autograd fallback."""
    _LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    return operator._op


def on_meta(operator: Any, function: _Function) -> None:
    _LIBRARY.impl(operator, function, "Meta")


def refuse_vmap(name: str) -> None:
    """For an operator that torch cannot run once for each sample: one that writes to a tensor, or has lists of them."""

    def refuse(*args: Any) -> NoReturn:
        raise NotImplementedError(f"megablocks cannot run {name} under vmap. Call it once for each sample.")

    _LIBRARY.impl(name, refuse, "FuncTorchBatched")


class _Definition:
    def __init__(
        self,
        qualified_name: str,
        mutates_args: Sequence[str],
        schema: str | None,
        tags: Sequence[torch.Tag],
        function: _Function,
    ) -> None:
        name = qualified_name.partition("::")[2]
        schema = name + (schema or torch.library.infer_schema(function, mutates_args=mutates_args))
        if "=" in schema or "*" in schema:
            raise TypeError(f"expected an operator without default or keyword-only parameters, got {schema}")
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.operator = getattr(ops, name).default
        self.operator.register_fake = self.register_fake
        self.operator.register_autograd = self.register_autograd

        self.name, self.function = name, function
        self.fake: _Function = lambda *args: None  # enough for an operator that returns nothing
        self.written = [i for i, each in enumerate(self.operator._schema.arguments) if each.name in mutates_args]
        self.formula = Info(self.refuse_backward, None)
        self.through_torch = make_autograd_impl(self.operator, self.formula)
        self.record: _Function | None = None
        values = (*self.operator._schema.arguments, *self.operator._schema.returns)
        self.has_lists = any(torch._library.utils.is_tensorlist_like_type(value.type) for value in values)

        _LIBRARY.impl(name, self.device_kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self.autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(qualified_name, lambda *args: self.fake(*args), lib=_LIBRARY)
        if self.operator._schema.is_mutable or self.has_lists:
            refuse_vmap(name)

    def register_fake(self, fake: _Function) -> _Function:
        self.fake = fake
        return fake

    def register_autograd(self, backward: _Function, *, setup_context: _Function | None = None) -> None:
        self.formula._backward_fn, self.formula._setup_context_fn = backward, setup_context

        def forward(ctx: Any, *args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                output = self.device_kernel(*args)
                if setup_context:
                    setup_context(ctx=ctx, inputs=args, output=output)
            return output

        if not self.has_lists:  # an autograd Function does not look into lists of tensors
            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function: Any = type(self.operator._opname, (torch.autograd.Function,), methods)
            self.record = eager_apply(function)

    def refuse_backward(self, ctx: Any, *grads: Any) -> NoReturn:
        what = "a second derivative" if self.name.endswith("_backward") else "its gradient"
        raise RuntimeError(f"megablocks has no autograd formula for {self.name}, so it cannot give {what}")

    def device_kernel(self, *args: Any) -> Any:
        if self.written:  # or autograd would not notice that a tensor it saved has changed
            torch.autograd.graph.increment_version([args[index] for index in self.written])
        return self.function(*args)

    def autograd_kernel(self, keys: torch.DispatchKeySet, *args: Any) -> Any:
        refuse_tangents(self.name, args)
        recording = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if _only_device_remains(keys.raw_repr()):
            if not recording:
                with torch._C._AutoDispatchBelowAutograd():
                    return self.device_kernel(*args)
            if self.record:
                return self.record(*args)
        if recording:
            refuse_transforms(self.name)
        try:
            return self.through_torch(keys, *args)
        except (NotImplementedError, TypeError) as error:
            blame_subclass(self.name, error, args)
            raise


# Code that torch.compile has given up on still calls operators, and what they run is not to be traced.
for _kernel in (_Definition.device_kernel, _Definition.autograd_kernel):
    eval_frame.set_code_exec_strategy(_kernel.__code__, _NEVER_COMPILE)


@functools.cache
def _only_device_remains(raw_keys: int) -> bool:
    """Whether no tensor subclass, mode or transform waits below autograd for this call."""
    keys = torch.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    for skipped in (torch.DispatchKey.ADInplaceOrView, torch.DispatchKey.BackendSelect):
        keys = keys.remove(skipped)
    return keys.highestPriorityTypeId() in _DEVICE_KEYS
