"""Which grouped GEMM takes which operands, and what a GPU gets without the compiled library."""

import functools
import pkgutil
import warnings

import pytest
import torch

from megablocks.backend import dispatch, reference
from tests.functional.experts_layer import check, make_layer, step


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


X, W = meta(5, 16), meta(3, 24, 16)
TAKEN = {
    "row-major": ((X, W), None),
    "column-major": ((X, meta(3, 16, 24).mT), None),
    "slices": ((meta(5, 32)[:, :16], meta(3, 48, 32)[:, :24, :16]), None),
    "gate and up": ((X, W, W), (10, 24)),
    "past 2^31 elements": ((meta(2**28, 16), W), None),
}
REFUSED = {
    "float32": ((X.float(), W.float()), None),
    "odd width": ((meta(5, 12), meta(3, 24, 12)), None),
    "odd result": ((X, meta(3, 20, 16)), None),
    "odd halves": ((X, W), (10, 12)),
    "odd pitch": ((meta(5, 20)[:, :16], W), None),
    "odd address": ((meta(5, 24)[:, 1:17], W), None),
    "column-major rows": ((meta(16, 8).T, W), None),
    "repeated row": ((meta(1, 16).expand(5, 16), W), None),
    "overlapping rows": ((meta(48).as_strided((5, 16), (8, 1)), W), None),
    "repeated expert": ((X, meta(1, 24, 16).expand(3, 24, 16)), None),
    "strided weights": ((X, meta(3, 24, 128)[..., ::8]), None),
    "gate and up unlike": ((X, W, meta(3, 16, 24).mT), (10, 24)),
    "no tokens": ((meta(0, 16), W), None),
    "no slots": ((X, W, W), (0, 24)),
    "rows 2 GiB apart": ((meta(5, 2**30)[:, :16], W), None),
    "64 GiB operand": ((meta(2**23, 4096), meta(3, 8, 4096)), None),
    "64 GiB result": ((meta(2**23, 16), meta(3, 4096, 16)), None),
    "64 GiB gathered result": ((X, meta(3, 4096, 16)), (2**23, 2048)),
}


@pytest.mark.parametrize("name", [*TAKEN, *REFUSED])
def test_what_the_hopper_kernel_takes(name):
    operands, activated = {**TAKEN, **REFUSED}[name]
    assert dispatch._fits_hopper(tuple(map(dispatch._layout, operands)), activated) == (name in TAKEN)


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
