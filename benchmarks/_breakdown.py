"""Where our step's time goes: each launch beside its floor."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ._contenders import dense_products, ours
from ._timing import Call, capture, launches, print_table, take_turns
from ._workload import Shape, Workload

_STEPS = 7


def breakdown(work: Workload, bandwidth: float) -> list[dict[str, Any]]:
    """A floor is cuBLAS's time for the same product over even groups, or the bytes over `bandwidth` if longer."""
    cublas = take_turns(dense_products(work), rounds=3)
    stages, rows = _stages(work.shape), []
    for kernel, seconds, idle in _launches(ours(work).step):
        short_name = _short_name(kernel)
        row = {"launch": short_name, "seconds": seconds, "idle": idle, "cublas": None, "memory": None, "floor": None}
        for pattern, pending in stages.items():
            if re.search(pattern, short_name) and pending:
                name, elements = pending.pop(0)
                memory = 2 * elements / bandwidth
                row.update(launch=name, cublas=cublas.get(name), memory=memory, floor=max(memory, cublas.get(name, 0)))
        rows.append(row)
    return rows


def print_launches(contenders: Mapping[str, Sequence[Call]], title: str) -> None:
    """Each launch's mean over a contender's calls, which launch the same kernels, replayed from one CUDA graph."""
    rows = []
    for name, calls in contenders.items():
        found = _launches(capture(calls).replay)
        count = len(found) // len(calls)
        for index in range(count):
            kernels, *times = zip(*found[index::count])
            rows.append([name, _short_name(kernels[0]), *(1e6 * statistics.mean(each) for each in times)])
    print_table(["", "launch", "µs", "idle µs"], rows, title=title)


def _short_name(kernel: str) -> str:
    return re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""))[0].split("::")[-1]


def _stages(shape: Shape) -> dict[str, list[tuple[str, int]]]:
    """For a pattern of kernels' names, its launches in order, each with the 16-bit elements that it must move."""
    tokens, rows = shape.tokens * shape.hidden, shape.rows * shape.hidden
    activated, weight = shape.rows * shape.features, shape.experts * shape.hidden * shape.features
    return {
        "grouped_gemm|^(matmul|activated|activation_grad|weight_grad)_kernel": [
            ("up", tokens + 2 * weight + 3 * activated),
            ("down", activated + weight + rows),
            ("grad preact", tokens + weight + 5 * activated),
            ("grad w_down", tokens + activated + weight),
            ("grad x", 2 * activated + 2 * weight + rows),
            ("grad w_up", tokens + 2 * activated + 2 * weight),
        ],
        "combine": [("combine", rows + tokens), ("combine grad x", rows + tokens)],
    }


def _launches(step: Call) -> list[tuple[str, float, float]]:
    """(kernel, seconds, idle seconds before it) for each launch of a step, as medians.

    A kernel may start early and wait for the one before, so its time counts from that one's end.
    """
    events = launches(step, _STEPS)
    count = round(len(events) / _STEPS)
    events = events[-(_STEPS - 1) * count - 1 :]  # the first step starts on an idle GPU
    samples = []
    for previous, event in zip(events, events[1:]):
        start = max(event.time_range.start, previous.time_range.end)
        samples.append((event.name, (event.time_range.end - start) / 1e6, (start - previous.time_range.end) / 1e6))
    columns = (zip(*samples[index::count]) for index in range(count))
    return [(names[0], statistics.median(times), statistics.median(idles)) for names, times, idles in columns]
