import pytest

from tests.distributed.world import World


@pytest.fixture(scope="package")
def worlds(tmp_path_factory):
    """By size, and those on the GPU by ("nccl", size). Each starts when it is first used.

    They end with the directory's tests, since an idle rank keeps polling: one thread for each group that it has made.
    """
    worlds = {size: World(size, tmp_path_factory) for size in (2, 4)}
    worlds.update({("nccl", size): World(size, tmp_path_factory, "nccl") for size in (2, 4)})
    yield worlds
    for world in worlds.values():
        world.close()


@pytest.fixture(params=[2, 4])
def world(request, worlds):
    return worlds[request.param]


def _on_gpu(size):
    return pytest.param(("nccl", size), marks=pytest.mark.gpu, id=f"nccl{size}")


@pytest.fixture(params=[2, 4, _on_gpu(2), _on_gpu(4)])
def any_world(request, worlds):
    return worlds[request.param]


@pytest.fixture(params=[2, _on_gpu(2)])
def any_pair(request, worlds):
    return worlds[request.param]
