"""benchmarks/parallel.py on a small shape, without its timers. It checks its own results against float32."""

import contextlib
import io
import sys
from unittest import mock

import torch.distributed as dist

from benchmarks import _breakdown, _timing, _workload, parallel


def run_untimed(*options):
    def take_turns(steps, rounds):
        return {name: float(bool(step())) for name, step in steps.items()}

    timers = dict(take_turns=take_turns, wall_time=lambda step: float(bool(step())))
    launches = mock.patch.object(_breakdown, "_launches", lambda step: [("void a::b<c>(int)", 1e-6, 2e-6)])
    untimed = mock.patch.multiple(_timing, **timers, start_counting_memory=lambda: lambda statistic: 2**20)
    on_cpu, printed = mock.patch.object(_workload, "DEVICE", "cpu"), io.StringIO()
    with untimed, launches, on_cpu, contextlib.redirect_stdout(printed):
        parallel.run(parallel.parser().parse_args(["--shapes", "133,64,32,8,2", *options]))
    return printed.getvalue()


def on_two_ranks():
    printed = run_untimed("--breakdown")
    assert all(each in printed for each in ("all_gather", "b<c>(int)")) if dist.get_rank() == 0 else not printed


def test_on_two_ranks(worlds):
    worlds[2].run(on_two_ranks)


def test_on_one_rank_with_an_estimate(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        lines = [line.replace(" ", "") for line in run_untimed().splitlines()]
    finally:
        dist.destroy_process_group()
    assert lines[-2].startswith("|8GPUs|2.00|") and lines[-1].startswith("|64GPUs|16.0|")  # rows a token
