"""What runs when the Hopper GEMM declines, and what a GPU gets without the compiled library."""

import functools
import importlib
import inspect
import pkgutil
import warnings

import pytest
import torch

from megablocks.backend import dispatch, reference
from tests.functional.experts_layer import check, make_layer, step

# What reference modules share with other code, and nobody asks a backend for.
HELPERS = {"score", "top_indices", "weigh", "new_row_map", "count_blocks", "message_bytes", "places_of_copies"}


@pytest.mark.parametrize("backend", ["cuda", "triton", "metal"])
def test_a_backend_has_every_function_of_its_operations(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    package = importlib.import_module(f"megablocks.backend.{backend}")
    for operation in (module.name for module in pkgutil.iter_modules(package.__path__) if module.name[0] != "_"):
        ours, contract = (importlib.import_module(f"{each.__name__}.{operation}") for each in (package, reference))
        for name, function in inspect.getmembers(contract, inspect.isfunction):
            if function.__module__ == contract.__name__ and name[0] != "_" and name not in HELPERS:
                assert hasattr(ours, name), f"{ours.__name__} lacks {name}"


@pytest.mark.gpu
@pytest.mark.parametrize("gate", ["concatenated", "interleaved"])
def test_halves_that_are_not_whole_vectors(gate):
    check(make_layer("cuda", features=100, gate=gate, dtype=torch.float16), whole_experts=True)


@pytest.fixture
def without_library(monkeypatch):
    monkeypatch.setattr(dispatch, "has_compiled_library", lambda: False)
    for name in ("_choose", "_candidates", "_best_on_gpu", "_warn_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))


def test_gpus_without_the_library_warn_once_and_get_triton(without_library):
    pytest.importorskip("triton")
    operations = [module.name for module in pkgutil.iter_modules(reference.__path__) if module.name[0] != "_"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = {
            name: dispatch.implementation(name, torch.device("cuda", index)).__name__.split(".")[-2]
            for name in operations
            for index in range(2)
        }
    assert sum("no compiled CUDA library" in str(warning.message) for warning in caught) == 1
    assert "cuda" not in chosen.values()
    assert {chosen[name] for name in ("grouped_gemm", "group_sums", "combine")} == {"triton"}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:megablocks has no compiled")
def test_a_step_without_the_library_never_waits_for_the_gpu(without_library):
    """A loop over experts would have to read their sizes."""
    layer = make_layer("cuda", tokens=48, features=40, experts=3, dtype=torch.float16, biased=True)
    check(layer, whole_experts=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
