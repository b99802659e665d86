"""What the benchmarks share: timers, the copy bandwidth, a description of the machine, tables and JSON.

Times are in seconds. A GPU under load is limited by its power, so a time depends on what ran just before:
contenders always take turns, in an order that rotates, and each reports its median.
"""

from __future__ import annotations

import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import megablocks

Call = Callable[[], object]


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each name once a round. Over 2 * len(names) rounds, each comes equally often after each other one.

    Rotating a fixed order would leave every contender behind the same neighbour. So a round zigzags outwards from a
    start that rotates (0, +1, -1, +2, ...), and an odd number of names goes backwards in every other round.
    """
    zigzag = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(len(names))]
    for start in range(rounds):
        for offset in reversed(zigzag) if len(names) % 2 and start % 2 else zigzag:
            yield names[(start + offset) % len(names)]


def take_turns(contenders: Mapping[str, Call], *, rounds: int = 7, calls: int = 4) -> dict[str, float]:
    """Seconds a call. In each round a contender makes one warm call, then `calls` between CUDA events."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        call = contenders[name]
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()  # or the host would run ahead, and the next contender's host time be hidden
        samples[name].append(start.elapsed_time(end) / 1e3 / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """One CUDA graph of `calls`, in order. Each runs once beforehand, so that nothing compiles in the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def take_turns_in_graphs(
    contenders: Mapping[str, Call | Sequence[Call]], *, repeats: int = 8, rounds: int = 7
) -> dict[str, float]:
    """Seconds a call without the host's share, by replaying a graph of each contender.

    A contender is a sequence of calls (on different data, to keep the L2 cache cold) or one call, made `repeats` times.
    """
    sequences = {name: [calls] * repeats if callable(calls) else calls for name, calls in contenders.items()}
    replays = take_turns({name: capture(calls).replay for name, calls in sequences.items()}, rounds=rounds)
    return {name: seconds / len(sequences[name]) for name, seconds in replays.items()}


def host_times(contenders: Mapping[str, Call], *, rounds: int = 7, calls: int = 1) -> dict[str, float]:
    """Seconds to issue a call's work. In each round a contender makes one warm call, waits, and issues `calls`."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), rounds):
        call = contenders[name]
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def wall_time(call: Call) -> float:
    """Seconds for one call, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def launches(call: Call, repeats: int) -> list[Any]:
    """The profiler's events on the GPU for `repeats` calls, as they ended. Launches are slower once it has run."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.end)


def start_counting_memory() -> Callable[[str], int]:
    """Returns a function that gives the "current" or the "peak" bytes, above those that are in use now."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return lambda statistic: torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"] - before


def copy_bandwidth(size: int = 2**30) -> float:
    """Bytes a second, read plus written, of a device-to-device copy far larger than the L2 cache."""
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    return 2 * size / take_turns({"copy": lambda: target.copy_(source)})["copy"]


def environment(*packages: str) -> dict[str, str]:
    """The card and the versions, with those of the installed distributions named in `packages`."""
    return {
        "card": torch.cuda.get_device_name(),
        "megablocks": megablocks.__version__,
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        **{package: importlib.metadata.version(package) for package in packages},
    }


def print_environment(*packages: str) -> None:
    print(", ".join(f"{key} {value}" for key, value in environment(*packages).items()), flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], *, title: str = "") -> None:
    """A Markdown table. Floats get three significant digits or their whole part, and None a dash."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"\n{title}" if title else "")
    for first, *rest in lines:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|", flush=True)


def write_json(path: str | Path, results: Mapping[str, Any], *packages: str) -> None:
    """Writes `results`, with the machine's description under "environment"."""
    Path(path).write_text(json.dumps({"environment": environment(*packages), **results}, indent=1) + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
    return "-" if value is None else str(value)
