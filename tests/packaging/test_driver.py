"""A compiled library that the driver cannot run."""

import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from megablocks import __main__ as report
from megablocks.backend import dispatch

REFUSALS = [
    "cuCtxGetCurrent: CUDA driver version is insufficient for CUDA runtime version",
    "loading a kernel: the provided PTX was compiled with an unsupported toolchain.",
    "loading a kernel: no kernel image is available for execution on the device",
]


@pytest.fixture
def refusals(monkeypatch):
    """Mocks two Blackwell GPUs and a library. Launches on the GPUs in the returned dict raise its messages."""
    messages, empty = {}, torch.empty

    def launch(values, offsets):
        if offsets.gpu in messages:
            raise RuntimeError(messages[offsets.gpu])

    def allocate(*sizes, device, **options):
        tensor = empty(*sizes, **options)
        tensor.gpu = device.index or 0
        return tensor

    monkeypatch.setattr(dispatch, "ops", SimpleNamespace(cuda_library=None, cuda_send_offsets=launch))
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (10, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("has_compiled_library", "_choose", "_candidates", "_best_on_gpu", "_warn_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
    return messages


def choices():
    """The backend of `combine` on each GPU, whether the one-call path is on there, and the warnings."""
    pytest.importorskip("triton")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        modules = [dispatch.implementation("combine", torch.device("cuda", gpu)) for gpu in range(2)]
        compiled = [dispatch.runs_cuda(gpu) for gpu in range(2)]
    ours = [str(warning.message) for warning in caught if "megablocks" in str(warning.message)]
    return [module.__name__.split(".")[-2] for module in modules], compiled, ours


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_library_gives_triton_and_one_warning(refusals, message):
    refusals.update({0: message, 1: message})
    backends, compiled, (warning,) = choices()
    assert (backends, compiled) == (["triton", "triton"], [False, False])
    assert message in warning and "Update the driver" in warning


def test_each_gpu_is_asked(refusals):
    refusals[1] = REFUSALS[1]
    assert choices()[:2] == (["cuda", "triton"], [True, False])


def test_a_library_that_runs_gives_no_warning(refusals):
    assert choices() == (["cuda", "cuda"], [True, True], [])


@pytest.mark.parametrize("refused", [False, True])
def test_the_report_says_so(refusals, monkeypatch, capsys, refused):
    if refused:
        refusals[0] = REFUSALS[0]
    monkeypatch.setattr(report, "_default_device", lambda: (torch.device("cuda"), "a mock"))
    monkeypatch.setattr(report, "_implementations", lambda device: [])
    monkeypatch.setattr(report, "_choices", lambda major: [("experts", f"chosen for {major}")])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    report.main()
    lines = capsys.readouterr().out.splitlines()
    line, experts = (line for line in lines if line.startswith(("CUDA library", "experts")))
    assert ("composed" if refused else "chosen for 10") in experts
    assert line.endswith("loaded") != refused
    assert ("cannot run" in line and REFUSALS[0] in line) == refused


def test_rocm_is_not_told_to_find_nvcc(refusals, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert dispatch.why_not_cuda(torch.device("cuda")) == "It is for NVIDIA GPUs alone."


def asks_in_passing(x):
    assert dispatch.why_not_cuda(x.device) is None
    return x.sin()


@pytest.mark.gpu
@pytest.mark.skipif(not dispatch.has_compiled_library(), reason="needs the compiled library")
def test_the_first_call_may_be_traced_transformed_or_captured():
    x = torch.randn((), device="cuda")
    assert [node.name for node in make_fx(asks_in_passing)(x).graph.nodes if node.op == "call_function"] == ["sin"]
    torch.testing.assert_close(torch.func.grad(asks_in_passing)(x), x.cos())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = asks_in_passing(x)
    graph.replay()
    torch.testing.assert_close(y, x.sin())
