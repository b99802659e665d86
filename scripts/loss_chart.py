"""Draws the JSON of benchmarks/loss_curve.py as an SVG chart: the training loss of each run.

python -m scripts.loss_chart loss.json --output docs/fp8-loss.svg
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

from .chart import BOTTOM, HEIGHT, LEFT, RIGHT, STYLE, TOP, WIDTH, _bar, _line, _text

COLOURS = {"bfloat16": "#3b6fb6", "fp8": "#e8590c"}


def chart(report: dict[str, Any]) -> str:
    """The loss is on a logarithmic scale, which gives the end of training more room."""
    runs, steps = report["runs"], report["sizes"]["steps"]
    losses = [loss for run in runs for loss in run["curve"]]
    low, high = math.floor(2 * math.log2(min(losses))), math.floor(2 * math.log2(max(losses))) + 1  # in half octaves

    def height(loss: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (2 * math.log2(loss) - low) / (high - low)

    note = f"Nats a byte, by step; one line for each seed. {report['environment']['card']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}">',
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{WIDTH}" height="{HEIGHT}" rx="8"/>',
        _text(20, 30, "Training loss in FP8 and in bfloat16", "title", "start"),
        _text(20, 50, note, "faint", "start"),
    ]
    for index, (precision, colour) in enumerate(COLOURS.items()):
        ends = ", ".join(f"{run['held_out']:.4f}" for run in runs if run["precision"] == precision)
        x = 20 + 400 * index
        parts += [_bar(x, 66, 12, 12, colour), _text(x + 18, 76, f"{precision}: held out {ends}", "", "start")]
    for tick in (2 ** (each / 2) for each in range(low, high + 1)):
        y = height(tick)
        parts += [_line(LEFT, RIGHT, y, "grid"), _text(LEFT - 8, y + 4, f"{tick:.2f}", "faint small", "end")]
    parts += [_text(LEFT + (RIGHT - LEFT) * n / 4, BOTTOM + 20, str(steps * n // 4), "faint small") for n in range(5)]
    for run in runs:
        width = (RIGHT - LEFT) / len(run["curve"])  # each point is the mean of this many steps
        points = " ".join(f"{LEFT + width * (n + 0.5):.1f},{height(loss):.1f}" for n, loss in enumerate(run["curve"]))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[run["precision"]]}" opacity=".8"/>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="a file written by `benchmarks.loss_curve --json`")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        arguments.output.write_text(chart(json.loads(arguments.report.read_text())))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw this report: {error!r}")


if __name__ == "__main__":
    main()
