from xml.etree import ElementTree

import pytest

from scripts.chart import SERIES, chart


def report(**shapes):
    shape = {"tokens": 64, "features": 32, "experts": 8, "top_k": 2}
    runs = [
        {"name": name, "shape": shape, "contenders": {key: {"flops": 1e12 * rate} for key, rate in rates.items()}}
        for name, rates in shapes.items()
    ]
    return {"environment": {"card": "A <card>", "torch": "2.11"}, "runs": runs}


def heights(svg, name):
    bars = [element for element in ElementTree.fromstring(svg) if element.get("fill") == SERIES[name][1]]
    return [float(bar.get("height")) for bar in bars[1:]]  # the first is the legend's


def test_bars_are_to_scale_and_a_shape_comes_from_its_last_report():
    first = report(a={"ours": 100, "transformers": 50}, b={"ours": 300, "bound": 400})
    svg = chart([first, report(a={"ours": 600, "sonicmoe": 150})])
    (a, b), (peer,) = heights(svg, "ours"), heights(svg, "sonicmoe")
    assert (a / peer, b / peer) == pytest.approx((4, 2), rel=0.01)
    assert "transformers" not in svg


def test_nothing_to_draw():
    with pytest.raises(ValueError, match="expected results"):
        chart([report(a={"bound": 400})])


def test_times_from_graphs_are_preferred():
    drawn = report(a={"ours": 100, "sonicmoe": 100})
    drawn["runs"][0]["contenders"]["sonicmoe"].update(seconds=3, graph_seconds=2)
    (ours,), (peer,) = (heights(chart([drawn]), name) for name in ("ours", "sonicmoe"))
    assert peer / ours == pytest.approx(1.5, rel=0.01)
