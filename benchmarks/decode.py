"""Times an inference call of `moe_experts` beside the time that reading its weights takes.

Each figure is from a CUDA graph of 8 calls with different tokens and routing, or of fewer above 1,024 tokens. The
floor is the bytes of the distinct experts' weights over the copy bandwidth, measured in the same run. Speed-ups are
over our own layer in bfloat16, which always runs. Where no other format does, it is compared with a sort and
torch._grouped_mm under torch.compile.

"fp8-precision" is FP8 weights with precision="fp8". Its peer is a sort and torch._scaled_grouped_mm, compiled.

The host's time is that of an eager call: one of 16 in a row, and one alone after waiting for the GPU.

    python -m benchmarks.decode --weights mxfp4 int4 fp8 fp8-precision --tokens 1 16 128 8192
    python -m benchmarks.decode --weights fp8 --shapes qwen3-30b --tokens 128 --breakdown
    python -m benchmarks.decode --no-peer --dmoe --invariant --host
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
from ._breakdown import print_launches
from ._contenders import _grouped_mm_layer, build_dmoe, scaled_grouped_mm_layer
from ._formats import DENSE, FORMATS, Stored, store
from ._formula import routed_experts
from ._workload import SHAPES, Shape, Workload, normal, worst_row
from .training import FP8_TOLERANCE, parse_shape

HEADER = ["", "T", "µs", "speed-up", "over floor", "host µs", "host, alone", "peak MiB", "worst row %"]
INVARIANT = ", batch-invariant"  # the suffix of a layer's name

Batch = tuple[Tensor, Tensor, Tensor]  # x, expert_ids, expert_weights


class Layer(NamedTuple):
    """Two functions of a batch: what is timed, and its result in float32."""

    call: Callable[..., Tensor]
    expected: Callable[..., Tensor]
    stored: Stored


def calls_for(tokens: int) -> int:
    """Several calls keep the cache cold and the graph's launch out of the figure. A large batch does both alone."""
    return max(1, min(8, 8192 // tokens))


def batches_of(work: Workload, tokens: int) -> list[Batch]:
    tensors = (work.x, work.expert_ids, work.expert_weights)
    return [tuple(each[i * tokens : (i + 1) * tokens].clone() for each in tensors) for i in range(calls_for(tokens))]


def from_function(function: Callable[..., Tensor], stored: Stored) -> Layer:
    return Layer(
        lambda *batch: function(*batch, *stored.weights),
        lambda *batch: routed_experts(*batch, *stored.values, dtype=torch.float32),
        stored,
    )


def from_dmoe(layer: Any, stored: Stored) -> Layer:
    """It is checked on its own router's choices: cuBLAS may round a token's logits differently in each batch size."""

    def expected(x: Tensor, *_: Tensor) -> Tensor:
        _, weights, ids = layer.router(x)
        return routed_experts(x, ids, weights, *stored.values, dtype=torch.float32)

    return Layer(lambda x, *_: layer(x), expected, stored)


def batch_invariant(call: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    megablocks.functional.set_batch_invariant(True)
    try:
        return call(*batch)
    finally:
        megablocks.functional.set_batch_invariant(False)


def build_layers(work: Workload, arguments: argparse.Namespace) -> dict[str, Layer]:
    layers, names = {}, list(dict.fromkeys([DENSE, *arguments.weights]))
    for suffix, package in _baseline.packages(arguments.baseline).items():
        forms = store(work, names, package)
        layers.update({name + suffix: from_function(stored.experts, stored) for name, stored in forms.items()})
        if arguments.dmoe:
            layers["dmoe" + suffix] = from_dmoe(build_dmoe(work, package, loss_weight=0.01).eval(), forms[DENSE])
    for name in names if arguments.invariant else ():
        layers[name + INVARIANT] = layers[name]._replace(call=functools.partial(batch_invariant, layers[name].call))
    if names == [DENSE] and not arguments.no_peer:
        peer = torch.compile(_grouped_mm_layer, fullgraph=True, dynamic=False)
        layers["grouped-mm"] = from_function(peer, layers[DENSE].stored)
    if arguments.fp8_peer:
        layers["scaled-grouped-mm"] = fp8_peer(work)
    return layers


def fp8_peer(work: Workload) -> Layer:
    functional, peer = megablocks.functional, torch.compile(scaled_grouped_mm_layer, fullgraph=True, dynamic=False)
    weights = [functional.quantize_fp8(weight, scaling="row") for weight in (work.w_up, work.w_down)]
    size = sum(weight.values.nbytes + weight.scales.nbytes for weight in weights) / work.shape.experts
    return from_function(
        peer, Stored(peer, weights, list(map(functional.dequantize_fp8, weights)), size, FP8_TOLERANCE)
    )


def calls_of(layers: dict[str, Layer], batches: list[Batch]) -> dict[str, list[_timing.Call]]:
    return {name: [functools.partial(layer.call, *batch) for batch in batches] for name, layer in layers.items()}


def examine(layer: Layer, batch: Batch) -> tuple[int, float]:
    """A call's peak bytes, and its worst row's error."""
    error = worst_row(layer.call(*batch), layer.expected(*batch))
    allocated = _timing.start_counting_memory()
    layer.call(*batch)
    return allocated("peak"), error


def measure(
    work: Workload, layers: dict[str, Layer], bandwidth: float, arguments: argparse.Namespace
) -> Iterator[list[Any]]:
    """A row of the table for each number of tokens and each layer."""
    for tokens in arguments.tokens:
        batches = batches_of(work, tokens)
        experts = sum(len(ids.unique()) for _, ids, _ in batches) / len(batches)
        found, calls = {name: examine(layer, batches[0]) for name, layer in layers.items()}, calls_of(layers, batches)
        seconds = _timing.take_turns_in_graphs(calls, rounds=arguments.rounds)
        # An invariant layer's call also sets the switch.
        eager = {name: each[0] for name, each in calls.items() if arguments.host and not name.endswith(INVARIANT)}
        hosts = [_timing.host_times(eager, rounds=arguments.rounds, calls=count) for count in (16, 1)]
        for name, (peak, error) in found.items():
            time, host = seconds[name], (1e6 * times[name] if name in times else None for times in hosts)
            floor = experts * layers[name].stored.expert_bytes / bandwidth
            ratios = (f"{ratio:.3f}" for ratio in (seconds[DENSE] / time, time / floor))
            yield [name, tokens, 1e6 * time, *ratios, *host, peak / 2**20, 100 * error]
        torch.cuda.empty_cache()  # each graph has had a pool of its own


def cases(arguments: argparse.Namespace) -> Iterator[tuple[str, Workload, dict[str, Layer]]]:
    tokens = max(tokens * calls_for(tokens) for tokens in arguments.tokens)
    for name, shape in arguments.shapes:
        work = Workload(Shape(tokens, *shape[1:]), "router" if arguments.dmoe else "uneven", arguments.transposed)
        yield f"{name}: (H, F, E, K) = {shape[1:]}", work, build_layers(work, arguments)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    shapes = [(name, SHAPES[name]) for name in ("qwen3-30b", "gpt-oss-20b", "mixtral")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=shapes, help=f"T,H,F,E,K (T is unused) or {', '.join(SHAPES)}")
    add("--tokens", nargs="+", type=int, default=[1, 16, 128])
    add("--weights", nargs="+", choices=list(FORMATS), default=[DENSE])
    add("--rounds", type=int, default=7)
    add("--transposed", action="store_true", help="store bfloat16 weights as [E, in, out]")
    add("--no-peer", action="store_true", help="leave out the compiled torch._grouped_mm layer, which is slow to build")
    add("--fp8-peer", action="store_true", help="also time the compiled torch._scaled_grouped_mm layer")
    add("--dmoe", action="store_true", help="also time a whole dMoE in evaluation, whose router then routes all layers")
    add("--invariant", action="store_true", help="also time moe_experts under set_batch_invariant(True)")
    add("--host", action="store_true", help="also give the host's time")
    add("--breakdown", action="store_true", help="then print each launch's time")
    _baseline.add_option(parser)
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    return arguments


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    arguments, wrong = parse_arguments(argv), []
    _timing.print_environment()
    bandwidth = _timing.copy_bandwidth()
    print(f"copy bandwidth {bandwidth / 1e12:.2f} TB/s")
    if arguments.host:
        one = normal(1)
        add = _timing.host_times({"add": functools.partial(torch.add, one, one)}, calls=16)["add"]
        print(f"host time of torch.add {add * 1e6:.1f} µs")
    for title, work, layers in cases(arguments):
        if "grouped-mm" in layers or arguments.fp8_peer:  # a peer is compiled for each size
            torch._dynamo.config.recompile_limit = len(arguments.shapes) * len(arguments.tokens)
        rows = list(measure(work, layers, bandwidth, arguments))
        _timing.print_table(HEADER, rows, title=title)
        for name, tokens, *_, percent in rows:
            if percent > 100 * layers[name].stored.tolerance:
                wrong.append(f"{name} on {title}, T = {tokens}")
    for title, work, layers in cases(arguments) if arguments.breakdown else ():  # last: the profiler slows what follows
        for tokens in arguments.tokens:
            print_launches(calls_of(layers, batches_of(work, tokens)), f"{title}, T = {tokens}")
    if wrong:
        raise SystemExit(f"Too far from float32 in some row: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
