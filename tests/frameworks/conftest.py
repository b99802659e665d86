import pytest

from tests.distributed.conftest import worlds  # noqa: F401


@pytest.fixture
def rank(device, monkeypatch):
    """A process group of one rank."""
    from benchmarks.frameworks import one_rank

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with one_rank(device):
        yield
