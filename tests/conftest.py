"""Where a test runs: the fixtures `device` and `kernel_device`, and the markers that skip without a GPU."""

import importlib.util
import os

import hypothesis
import pytest
import torch
import torch.distributed as dist

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    if importlib.util.find_spec("triton"):
        from tests.interpreter import speed_up

        speed_up()

from megablocks.backend import dispatch  # noqa: E402
from tests.checks import dirty_memory  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    hopper = HAS_GPU and dispatch.is_hopper(torch.device("cuda"))
    for item in items:
        if item.get_closest_marker("hopper") or item.get_closest_marker("large"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("hopper") and not hopper:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def seeded_and_dirty(request):
    torch.manual_seed(0)
    dirty_memory("cuda" if request.node.get_closest_marker("gpu") else "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device, with the implementation that a user gets there."""
    return torch.device(request.param)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("triton", marks=[pytest.mark.gpu] if HAS_GPU else []),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def kernel_device(request):
    """As `device`, and once more with Triton forced: on the GPU, or else in its interpreter.

    The interpreter is slow and computes bfloat16 wrongly: see `checks.skip_interpreted`.
    """
    if request.param != "triton":
        yield torch.device(request.param)
        return
    pytest.importorskip("triton")
    with dispatch.force("triton"):
        yield torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(scope="module")
def mesh():
    """This process as the one rank of a group."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()
