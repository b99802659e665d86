"""A training step of the routed experts, forward and backward, beside the dense bound and other layers.

A step starts from given ids and weights and is called eagerly. It gives the gradients of the input, the routing
weights and both expert weights. The dense bound is its six matrix products alone, as torch.bmm over even groups.

    ours, grouped-mm, transformers, sonicmoe   that step
    ours-fp8, ours-fp8-once                    with precision="fp8": the weights cast in each step, and beforehand
    ours-layer, sonicmoe-layer, dmoe           with a router, and for dmoe the balancing loss too
    dmoe-experts, dmoe-parts                   a dMoE's experts alone, and with its router's three products
    ours-sorted, grouped-mm-sorted             on sorted rows: grouped_experts, and two torch._grouped_mm
    ours-accumulated, ours-added               weight gradients into float32: AccumulatedWeight, and add_

    python -m benchmarks.training --json training.json
    python -m benchmarks.training --contenders ours bound --breakdown
    python -m benchmarks.training --contenders ours bound --triton
    python -m benchmarks.training --contenders ours ours-fp8 ours-fp8-once --shapes olmoe qwen3-30b mixtral
    python -m benchmarks.training --contenders dmoe dmoe-parts
    python -m benchmarks.training --contenders ours bound --shapes olmoe --tokens 16384 65536 163840
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from megablocks.backend import dispatch

from . import _baseline, _timing
from ._breakdown import breakdown, print_launches
from ._contenders import IN_FP8, OURS, OWN_ROUTER, PEERS, Contender, Results, build, dense_products
from ._workload import SHAPES, Shape, Workload, compare

PACKAGES = {
    "grouped-mm": "triton",
    "grouped-mm-sorted": "triton",
    "transformers": "transformers",
    "sonicmoe": "sonic-moe",
    "sonicmoe-layer": "sonic-moe",
}
TOLERANCE = 2e-2  # on the worst row; beyond it a contender computes something else
FP8_TOLERANCE = 0.15  # where the operands of four products are rounded to three bits of fraction

# Heading, key and scale. "Held" is kept from forward to backward, and "peak" includes the output and the gradients.
# The errors are of the worst row.
COLUMNS = [
    ("ms", "seconds", 1e3),
    ("over bound", "over_bound", 1),
    ("over baseline", "over_baseline", 1),
    ("speed-up", "over_16_bits", 1),
    ("TFLOP/s", "flops", 1e-12),
    ("ns/token", "token_seconds", 1e9),
    ("graph ms", "graph_seconds", 1e3),
    ("host ms", "host_seconds", 1e3),
    ("first call +ms", "first_call_seconds", 1e3),
    ("held MiB", "held_bytes", 2**-20),
    ("peak MiB", "peak_bytes", 2**-20),
    ("out error %", "output_error", 100),
    ("grad error %", "gradient_error", 100),
]
MEDIAN_COLUMNS = [(name, name, 100) for name in ("out", "x", "expert_weights", "router", "w_up", "w_down")]
BREAKDOWN_COLUMNS = [
    ("us", "seconds", 1e6),
    *((key, key, 1e6) for key in ("floor", "excess", "cublas", "memory", "idle")),
]


def examine(contender: Contender, expected: Results) -> dict[str, Any]:
    """The first call's cost, the memory and the errors."""
    first, second = _timing.wall_time(contender.step), _timing.wall_time(contender.step)
    gc.collect()  # a first call that compiled may have left its tensors in a cycle
    allocated = _timing.start_counting_memory()
    out = contender.forward()
    held = allocated("current") - out.nbytes
    results = contender.backward(out)
    peak = allocated("peak")
    errors = compare(contender.translate(results), expected)
    return {
        "first_call_seconds": first - second,
        "held_bytes": held,
        "peak_bytes": peak,
        "median_errors": {name: rows.median().item() for name, rows in errors.items()},
        "output_error": errors.pop("out").max().item(),
        "gradient_error": max(rows.max().item() for rows in errors.values()),
    }


def prepare(
    work: Workload, names: Sequence[str], baseline: ModuleType | None
) -> tuple[dict[str, _timing.Call], dict[str, dict[str, Any]]]:
    """Each contender's step, and what `examine` finds."""
    steps: dict[str, _timing.Call] = {}
    results: dict[str, dict[str, Any]] = {}
    # First, so that no contender pays for starting autograd and cuBLAS.
    expected = {own_router: work.expected(own_router) for own_router in {name in OWN_ROUTER for name in names}}
    for name in names:
        if name == "bound":
            products = dense_products(work).values()
            steps[name], results[name] = lambda products=products: [product() for product in products], {}
            continue
        for label, contender in build(name, work, baseline).items():
            steps[label], results[label] = contender.step, examine(contender, expected[name in OWN_ROUTER])
    return steps, results


def measure(
    work: Workload, names: Sequence[str], baseline: ModuleType | None, rounds: int, graphs: bool
) -> dict[str, dict[str, Any]]:
    steps, results = prepare(work, names, baseline)
    layers = {name: step for name, step in steps.items() if name != "bound"}
    for name, seconds in _timing.host_times(layers, rounds=3).items():
        results[name]["host_seconds"] = seconds
    times = _timing.take_turns(steps, rounds=rounds)
    for name, seconds in times.items():
        results[name].update(
            seconds=seconds, flops=work.shape.flop / seconds, token_seconds=seconds / work.shape.tokens
        )
        if "bound" in times:
            results[name]["over_bound"] = seconds / times["bound"]
        if name in IN_FP8 and "ours" in times:
            results[name]["over_16_bits"] = times["ours"] / seconds
        if name + _baseline.SUFFIX in times:
            results[name]["over_baseline"] = seconds / times[name + _baseline.SUFFIX]
    if graphs:
        torch.cuda.empty_cache()  # graphs allocate from pools of their own
        for name, seconds in _timing.take_turns_in_graphs(steps, repeats=1, rounds=rounds).items():
            results[name]["graph_seconds"] = seconds
    return results


def print_rows(title: str, rows: list[tuple[str, dict[str, Any]]], columns: list[tuple[str, str, float]]) -> None:
    columns = [column for column in columns if any(row.get(column[1]) is not None for _, row in rows)]

    def cell(row: dict[str, Any], key: str, scale: float) -> object:
        if row.get(key) is None:
            return None
        return f"{row[key] * scale:.3f}" if key.startswith("over_") or scale == 1e3 else float(row[key] * scale)

    cells = [[name, *(cell(row, key, scale) for _, key, scale in columns)] for name, row in rows]
    _timing.print_table(["", *(heading for heading, _, _ in columns)], cells, title=title)


def tolerance(name: str) -> float:
    return FP8_TOLERANCE if name.startswith(IN_FP8) else TOLERANCE


def exit_if_wrong(runs: Sequence[dict[str, Any]]) -> None:
    wrong = [
        f"{name} on {run['name']}"
        for run in runs
        for name, result in run["contenders"].items()
        if max(result.get("output_error", 0), result.get("gradient_error", 0)) > tolerance(name)
    ]
    if wrong:
        sys.exit(f"More than {TOLERANCE:.0%} ({FP8_TOLERANCE:.0%} in FP8) from float32 in some row: {'; '.join(wrong)}")


def parse_shape(text: str) -> tuple[str, Shape]:
    sizes = text.split(",")
    if text not in SHAPES and not (len(sizes) == 5 and all(size.isdigit() and int(size) for size in sizes)):
        raise argparse.ArgumentTypeError(f"expected T,H,F,E,K or one of {', '.join(SHAPES)}, got {text!r}")
    return text, SHAPES.get(text) or Shape(*map(int, sizes))


def parse_arguments() -> argparse.Namespace:
    peers = [name for name in ("transformers", "sonicmoe") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=["bound", *OURS, *PEERS], default=["ours", "bound", "grouped-mm", *peers])
    add("--shapes", nargs="+", type=parse_shape, default=list(SHAPES.items()), help=f"T,H,F,E,K or {', '.join(SHAPES)}")
    add("--tokens", nargs="+", type=int, help="run each shape at these token counts, to see how it scales")
    add("--routing", choices=["uneven", "even", "ranked", "collapsed", "skewed"], default="uneven", help="see Workload")
    add("--skewed", action="store_const", dest="routing", const="skewed", help="--routing skewed")
    add("--transposed", action="store_true", help="store the weights as [E, in, out]")
    add("--triton", action="store_true", help="run the Triton kernels, as GPUs other than Hopper do")
    add("--graphs", action="store_true", help="also time each step from a CUDA graph")
    add("--errors", action="store_true", help="also give each result's error in its median row")
    add("--breakdown", action="store_true", help="time each of our launches beside its floor")
    add("--rounds", type=int, default=7)
    add("--json", help="write the results to this file")
    _baseline.add_option(parser)
    arguments = parser.parse_args()
    if arguments.routing != "uneven" and OWN_ROUTER.intersection(arguments.contenders):
        parser.error(f"--routing cannot steer the routers of {', '.join(sorted(OWN_ROUTER))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    return arguments


def run_all(arguments: argparse.Namespace) -> None:
    names = arguments.contenders
    packages = sorted({PACKAGES[name] for name in names if name in PACKAGES})
    routing = "router" if OWN_ROUTER.intersection(names) else arguments.routing
    _timing.print_environment(*packages)
    runs = []
    for name, shape in arguments.shapes:
        for tokens in arguments.tokens or [shape.tokens]:
            shape = shape._replace(tokens=tokens)
            work = Workload(shape, routing, arguments.transposed)
            results = measure(work, names, arguments.baseline, arguments.rounds, arguments.graphs)
            runs.append({"name": name, "shape": shape._asdict(), "contenders": results})
            print_rows(f"{name}: (T, H, F, E, K) = {tuple(shape)}, routing: {routing}", list(results.items()), COLUMNS)
            if arguments.errors:
                medians = [(label, result["median_errors"]) for label, result in results.items() if label != "bound"]
                print_rows(
                    f"{name}: the median row's error in the output and each gradient, %", medians, MEDIAN_COLUMNS
                )
            if "triton" in packages:
                torch.compiler.reset()  # dynamo keeps only a few shapes of one function

    if arguments.breakdown:  # last, since launches are slower once the profiler has run
        bandwidth = _timing.copy_bandwidth()
        for run in runs:
            work = Workload(Shape(**run["shape"]), routing, arguments.transposed)
            run["breakdown"] = breakdown(work, bandwidth)
            rows = [
                (row["launch"], {**row, "excess": row["seconds"] - (row["floor"] or 0)}) for row in run["breakdown"]
            ]
            total = {key: sum(row[key] or 0 for _, row in rows) for _, key, _ in BREAKDOWN_COLUMNS}
            title = f"{run['name']}: our launches, with a copy bandwidth of {bandwidth / 1e12:.2f} TB/s"
            print_rows(title, [*rows, ("total", total)], BREAKDOWN_COLUMNS)
            if steps := {name: [build(name, work)[name].step] for name in names if name in IN_FP8}:
                print_launches(steps, f"{run['name']}: our launches in FP8")

    if arguments.json:
        summary = {"routing": routing, "transposed": arguments.transposed, "triton": arguments.triton, "runs": runs}
        _timing.write_json(arguments.json, summary, *packages)
    exit_if_wrong(runs)


def main() -> None:
    arguments = parse_arguments()
    with dispatch.force("triton") if arguments.triton else contextlib.nullcontext():
        run_all(arguments)


if __name__ == "__main__":
    main()
