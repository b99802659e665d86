"""The sweep's checks and its report, in Triton's interpreter."""

import argparse

import pytest
import torch

from benchmarks import _timing, _workload

pytest.importorskip("triton")
from benchmarks import triton_sweep
from megablocks.backend.triton._plans import TILES, Tiles


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_the_sweep_prints_rows_of_the_fastest_sound_tiles(monkeypatch, capsys):
    def normal(*shape, fan_in=1):
        return (torch.randn(shape) * fan_in**-0.5).half()

    def take_turns(contenders, **_):
        if "rows" in contenders:
            contenders["rows"]()
        return {key: {broken: 0.5, sound: 1, "rows": 3}.get(key, 2) for key in contenders}

    sound, broken = Tiles(32, 64, 32, 4, 2, descriptors=True), Tiles(32, 64, 32, 4, 99)
    monkeypatch.setattr(_workload, "DEVICE", "cpu")
    for module in (_workload, triton_sweep):
        monkeypatch.setattr(module, "normal", normal)
    monkeypatch.setattr(triton_sweep, "compile_all", lambda launches, _: {key: broken not in key for key in launches})
    monkeypatch.setattr(_timing, "take_turns", take_turns)
    shapes = [("tiny", _workload.Shape(6, 32, 32, 1, 1))]
    triton_sweep.sweep(argparse.Namespace(shapes=shapes, formats=["fp8"], tiles=[sound, broken], rounds=1))
    report = capsys.readouterr().out
    rows = eval("{" + report.split("]:")[1].split("A step")[0] + "}")
    assert rows == {**TILES["gfx942"], **dict.fromkeys(["activated", "activation_grad", "small", "packed"], sound)}
    assert report.count("no compile") == 10 and report.count("not timed") == 2 and "WRONG" not in report
    assert report.split()[-4:] == ["1.00", "|", "1.50", "|"]


def test_one_fault_rules_a_tile_out_and_long_products_count_more():
    a, b, c = (Tiles(rows, 64, 32, 4, 2) for rows in (32, 64, 128))
    long = triton_sweep.Result("matmul", a, {a: 1.3, b: 1.2, c: 1.0}, {}, 0.3)
    short = triton_sweep.Result("matmul", a, {a: 1.0, b: 1.2}, {c: "WRONG by 1"}, 0.1)
    assert triton_sweep.best_rows([long, short]) == {"matmul": b}


def test_a_wrong_result_is_a_fault():
    expected = [torch.ones(2, 4)]
    assert triton_sweep.fault(lambda: [torch.ones(2, 4)], expected) is None
    assert triton_sweep.fault(lambda: [torch.ones(2, 4).triu()], expected) == "WRONG by 0.5"
