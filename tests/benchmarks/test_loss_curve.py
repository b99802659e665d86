import json
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import _timing, _workload, loss_curve
from scripts import loss_chart

TINY = "--steps 20 --batch 4 --context 16 --layers 1 --hidden 64 --features 32 --experts 3 --lr 1e-2 --seeds 1"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(_workload, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_timing, "environment", lambda: {"card": "none"})


def test_both_precisions_learn_and_are_drawn(tmp_path):
    loss_curve.main([*TINY.split(), "--text", loss_curve.__file__, "--json", str(tmp_path / "loss.json")])
    report = json.loads((tmp_path / "loss.json").read_text())
    rounded, exact = report["runs"]
    assert exact["curve"][0] > 5 and exact["held_out"] < 4
    assert rounded["curve"] != exact["curve"] and rounded["held_out"] == pytest.approx(exact["held_out"], rel=0.02)
    lines = ElementTree.fromstring(loss_chart.chart(report)).findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [20, 20]


def test_a_run_that_would_not_round_is_refused(monkeypatch):
    exact = loss_curve.moe_experts
    monkeypatch.setattr(loss_curve, "quantize_fp8", lambda weight, trainable: weight)
    monkeypatch.setattr(loss_curve, "moe_experts", lambda *arguments, precision: exact(*arguments))
    with pytest.raises(SystemExit, match="in bfloat16 under precision='fp8'"):
        loss_curve.main([*TINY.split(), "--text", loss_curve.__file__])
