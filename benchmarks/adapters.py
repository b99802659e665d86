"""A training step through frozen experts with adapters on both projections, beside the same step without them.

The step gives the gradients of the input, the routing weights and the adapters, and is replayed from a CUDA graph.
The columns are those of `benchmarks.frozen`. An adapter's gradient is compared an expert at a time.

    bfloat16            no adapter: the floor
    FORMAT + lora       `LoRAWeight`s of dense bfloat16 factors, over a base in that format
    bfloat16 + peft     of factors as peft holds them: in float32, and B with the experts last
    bfloat16 + merged   the same factors, merged into whole weights once a step. peft does that twice

    python -m benchmarks.adapters
    python -m benchmarks.adapters --shapes qwen3-30b --tokens 4096 --weights --rank 64 --breakdown
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megablocks.functional import LoRAWeight

from . import _timing
from ._breakdown import print_launches
from ._contenders import Contender
from ._formats import DENSE, FORMATS, Stored, store
from ._formula import routed_experts
from ._workload import SHAPES, Workload, normal
from .frozen import COLUMNS, Entry, frozen, measure
from .training import parse_shape, print_rows

SCALE = 2.0
PROJECTIONS = ("up", "down")


def random_factors(work: Workload, rank: int) -> dict[str, Tensor]:
    """Such that an adapter is half its weight's size."""
    factors = {}
    for name, (experts, outputs, inputs) in zip(PROJECTIONS, (work.w_up.shape, work.w_down.shape)):
        factors[f"{name} a"] = normal(experts, rank, inputs, fan_in=inputs)
        factors[f"{name} b"] = normal(experts, outputs, rank, fan_in=rank) / (2 * SCALE)
    return factors


def merged(base: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(base, b.to(base.dtype), a.to(base.dtype), alpha=scale)


def adapted(
    work: Workload, stored: Stored, factors: dict[str, Tensor], as_peft: bool, combine: Callable[..., Any]
) -> Entry:
    def hold(name: str, factor: Tensor) -> Tensor:
        factor = factor.permute(1, 2, 0) if as_peft and name.endswith("b") else factor
        return factor.to(torch.float32 if as_peft else factor.dtype).flatten(1).clone().requires_grad_()

    def read(name: str, held: Tensor) -> Tensor:
        experts, rows, columns = factors[name].shape
        if as_peft and name.endswith("b"):
            return held.view(rows, columns, experts).permute(2, 0, 1)
        return held.view(experts, rows, columns)

    def by_expert(results: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: read(name, each).flatten(1) if name in factors else each for name, each in results.items()}

    inputs = {"x": work.x, "expert_weights": work.expert_weights}
    leaves = inputs | {name: hold(name, factor) for name, factor in factors.items()}
    wide = {name: leaf.detach().float().requires_grad_() for name, leaf in by_expert(leaves).items()}

    def forward() -> Tensor:
        pairs = [[read(f"{name} {key}", leaves[f"{name} {key}"]) for key in "ab"] for name in PROJECTIONS]
        weights = [combine(base, *pair, SCALE) for base, pair in zip(stored.weights, pairs)]
        return stored.experts(work.x, work.expert_ids, work.expert_weights, *weights)

    def formula() -> Tensor:
        pairs = [[wide[f"{name} {key}"].view_as(factors[f"{name} {key}"]) for key in "ab"] for name in PROJECTIONS]
        weights = [merged(base.float(), *pair, SCALE) for base, pair in zip(stored.values, pairs)]
        return routed_experts(wide["x"], work.expert_ids, wide["expert_weights"], *weights, dtype=torch.float32)

    ours = Contender(forward, leaves, work.grad, by_expert)
    return Entry(ours, Contender(formula, wide, work.grad.float()), stored.tolerance)


def build_entries(work: Workload, arguments: argparse.Namespace) -> dict[str, Entry]:
    forms, factors = store(work, [DENSE, *arguments.weights]), random_factors(work, arguments.rank)
    return {
        DENSE: frozen(work, forms[DENSE]),
        **{f"{name} + lora": adapted(work, stored, factors, False, LoRAWeight) for name, stored in forms.items()},
        f"{DENSE} + peft": adapted(work, forms[DENSE], factors, True, LoRAWeight),
        f"{DENSE} + merged": adapted(work, forms[DENSE], factors, True, merged),
    }


def cases(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Entry]]]:
    for name, shape in arguments.shapes:
        for tokens in arguments.tokens or (shape.tokens // 4, shape.tokens):
            work = Workload(shape._replace(tokens=tokens))
            title = f"{name}: (T, H, F, E, K) = {tuple(work.shape)}, rank {arguments.rank}"
            yield title, build_entries(work, arguments)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    shapes = [(name, SHAPES[name]) for name in ("qwen3-30b", "gpt-oss-20b")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=shapes, help=f"T,H,F,E,K or {', '.join(SHAPES)}")
    add("--tokens", nargs="+", type=int, help="by default a quarter of the shape's, and all of them")
    add("--weights", nargs="*", choices=list(FORMATS), default=["mxfp4", "int4", "fp8"], help="beside bfloat16")
    add("--rank", type=int, default=16)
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
        for name in arguments.weights:
            result = results[f"{name} + lora"]
            result["over_lora"] = result["seconds"] / results[f"{DENSE} + lora"]["seconds"]
        print_rows(title, list(results.items()), [*COLUMNS[:2], (f"over {DENSE} + lora", "over_lora", 1), *COLUMNS[2:]])
        wrong += [f"{name} on {title}" for name, result in results.items() if result["wrong"]]
    for title, entries in cases(arguments) if arguments.breakdown else ():  # last, as the profiler slows what follows
        print_launches({name: [entry.ours.step] for name, entry in entries.items() if "merged" not in name}, title)
    if wrong:
        raise SystemExit(f"Too far from float32 in some row: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
