"""Draws the JSON of benchmarks/training.py as an SVG chart: the throughput of each contender on each shape.

    python -m scripts.chart training.json --output training.svg

The times are those from CUDA graphs, where a run has them. A shape that several files have is drawn from the last
alone, since times compare only within one run.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

# Label and colour, in the order of the bars.
SERIES = {
    "ours": ("megablocks", "#e8590c"),
    "ours-layer": ("megablocks, with router", "#f0762b"),
    "sonicmoe": ("SonicMoE", "#3b6fb6"),
    "sonicmoe-layer": ("SonicMoE, with router", "#5b8cce"),
    "grouped-mm": ("compiled torch._grouped_mm", "#7d8fa3"),
    "transformers": ("transformers", "#b9c2cc"),
}
WIDTH, HEIGHT = 840, 380
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 20, 112, HEIGHT - 54  # of the plot
STYLE = """
svg { font: 12px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; --paper: #fff; --ink: #1f2328 }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3 } }
.paper { fill: #fff; fill: var(--paper) }
text { fill: #1f2328; fill: var(--ink) }
line { stroke: #1f2328; stroke: var(--ink) }
.title { font-size: 17px; font-weight: 600 }
.strong { font-weight: 600 }
.faint { opacity: .65 }
.small { font-size: 11px }
.grid { opacity: .1 }
.bound { stroke-dasharray: 4 3; opacity: .7 }
"""

Run = dict[str, Any]


def chart(reports: Sequence[dict[str, Any]]) -> str:
    runs = list({(run["name"], run["shape"]["tokens"]): run for each in reports for run in each["runs"]}.values())
    series = [name for name in SERIES if any(name in run["contenders"] for run in runs)]
    if not series:
        raise ValueError(f"expected results for one of {', '.join(SERIES)}")
    highest = max(rate for run in runs for rate in _rates(run).values())
    step = next(n * 10**power for power in range(-3, 9) for n in (1, 2, 5) if highest <= 5 * n * 10**power)
    ticks = [step * index for index in range(math.ceil(highest / step) + 1)]
    scale, slot = (BOTTOM - TOP) / ticks[-1], (RIGHT - LEFT) / len(runs)
    machine = reports[-1]["environment"]
    note = f"TFLOP/s, forward and backward; higher is better. {machine['card']}, bfloat16, torch {machine['torch']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}">',
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{WIDTH}" height="{HEIGHT}" rx="8"/>',
        _text(20, 30, "A training step of one MoE layer", "title", "start"),
        _text(20, 50, note, "faint", "start"),
        *_legend(series, any("bound" in run["contenders"] for run in runs)),
    ]
    for tick in ticks:
        y = BOTTOM - scale * tick
        parts += [_line(LEFT, RIGHT, y, "grid"), _text(LEFT - 8, y + 4, f"{tick:g}", "faint small", "end")]
    bar = min(32, 0.84 * slot / len(series))
    for index, run in enumerate(runs):
        parts += _group(run, LEFT + slot * (index + 0.5), bar, scale)
    return "\n".join([*parts, "</svg>\n"])


def _rates(run: Run) -> dict[str, float]:
    """Each contender's TFLOP/s."""
    return {
        name: each["flops"] / 1e12 * (each["seconds"] / each["graph_seconds"] if "graph_seconds" in each else 1)
        for name, each in run["contenders"].items()
    }


def _legend(series: Sequence[str], bound: bool) -> Iterator[str]:
    x, y = 20.0, 76
    for label, colour in (*map(SERIES.__getitem__, series), *([("dense bound (cuBLAS)", "")] if bound else [])):
        width = 34 + 6.8 * len(label)
        if x + width > WIDTH:
            x, y = 20, y + 18
        yield _bar(x, y - 10, 12, 12, colour) if colour else _line(x, x + 12, y - 4, "bound")
        yield _text(x + 18, y, label, "", "start")
        x += width


def _group(run: Run, centre: float, bar: float, scale: float) -> Iterator[str]:
    rates = _rates(run)
    names = [name for name in SERIES if name in rates]
    left = centre - bar * len(names) / 2
    if "bound" in rates:
        yield _line(left - 4, 2 * centre - left + 4, BOTTOM - scale * rates["bound"], "bound")
    for index, name in enumerate(names):
        x, height = left + bar * index, scale * rates[name]
        yield _bar(x + 1, BOTTOM - height, bar - 2, height, SERIES[name][1])
        # A label moves above the bound's line rather than be struck through by it.
        gap = scale * rates.get("bound", 0) - height
        y = BOTTOM - height - 4 - (gap if 0 < gap < 15 else 0)
        yield _text(x + bar / 2, y, f"{rates[name]:.0f}", "small strong" if name.startswith("ours") else "small faint")
    shape = run["shape"]
    yield _text(centre, BOTTOM + 20, run["name"], "strong")
    yield _text(
        centre, BOTTOM + 36, f"{shape['top_k']} of {shape['experts']}, width {shape['features']}", "faint small"
    )


def _text(x: float, y: float, text: str, classes: str, anchor: str = "middle") -> str:
    return f'<text class="{classes}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(left: float, right: float, y: float, classes: str) -> str:
    return f'<line class="{classes}" x1="{left:.1f}" x2="{right:.1f}" y1="{y:.1f}" y2="{y:.1f}"/>'


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="2" fill="{colour}"/>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, help="files written by `benchmarks.training --json`")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        arguments.output.write_text(chart([json.loads(path.read_text()) for path in arguments.reports]))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw these reports: {error!r}")


if __name__ == "__main__":
    main()
