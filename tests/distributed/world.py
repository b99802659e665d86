"""Processes on loopback that start once and then run many cases: gloo on the CPU, or NCCL on one shared GPU."""

import datetime
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.checks import dirty_memory

TIMEOUTS = {"gloo": 120, "nccl": 45}  # seconds for a case
GRACE = 3  # for the other ranks, once one has failed

# The ranks are forked from one clean process that has paid for the imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"])


class World:
    def __init__(self, size, tmp_path_factory, backend="gloo"):
        self.size, self.backend, self._folders, self._ranks, self._hung = size, backend, tmp_path_factory, {}, False

    def run(self, function, *args, timeout=None, **kwargs):
        """Calls a module-level function on every rank. If one does not come back, the next call gets new processes."""
        if self._hung:
            pytest.fail("not run, since an earlier case hung", pytrace=False)
        if not self._ranks:
            self._start()
        waiting, failures, timeout = list(self._ranks), [], timeout or TIMEOUTS[self.backend]
        for pipe in waiting:
            pipe.send((function, args, kwargs))
        try:
            while waiting and (ready := wait(waiting, GRACE if failures else timeout)):
                failures += filter(None, [ready[0].recv()])
                waiting.remove(ready[0])
        except EOFError:
            failures.append("a rank died")
        if waiting:
            self.close()
            self._hung = not failures and self.backend == "nccl"  # time on a GPU is dear
            failures = failures or [f"a rank hung for {timeout} s"]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def close(self):
        for process in self._ranks.values():
            process.kill()
        for process in self._ranks.values():
            process.join(10)
        self._ranks = {}

    def _start(self):
        store = self._folders.mktemp("world") / "store"
        context = _context if self.backend == "gloo" else multiprocessing.get_context("spawn")  # CUDA cannot fork
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self._ranks[ours] = context.Process(target=_serve, args=(self.backend, rank, self.size, store, theirs))
            self._ranks[ours].daemon = True
            self._ranks[ours].start()
            theirs.close()


def rank_device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def _serve(backend, rank, size, store, pipe):
    if backend == "gloo":
        os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    else:  # NCCL lets ranks share a GPU if it takes them to be on different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")  # a daemon may have no children
        torch.cuda.set_device(0)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUTS[backend])
    dist.init_process_group(
        backend, timeout=timeout, world_size=size, rank=rank, store=dist.FileStore(str(store), size)
    )
    while True:
        (function, args, kwargs), failure = pipe.recv(), None
        torch.manual_seed(0)
        dirty_memory(rank_device())
        try:
            function(*args, **kwargs)
        except BaseException:  # pytest's own failures are no Exceptions
            failure = f"rank {rank}: {traceback.format_exc()}"
        if backend == "nccl":
            torch.cuda.synchronize()  # a rank with an unmatched collective stays here, and one with a broken GPU dies
        pipe.send(failure)
