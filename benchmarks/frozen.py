"""A training step through frozen experts in each format, beside the same step through frozen bfloat16 ones.

The step gives the gradients of the input and the routing weights, and is replayed from a CUDA graph. "Held" is kept
from forward to backward. "Peak" includes the output and the gradients, and not the weights. The errors are those of
the worst row, from float32 on the dequantised weights.

    python -m benchmarks.frozen
    python -m benchmarks.frozen --shapes qwen3-30b --tokens 16384 --weights fp8 fp8-precision --breakdown
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _timing
from ._breakdown import print_launches
from ._contenders import Contender
from ._formats import DENSE, FORMATS, Stored, store
from ._formula import routed_experts
from ._workload import SHAPES, Workload
from .training import examine, parse_shape, print_rows

COLUMNS = [
    ("ms", "seconds", 1e3),
    ("over bfloat16", "over_seconds", 1),
    ("held MiB", "held_bytes", 2**-20),
    ("peak MiB", "peak_bytes", 2**-20),
    ("over bfloat16", "over_peak_bytes", 1),
    ("out error %", "output_error", 100),
    ("grad error %", "gradient_error", 100),
]


class Entry(NamedTuple):
    """A contender, the same step in float32, and how far apart they may be."""

    ours: Contender
    exact: Contender
    tolerance: float


def frozen(work: Workload, stored: Stored) -> Entry:
    leaves = {"x": work.x, "expert_weights": work.expert_weights}
    wide = {name: leaf.detach().float().requires_grad_() for name, leaf in leaves.items()}

    def forward() -> Tensor:
        return stored.experts(work.x, work.expert_ids, work.expert_weights, *stored.weights)

    def formula() -> Tensor:
        return routed_experts(wide["x"], work.expert_ids, wide["expert_weights"], *stored.values, dtype=torch.float32)

    return Entry(Contender(forward, leaves, work.grad), Contender(formula, wide, work.grad.float()), stored.tolerance)


def build_entries(work: Workload, arguments: argparse.Namespace) -> dict[str, Entry]:
    return {name: frozen(work, stored) for name, stored in store(work, [DENSE, *arguments.weights]).items()}


def measure(entries: dict[str, Entry], rounds: int) -> dict[str, dict[str, Any]]:
    results = {}
    for name, (ours, exact, tolerance) in entries.items():
        result = results[name] = examine(ours, exact.step())
        result["wrong"] = max(result["output_error"], result["gradient_error"]) > tolerance
    torch.cuda.empty_cache()  # graphs allocate from pools of their own
    steps = {name: entry.ours.step for name, entry in entries.items()}
    for name, seconds in _timing.take_turns_in_graphs(steps, repeats=1, rounds=rounds).items():
        results[name]["seconds"] = seconds
    for result in results.values():
        result.update({f"over_{key}": result[key] / results[DENSE][key] for key in ("seconds", "peak_bytes")})
    return results


def cases(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Entry]]]:
    for name, shape in arguments.shapes:
        for tokens in arguments.tokens or (shape.tokens // 4, shape.tokens):
            work = Workload(shape._replace(tokens=tokens))
            yield f"{name}: (T, H, F, E, K) = {tuple(work.shape)}", build_entries(work, arguments)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    shapes = [(name, SHAPES[name]) for name in ("qwen3-30b", "gpt-oss-20b")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=shapes, help=f"T,H,F,E,K or {', '.join(SHAPES)}")
    add("--tokens", nargs="+", type=int, help="by default a quarter of the shape's, and all of them")
    add("--weights", nargs="+", choices=list(FORMATS), default=["mxfp4", "int4", "fp8"], help="beside bfloat16")
    add("--rounds", type=int, default=7)
    add("--breakdown", action="store_true", help="then print each launch's time")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments, wrong = parse_arguments(argv), []
    _timing.print_environment()
    for title, entries in cases(arguments):
        results = measure(entries, arguments.rounds)
        print_rows(title, list(results.items()), COLUMNS)
        wrong += [f"{name} on {title}" for name, result in results.items() if result["wrong"]]
    for title, entries in cases(arguments) if arguments.breakdown else ():  # last, as the profiler slows what follows
        print_launches({name: [entry.ours.step] for name, entry in entries.items()}, title)
    if wrong:
        raise SystemExit(f"Too far from float32 in some row: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
