"""Every name of every `__all__`. Ask in a new process: any import of a submodule adds that name to its package."""

import importlib
import pkgutil
import sys


def missing_names(package):
    """Checks what importing `package` has loaded, before anything else is imported, and then its other modules."""
    prefix = f"{package.__name__}."
    missing = [
        name for key, module in list(sys.modules.items()) if f"{key}.".startswith(prefix) for name in _of(module)
    ]
    for found in pkgutil.walk_packages(package.__path__, prefix):
        if ".backend.triton." not in found.name and not found.name.endswith((".libmegablocks", ".torchtitan")):
            missing += _of(importlib.import_module(found.name))
    return missing


def _of(module):
    return [f"{module.__name__}.{name}" for name in getattr(module, "__all__", ()) if not hasattr(module, name)]


if __name__ == "__main__":
    print([name for package in sys.argv[1:] for name in missing_names(importlib.import_module(package))])
