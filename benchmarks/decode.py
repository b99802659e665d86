"""Times an inference call of `moe_experts` beside the time that reading its weights takes.

Each figure is from a CUDA graph of 8 calls with different tokens and routing. The floor is the bytes of the distinct
experts' weights over the copy bandwidth, measured in the same run. bfloat16 weights are compared with a sort and
torch._grouped_mm under torch.compile, and MXFP4 weights with our own layer in bfloat16.

The host's time is that of an eager call: one of 16 in a row, and one alone after waiting for the GPU.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megablocks.functional import dequantize_mxfp4, moe_experts, quantize_mxfp4

from . import _timing
from ._contenders import _grouped_mm_layer
from ._workload import SHAPES, Shape, Workload, worst_row
from .training import TOLERANCE, parse_shape

CALLS = 8
BYTES_A_WEIGHT = {"bfloat16": 2, "mxfp4": 17 / 32}
OTHER = {"bfloat16": "grouped_mm", "mxfp4": "our bfloat16"}

Batch = tuple[Tensor, Tensor, Tensor]  # x, expert_ids, expert_weights


def batches_of(work: Workload, tokens: int) -> list[Batch]:
    tensors = (work.x, work.expert_ids, work.expert_weights)
    return [tuple(tensor[i * tokens : (i + 1) * tokens].clone() for tensor in tensors) for i in range(CALLS)]


def host_time_in_a_row(calls: Sequence[_timing.Call]) -> float:
    def run_all() -> None:
        for call in twice:
            call()

    twice = [*calls, *calls]
    return _timing.host_time(run_all) / len(twice)


def in_float32(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids.unique().tolist():
        tokens, choices = (expert_ids == expert).nonzero().T
        gate, up = (x[tokens].float() @ w_up[expert].float().T).chunk(2, 1)
        out[tokens] += expert_weights[tokens, choices, None] * ((F.silu(gate) * up) @ w_down[expert].float().T)
    return out


def measure(work: Workload, storage: str, bandwidth: float, arguments: argparse.Namespace) -> Iterator[list[Any]]:
    """A row of the table for each number of tokens."""
    values = (work.w_up.detach(), work.w_down.detach())
    layers = {"ours": (moe_experts, values, values)}  # the function, its weights, and what they stand for
    if storage == "mxfp4":
        packed = [quantize_mxfp4(weight) for weight in values]
        layers = {"ours": (moe_experts, packed, list(map(dequantize_mxfp4, packed))), "other": layers["ours"]}
    elif not arguments.no_peer:
        layers["other"] = (torch.compile(_grouped_mm_layer, fullgraph=True, dynamic=False), values, values)
    expert_bytes = 3 * work.shape.hidden * work.shape.features * BYTES_A_WEIGHT[storage]

    for tokens in arguments.tokens:
        batches = batches_of(work, tokens)
        calls = {
            name: [functools.partial(layer, *batch, *operands) for batch in batches]
            for name, (layer, operands, _) in layers.items()
        }
        errors = {name: worst_row(calls[name][0](), in_float32(*batches[0], *layers[name][2])) for name in layers}
        if max(errors.values()) > TOLERANCE:
            raise SystemExit(f"wrong results at {tokens} tokens; the worst rows are off by {errors}")
        floor = sum(len(ids.unique()) for _, ids, _ in batches) / CALLS * expert_bytes / bandwidth
        seconds = _timing.take_turns_in_graphs(calls, rounds=arguments.rounds)
        first = _timing.host_time(calls["ours"][0])
        host = host_time_in_a_row(calls["ours"])
        ours, other = seconds["ours"], seconds["other"] * 1e6 if "other" in seconds else None
        yield [tokens, floor * 1e6, ours * 1e6, ours / floor, other, host * 1e6, first * 1e6, errors["ours"]]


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
    add = host_time_in_a_row([functools.partial(torch.add, one, one)] * CALLS)
    print(f"copy bandwidth {bandwidth / 1e12:.2f} TB/s, host time of torch.add {add * 1e6:.1f} µs")
    if not arguments.no_peer:  # it is compiled for each size
        torch._dynamo.config.recompile_limit = len(arguments.shapes) * len(arguments.tokens)
    for name, shape in arguments.shapes:
        work = Workload(Shape(CALLS * max(arguments.tokens), *shape[1:]), transposed=arguments.transposed)
        for storage in arguments.weights:
            header = ["T", "floor", "ours", "over floor", OTHER[storage], "host", "host, alone", "worst row"]
            rows = list(measure(work, storage, bandwidth, arguments))
            _timing.print_table(header, rows, title=f"{name}, {storage}, in µs: (H, F, E, K) = {shape[1:]}")


if __name__ == "__main__":
    main()
