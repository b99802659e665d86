"""A training step of a whole expert-parallel `dMoE`, over that of the plain layer with all experts on each GPU.

    python -m benchmarks.parallel                            # a group of one rank, and an estimate for 8 and 64
    torchrun --nproc-per-node 8 -m benchmarks.parallel       # measured

Every rank has the same T tokens, so that its results can be checked against one float32 step. The estimate adds two
terms, with no overlap: a mean rank's step, measured with a local copy in place of each collective, and the bytes that
would leave it over an assumed bandwidth. It leaves out latency, and that the busiest rank sets the pace.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import re
import tempfile
from typing import Any

import torch
import torch.distributed as dist

import megablocks
from megablocks.layers import moe, mpu

from . import _breakdown, _contenders, _timing
from ._contenders import Contender
from ._mirror import mirrored_ranks
from ._workload import SHAPES, Workload
from .training import examine, exit_if_wrong, parse_shape, print_rows

NODE = 8  # GPUs
COLUMNS = [
    ("ms", "seconds", 1e3),
    ("over plain", "over_plain", 1),
    ("held MiB", "held_bytes", 2**-20),
    ("held over plain", "held_over_plain", 1),
    ("peak MiB", "peak_bytes", 2**-20),
    ("out error %", "output_error", 100),
    ("grad error %", "gradient_error", 100),
]
ESTIMATE_COLUMNS = [
    ("rows a token", "rows", 1),
    ("MiB leaving", "leaving_bytes", 2**-20),
    ("local ms", "local_seconds", 1e3),
    ("traffic ms (assumed)", "traffic_seconds", 1e3),
    ("step ms (estimate)", "seconds", 1e3),
    ("over plain", "over_plain", 1),
]


def sharded(plain: Any, **fields: Any) -> Any:
    """This rank's part of `plain`."""
    layer = megablocks.dMoE(dataclasses.replace(plain.args, moe_expert_model_parallelism=True, **fields))
    args, state, degree = layer.args, plain.state_dict(), mpu.expert_sharding_degree(layer.args)
    for name, _ in layer.experts.mlp.named_parameters("experts.mlp"):
        experts = state[name].unflatten(0, (args.moe_num_experts, -1)).chunk(degree)[dist.get_rank() % degree]
        state[name] = experts.chunk(mpu.hidden_sharding_degree(args), 1)[dist.get_rank() // degree].flatten(0, 1)
    layer.load_state_dict(state)
    return layer


def contender(work: Workload, layer: Any) -> Contender:
    def loss() -> Any:
        value = moe.batched_load_balancing_loss(layer.args)
        moe.clear_load_balancing_loss()
        return value

    translate = functools.partial(_contenders._from_dmoe, mpu.experts_per_rank(layer.args))
    return Contender(lambda: layer(work.x), {"x": work.x, **dict(layer.named_parameters())}, work.grad, translate, loss)


def measure(work: Workload, plain: Any, max_load: float, rounds: int) -> tuple[dict[str, Any], dict[str, _timing.Call]]:
    """The results, and each contender's step."""
    layers = {
        "plain": plain,
        "all_to_all": sharded(plain),
        "all_gather": sharded(plain, expert_parallel_exchange="all_gather", expert_parallel_max_load=max_load),
    }
    whole, results, steps = work.expected(own_router=True), {}, {}
    mine = {name: whole[name].chunk(dist.get_world_size())[dist.get_rank()] for name in ("w_up", "w_down")}
    for name, layer in layers.items():
        each = contender(work, layer)
        results[name], steps[name] = examine(each, whole if layer is plain else {**whole, **mine}), each.step
    times = _timing.take_turns(steps, rounds=rounds)
    for name, result in results.items():
        result.update(seconds=times[name], over_plain=times[name] / times["plain"])
        result.update(held_over_plain=result["held_bytes"] / results["plain"]["held_bytes"])
    return results, steps


def estimate(work: Workload, plain: Any, ranks: int, within: float, between: float, rounds: int) -> dict[str, float]:
    """For the all-to-all exchange, at a GPU's bytes a second `within` its node and `between` nodes."""
    with mirrored_ranks(ranks, work.shape.experts) as sent:
        step = contender(work, sharded(plain)).step
        step()
        to_each, rows = sum(sent) / ranks, max(sent) / work.x.nbytes
        times = _timing.take_turns({"plain": contender(work, plain).step, "local": step}, rounds=rounds)
    near = min(ranks, NODE)
    traffic = max(to_each * (near - 1) / within, to_each * (ranks - near) / between)  # two links, side by side
    result = {"rows": rows, "leaving_bytes": to_each * (ranks - 1), "local_seconds": times["local"]}
    seconds = times["local"] + traffic
    return {**result, "traffic_seconds": traffic, "seconds": seconds, "over_plain": seconds / times["plain"]}


def breakdown(step: _timing.Call) -> list[list[Any]]:
    """Each launch's name, its microseconds and the idle ones before it, and then their sums."""
    rows: list[list[Any]] = []
    for kernel, seconds, idle in _breakdown._launches(step):
        name = re.sub(r"void |\(anonymous namespace\)|\w*::", "", kernel)
        rows.append([name[:70], seconds * 1e6, idle * 1e6])
    return [*rows, ["all", sum(row[1] for row in rows), sum(row[2] for row in rows)]]


def run(arguments: argparse.Namespace) -> None:
    ranks, prints = dist.get_world_size(), dist.get_rank() == 0
    runs, profiled = [], {}
    for name, shape in arguments.shapes:
        work = Workload(shape, "router")
        plain = _contenders.build_dmoe(work, megablocks, loss_weight=0.01)
        results, steps = measure(work, plain, arguments.max_load, arguments.rounds)
        runs.append({"name": name, "contenders": results})
        if prints:
            print_rows(f"{name} in a group of {ranks}", list(results.items()), COLUMNS)
        if ranks == 1 and arguments.estimate:
            options = (arguments.within * 1e9, arguments.between * 1e9, arguments.rounds)
            rows = [(f"{size} GPUs", estimate(work, plain, size, *options)) for size in arguments.estimate]
            title = f"{name}: an estimate at {arguments.within:g} GB/s in a node and {arguments.between:g} between"
            print_rows(title, rows, ESTIMATE_COLUMNS)
        if arguments.breakdown:
            profiled.update({f"{name}, {label}": step for label, step in steps.items()})
    for title, step in profiled.items():  # last, since the profiler slows launches
        launches = breakdown(step)
        if prints:
            _timing.print_table(["launch", "us", "idle us"], launches, title=title)
    exit_if_wrong(runs)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = [(name, SHAPES[name]) for name in ("qwen3-30b", "mixtral")]
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=shapes, help="names, or T,H,F,E,K")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--breakdown", action="store_true", help="list each launch")
    parser.add_argument("--max-load", type=float, default=2, help="all_gather's expert_parallel_max_load")
    parser.add_argument("--estimate", nargs="*", type=int, default=[8, 64], metavar="GPUS", help="on one rank")
    parser.add_argument("--within", type=float, default=370, help="a GPU's assumed GB/s to others in its node")
    parser.add_argument("--between", type=float, default=50, help="and to other nodes")
    return parser


def main() -> None:
    arguments, ranks = parser().parse_args(), int(os.environ.get("WORLD_SIZE", 1))
    if not torch.cuda.is_available():
        parser().error("this benchmark needs a CUDA device")
    if unfit := [name for name, shape in arguments.shapes if shape.experts % ranks]:
        parser().error(f"--shapes: expected experts in a multiple of the {ranks} ranks, got {', '.join(unfit)}")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    with tempfile.TemporaryDirectory() as folder:
        if dist.is_torchelastic_launched():
            dist.init_process_group("nccl")
        else:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            dist.init_process_group("nccl", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        if dist.get_rank() == 0:
            _timing.print_environment()
        run(arguments)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
