"""Times an inference call of `moe_experts` beside the time that reading its weights takes.

Each figure is from a CUDA graph of 8 calls with different tokens and routing. The floor is the bytes of the distinct
experts' weights over the copy bandwidth, measured in the same run. bfloat16 weights are compared with a sort and
torch._grouped_mm under torch.compile, and MXFP4 weights with our own layer in bfloat16.

The host's time is that of an eager call: one of 16 in a row, and one alone after waiting for the GPU.

    python -m benchmarks.decode --weights bfloat16 mxfp4
    python -m benchmarks.decode --no-peer --dmoe --invariant
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import megablocks

from . import _baseline, _timing
from ._contenders import _grouped_mm_layer, build_dmoe
from ._formula import routed_experts
from ._workload import SHAPES, Shape, Workload, worst_row
from .training import TOLERANCE, parse_shape

CALLS = 8
BYTES_A_WEIGHT = {"bfloat16": 2, "mxfp4": 17 / 32}
HEADER = ["", "T", "µs", "over floor", "over ours", "host µs", "host, alone", "peak MiB", "worst row %"]
INVARIANT = "ours, batch-invariant"

Batch = tuple[Tensor, Tensor, Tensor]  # x, expert_ids, expert_weights


class Layer(NamedTuple):
    """Two functions of a batch: what is timed, and its result in float32."""

    call: Callable[..., Tensor]
    expected: Callable[..., Tensor]


def batches_of(work: Workload, tokens: int) -> list[Batch]:
    tensors = (work.x, work.expert_ids, work.expert_weights)
    return [tuple(tensor[i * tokens : (i + 1) * tokens].clone() for tensor in tensors) for i in range(CALLS)]


def from_function(function: Callable[..., Tensor], weights: list[Any], values: list[Tensor]) -> Layer:
    """`values` are what the weights stand for."""
    return Layer(
        lambda *batch: function(*batch, *weights), lambda *batch: routed_experts(*batch, *values, dtype=torch.float32)
    )


def from_dmoe(layer: Any, values: list[Tensor]) -> Layer:
    """It is checked on its own router's choices: cuBLAS may round a token's logits differently in each batch size."""

    def expected(x: Tensor, *_: Tensor) -> Tensor:
        _, weights, ids = layer.router(x)
        return routed_experts(x, ids, weights, *values, dtype=torch.float32)

    return Layer(lambda x, *_: layer(x), expected)


def batch_invariant(call: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    megablocks.functional.set_batch_invariant(True)
    try:
        return call(*batch)
    finally:
        megablocks.functional.set_batch_invariant(False)


def build_layers(work: Workload, storage: str, arguments: argparse.Namespace) -> dict[str, Layer]:
    values, layers = [work.w_up.detach(), work.w_down.detach()], {}
    for suffix, package in _baseline.packages(arguments.baseline).items():
        functional, weights, stored = package.functional, values, values
        if storage == "mxfp4":
            weights = list(map(functional.quantize_mxfp4, values))
            stored = list(map(functional.dequantize_mxfp4, weights))
        layers["ours" + suffix] = from_function(functional.moe_experts, weights, stored)
        if arguments.dmoe and storage == "bfloat16":
            layers["dmoe" + suffix] = from_dmoe(build_dmoe(work, package, loss_weight=0.01).eval(), values)
    if arguments.invariant:
        layers[INVARIANT] = layers["ours"]._replace(call=functools.partial(batch_invariant, layers["ours"].call))
    if storage == "mxfp4":
        layers["ours, bfloat16"] = from_function(megablocks.functional.moe_experts, values, values)
    elif not arguments.no_peer:
        peer = torch.compile(_grouped_mm_layer, fullgraph=True, dynamic=False)
        layers["grouped-mm"] = from_function(peer, values, values)
    return layers


def examine(layer: Layer, batch: Batch) -> tuple[int, float]:
    """A call's peak bytes, and its worst row's error."""
    error = worst_row(layer.call(*batch), layer.expected(*batch))
    allocated = _timing.start_counting_memory()
    layer.call(*batch)
    return allocated("peak"), error


def measure(work: Workload, storage: str, bandwidth: float, arguments: argparse.Namespace) -> Iterator[list[Any]]:
    """A row of the table for each number of tokens and each layer."""
    layers = build_layers(work, storage, arguments)
    expert_bytes = 3 * work.shape.hidden * work.shape.features * BYTES_A_WEIGHT[storage]
    for tokens in arguments.tokens:
        batches = batches_of(work, tokens)
        floor = sum(len(ids.unique()) for _, ids, _ in batches) / CALLS * expert_bytes / bandwidth
        found = {name: examine(layer, batches[0]) for name, layer in layers.items()}
        calls = {name: [functools.partial(layer.call, *batch) for batch in batches] for name, layer in layers.items()}
        seconds = _timing.take_turns_in_graphs(calls, rounds=arguments.rounds)
        eager = {name: each[0] for name, each in calls.items() if name != INVARIANT}  # that one also sets the switch
        hosts = [_timing.host_times(eager, rounds=arguments.rounds, calls=count) for count in (16, 1)]
        for name, (peak, error) in found.items():
            time, host = seconds[name], (1e6 * times[name] if name in times else None for times in hosts)
            ratios = (f"{time / other:.3f}" for other in (floor, seconds["ours"]))
            yield [name, tokens, 1e6 * time, *ratios, *host, peak / 2**20, 100 * error]


def parse_arguments() -> argparse.Namespace:
    shapes = [(name, SHAPES[name]) for name in ("qwen3-30b", "gpt-oss-20b", "mixtral")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=shapes, help=f"T,H,F,E,K (T is unused) or {', '.join(SHAPES)}")
    add("--tokens", nargs="+", type=int, default=[1, 16, 128])
    add("--weights", nargs="+", choices=list(BYTES_A_WEIGHT), default=["bfloat16"])
    add("--rounds", type=int, default=7)
    add("--transposed", action="store_true", help="store bfloat16 weights as [E, in, out]")
    add("--no-peer", action="store_true", help="leave out the compiled torch._grouped_mm layer, which is slow to build")
    add("--dmoe", action="store_true", help="also time a whole dMoE in evaluation, whose router then routes all layers")
    add("--invariant", action="store_true", help="also time moe_experts under set_batch_invariant(True)")
    _baseline.add_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    _timing.print_environment()
    bandwidth = _timing.copy_bandwidth()
    one = torch.ones(1, device="cuda")
    add = _timing.host_times({"add": functools.partial(torch.add, one, one)}, calls=16)["add"]
    print(f"copy bandwidth {bandwidth / 1e12:.2f} TB/s, host time of torch.add {add * 1e6:.1f} µs")
    if not arguments.no_peer:  # it is compiled for each size
        torch._dynamo.config.recompile_limit = len(arguments.shapes) * len(arguments.tokens)
    routing, wrong = "router" if arguments.dmoe else "uneven", []
    for name, shape in arguments.shapes:
        work = Workload(Shape(CALLS * max(arguments.tokens), *shape[1:]), routing, arguments.transposed)
        for storage in arguments.weights:
            rows = list(measure(work, storage, bandwidth, arguments))
            _timing.print_table(HEADER, rows, title=f"{name}, {storage}: (H, F, E, K) = {shape[1:]}")
            wrong += [f"{row[0]} on {name}, {storage}, T = {row[1]}" for row in rows if row[-1] > 100 * TOLERANCE]
            torch.cuda.empty_cache()  # each graph has had a pool of its own
    if wrong:
        raise SystemExit(f"More than {TOLERANCE:.0%} from float32 in some row: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
