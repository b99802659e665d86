"""`import grouped_gemm` and `import stk` after `aliases.register()`."""

import importlib
import sys
import types

import pytest

import megablocks
from megablocks.integrations.aliases import register


def aliases():
    return [name for name in sys.modules if name.split(".")[0] in ("grouped_gemm", "stk")]


@pytest.fixture(autouse=True)
def unregistered():
    before = {name: sys.modules.pop(name) for name in aliases()}
    yield
    for name in aliases():
        del sys.modules[name]
    sys.modules.update(before)


@pytest.mark.parametrize(
    "name",
    [
        "grouped_gemm",
        "grouped_gemm.ops",
        "grouped_gemm.backend",
        "stk",
        "stk.ops",
        "stk.random",
        "stk.backend.autocast",
    ],
)
def test_an_import_gives_our_module(name):
    register()
    register()
    module = importlib.import_module(name)
    assert module is importlib.import_module(f"megablocks.{name}") and module.__name__ == f"megablocks.{name}"


def test_the_import_statements_of_clients():
    register()
    import grouped_gemm.ops as ops
    from stk import Matrix

    assert ops.permute is megablocks.gg_ops.permute and Matrix is megablocks.stk.Matrix


def test_a_package_that_is_already_imported_is_not_replaced():
    sys.modules["stk"] = types.ModuleType("stk")
    with pytest.raises(ImportError, match="before the first `import stk`"):
        register()
    assert aliases() == ["stk"]
