"""Gives our operators' formulas to `torch.utils.flop_counter`, once something else has imported it.

That module imports Triton, which `import megablocks` must not. A counter copies the formulas when it is made, so an
operator's first call would be too late.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def register_flops(operator: Any, formula: Callable[..., int]) -> None:
    """`formula` gets the arguments of the overload `operator`, and returns two FLOP for each multiply-add."""
    _waiting.append((operator.overloadpacket, lambda *args, out_val=None: formula(*args)))
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


def _hand_over(counter: ModuleType) -> None:
    while _waiting:
        operator, formula = _waiting.pop()
        counter.register_flop_formula(operator, get_raw=True)(formula)


class _AfterImport:
    """Lets the other finders find the counter's module, and runs `_hand_over` after its code."""

    searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _COUNTER or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def execute_and_hand_over(module: ModuleType) -> None:
            execute(module)
            _hand_over(module)

        spec.loader.exec_module = execute_and_hand_over
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
