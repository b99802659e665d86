"""Our `grouped_gemm` and `stk` under the names of the packages whose interfaces they have."""

from __future__ import annotations

import sys

from .. import grouped_gemm, stk

__all__ = ["register"]


def register() -> None:
    """Makes `import grouped_gemm` and `import stk`, with their submodules, give ours. Call it before any such import.

    It holds for this process, even where those packages are installed. Calling it again changes nothing.
    """
    aliases = {
        alias + name.removeprefix(package.__name__): module
        for alias, package in {"grouped_gemm": grouped_gemm, "stk": stk}.items()
        for name, module in sys.modules.copy().items()
        if f"{name}.".startswith(f"{package.__name__}.")
    }
    for alias, module in aliases.items():
        if sys.modules.get(alias, module) is not module:
            raise ImportError(
                f"register() must come before the first `import {alias}`, which gave {sys.modules[alias]}"
            )
    sys.modules.update(aliases)
