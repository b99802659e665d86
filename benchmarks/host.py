"""The host's time to issue a training step, over that of a dense SwiGLU MLP of three `nn.Linear`s.

The step is so small that the GPU keeps up, so the time is all Python's, torch's and the driver's. "ours" is
`moe_experts`, "ours-layer" adds a router, and "dmoe" is a whole `dMoE` with its balancing loss. "dmoe-attached" has
that loss attached, and "dmoe-all" also DeepSeek-V3's router in float32, the other two losses and a mask.

    python -m benchmarks.host
"""

from __future__ import annotations

import argparse
from types import ModuleType
from typing import Any

import torch

from . import _baseline, _timing
from ._contenders import dense_mlp, dmoe_attached, dmoe_with_everything
from ._workload import Shape, Workload
from .training import exit_if_wrong, prepare, print_rows

SHAPE = Shape(512, 256, 256, 16, 4)
CONTENDERS = ("ours", "ours-layer", "dmoe")
CALLS = 20  # in a row. Their launches fit the driver's queue, so the host would not wait even for a slow GPU
PROFILED_CALLS = 5
COLUMNS = [
    ("host µs", "host_seconds", 1e6),
    ("over dense", "over_dense", 1),
    ("launches", "launches", 1),
    ("held MiB", "held_bytes", 2**-20),
    ("peak MiB", "peak_bytes", 2**-20),
    ("out error %", "output_error", 100),
    ("grad error %", "gradient_error", 100),
]


def measure(work: Workload, baseline: ModuleType | None, rounds: int) -> dict[str, dict[str, Any]]:
    steps, results = prepare(work, CONTENDERS, baseline)
    for name, build in (("dmoe-attached", dmoe_attached), ("dmoe-all", dmoe_with_everything), ("dense", dense_mlp)):
        steps[name], results[name] = build(work).step, {}
    times = _timing.host_times(steps, rounds=rounds, calls=CALLS)
    for name, seconds in times.items():  # the profiler comes last, since it slows launches
        launches = len(_timing.launches(steps[name], PROFILED_CALLS)) / PROFILED_CALLS
        results[name].update(host_seconds=seconds, over_dense=seconds / times["dense"], launches=launches)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=28)
    _baseline.add_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    _timing.print_environment()
    results = measure(Workload(SHAPE, "router"), arguments.baseline, arguments.rounds)
    print_rows(f"(T, H, F, E, K) = {tuple(SHAPE)}", list(results.items()), COLUMNS)
    exit_if_wrong([{"name": tuple(SHAPE), "contenders": results}])


if __name__ == "__main__":
    main()
