"""Whether a client has put code of its own into a layer, which the fused pass would skip."""

from __future__ import annotations

from torch import nn

from ..functional._activations import runs_class_forward
from . import mlp
from ._expert_weights import ExpertWeights

_OUR_FORWARDS = (mlp.MLP.forward, mlp.SparseMLP.forward, mlp.GroupedMLP.forward)
_OUR_MODULES = f"{__package__}."


def can_fuse(module: nn.Module) -> bool:
    """Whether calling `module` would run one of our own forward passes and nothing else."""
    return isinstance(module, ExpertWeights) and type(module).forward in _OUR_FORWARDS and runs_class_forward(module)


def overrides_any(module: nn.Module, methods: tuple[str, ...]) -> bool:
    for method in methods:
        function = getattr(type(module), method)
        borrows_our_name = hasattr(function, "__wrapped__")
        if method in module.__dict__ or borrows_our_name or not function.__module__.startswith(_OUR_MODULES):
            return True
    return False
