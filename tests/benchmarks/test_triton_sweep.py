"""The sweep's checks and its report, in Triton's interpreter."""

import math

import pytest
import torch

from benchmarks import _timing, _workload

pytest.importorskip("triton")
from benchmarks import triton_sweep


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_only_sound_candidates_are_timed(monkeypatch):
    def normal(*shape, fan_in=1):
        return (torch.randn(shape) * fan_in**-0.5).half()

    sound, broken = triton_sweep.Tiles(32, 64, 32, 4, 2, descriptors=True), triton_sweep.Tiles(32, 64, 32, 4, 99)
    monkeypatch.setattr(_workload, "DEVICE", "cpu")
    for module in (_workload, triton_sweep):
        monkeypatch.setattr(module, "normal", normal)
    monkeypatch.setattr(triton_sweep, "compile_all", lambda launches, _: {key: broken not in key for key in launches})
    monkeypatch.setattr(_timing, "take_turns", lambda turns, **_: {key: 1 if key == sound else 2 for key in turns})
    rows = triton_sweep.measure(_workload.Workload(_workload.Shape(12, 32, 16, 2, 2)), [sound, broken], 1, {})
    assert [row[4] for row in rows] == ["best", "table", "did not compile"] * 6 + ["table", "best"]
    assert [row[3] for row in rows[-2:]] == [1, 0.5] and math.isnan(rows[2][2])


def test_a_wrong_result_is_a_fault():
    expected = [torch.ones(2, 4)]
    assert triton_sweep.fault(lambda: [torch.ones(2, 4)], expected) is None
    assert triton_sweep.fault(lambda: [torch.ones(2, 4).triu()], expected) == "WRONG by 0.5"
