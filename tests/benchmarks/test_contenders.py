"""What the benchmarks time must be the layer that they claim, so each runs here on a small shape."""

import argparse
import shutil
import sys
from pathlib import Path

import pytest
import torch

import megablocks
from benchmarks import (
    _baseline,
    _breakdown,
    _contenders,
    _formats,
    _timing,
    _workload,
    decode,
    frozen,
    host,
    sweep,
    training,
)
from benchmarks._workload import Shape, Workload, compare

SHAPE = Shape(133, 64, 32, 8, 2)
on_cpu = pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)  # on a GPU the baseline would compile Triton


@pytest.fixture(autouse=True)
def small_and_untimed(monkeypatch, device):
    monkeypatch.setattr(_workload, "DEVICE", device)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    if device.type == "cpu":
        for timer in ("take_turns", "take_turns_in_graphs", "host_times"):
            monkeypatch.setattr(_timing, timer, lambda contenders, **options: dict.fromkeys(contenders, 1.0))
        monkeypatch.setattr(_timing, "wall_time", lambda call: float(bool(call())))
        monkeypatch.setattr(_timing, "launches", lambda call, repeats: [call()] * repeats)
        monkeypatch.setattr(_timing, "start_counting_memory", lambda: lambda statistic: 1)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A copy of the package's Python, in another operator namespace."""
    folder = tmp_path_factory.mktemp("baseline") / "megablocks"
    shutil.copytree(Path(megablocks.__file__).parent, folder, ignore=shutil.ignore_patterns("*.so"))
    ops = folder / "_ops.py"
    ops.write_text(ops.read_text().replace('"_megablocks"', '"_megablocks_baseline"'))
    yield _baseline.load(str(folder))
    for name in [name for name in sys.modules if name.startswith("megablocks_baseline")]:
        del sys.modules[name]


def marked(name):
    return pytest.param(name, marks=[pytest.mark.transformers] if name == "transformers" else [])


@pytest.mark.parametrize("name", [*_contenders.OURS, *map(marked, _contenders.PEERS)])
def test_every_gradient_of_a_contender_matches_float32(name):
    if name.startswith(("transformers", "sonicmoe")):
        pytest.importorskip(name.removesuffix("-layer"))
    result = training.measure(Workload(SHAPE, "router"), [name], None, rounds=1, graphs=False)[name]
    bound = 0.3 if name in _contenders.IN_FP8 else training.TOLERANCE  # in rows this short, roundings do not even out
    assert 0 < result["output_error"] < bound and 0 < result["gradient_error"] < bound
    assert set(result["median_errors"]) < {name for name, _, _ in training.MEDIAN_COLUMNS}
    assert 0 < result["median_errors"]["x"] <= result["gradient_error"]


def test_the_fp8_contenders_are_compared_with_ours():
    results = training.measure(Workload(Shape(300, 256, 256, 2, 2)), ["ours", *_contenders.IN_FP8], None, 1, False)
    training.exit_if_wrong([{"name": "small", "contenders": results}])
    assert all(results[name]["over_16_bits"] > 0 for name in _contenders.IN_FP8)


@on_cpu
def test_the_fp8_peer_matches_float32(monkeypatch):
    """torch has its product on GPUs alone. Here its meta kernel checks the operands, and a loop multiplies them."""
    real = torch._scaled_grouped_mm

    def product(*operands, out_dtype):
        out = real(*(each.to("meta") for each in operands), out_dtype=out_dtype)
        rows, weights, row_scales, weight_scales, ends = operands
        groups = (rows.float() * row_scales[:, None]).tensor_split(ends[:-1].tolist())
        results = [group @ weight.float() * scales for group, weight, scales in zip(groups, weights, weight_scales)]
        return torch.cat(results).view(out.shape).to(out.dtype)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", product)
    work = Workload(Shape(20, 256, 128, 4, 2))
    with torch.no_grad():
        assert 0.01 < decode.examine(decode.fp8_peer(work), decode.batches_of(work, 20)[0])[1] < training.FP8_TOLERANCE


@pytest.mark.parametrize("own_router", [False, True])
def test_a_gradient_that_cannot_be_matched_is_an_error(own_router):
    expected = Workload(SHAPE, "router").expected(own_router)
    assert set(expected) == {"out", "x", "router" if own_router else "expert_weights", "w_up", "w_down"}
    missing = {name: tensor for name, tensor in expected.items() if name != "w_up"}
    for results in (missing, {**expected, "w1": expected["w_up"]}, {**expected, "w_up": expected["w_up"][:1]}):
        with pytest.raises(ValueError, match="results: expected"):
            compare(results, expected)


def test_float32_results_do_not_depend_on_the_size_of_a_part(monkeypatch):
    work = Workload(SHAPE)
    whole = work.expected()
    monkeypatch.setattr(_workload, "_PART", 50)
    assert max(rows.max() for rows in compare(work.expected(), whole).values()) < 1e-5


def test_sonicmoes_order_of_rows_is_undone():
    w_up = Workload(SHAPE).w_up
    interleaved = _contenders._interleaved(w_up)
    assert torch.equal(interleaved[:, 1], w_up[:, SHAPE.features])
    assert torch.equal(_contenders._from_interleaved({"w_up": interleaved})["w_up"], w_up)


@on_cpu
def test_host_time_of_two_builds(baseline):
    results = host.measure(Workload(SHAPE, "router"), baseline, rounds=1)
    twins = [name + suffix for name in host.CONTENDERS for suffix in ("", ", baseline")]
    assert set(results) == {"dense", "dmoe-attached", "dmoe-all", *twins}
    training.exit_if_wrong([{"name": "small", "contenders": results}])
    twin = _contenders.build("ours", Workload(SHAPE), baseline)["ours, baseline"]
    assert twin.forward.func is baseline.functional.moe_experts is not megablocks.functional.moe_experts


@on_cpu
@pytest.mark.parametrize(
    "weights, others", [("bfloat16", ["grouped-mm"]), ("mxfp4", ["mxfp4", "mxfp4, baseline", "mxfp4, batch-invariant"])]
)
@torch.no_grad()
def test_decoding_layers_match_float32(baseline, weights, others):
    arguments = argparse.Namespace(tokens=[3], rounds=1, no_peer=False, dmoe=True, invariant=True, baseline=baseline)
    arguments.fp8_peer = False
    arguments.weights, arguments.host, work = [weights], True, Workload(SHAPE, "router")
    rows = list(decode.measure(work, decode.build_layers(work, arguments), 1e12, arguments))
    always = ["bfloat16", "bfloat16, baseline", "bfloat16, batch-invariant", "dmoe", "dmoe, baseline"]
    assert {row[0] for row in rows} == {*always, *others}
    assert all(len(row) == len(decode.HEADER) and 0 < row[-1] < 100 * training.TOLERANCE for row in rows)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch, device):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(_timing, "print_environment", lambda: None)
        monkeypatch.setattr(_timing, "copy_bandwidth", lambda: 1e12)
        monkeypatch.setattr(_breakdown, "capture", lambda calls: argparse.Namespace(replay=calls))
        monkeypatch.setattr(_breakdown, "_launches", lambda calls: [("void a::b<1>(c)", 1, 0) for _ in calls])


@pytest.mark.parametrize("weights", [["mxfp4", "int4", "fp8"], ["fp8-precision"]], ids=["exact", "precision"])
@pytest.mark.parametrize("benchmark_module", [decode, frozen], ids=["decode", "frozen"])
def test_each_format_is_timed_and_broken_down(as_if_on_a_gpu, benchmark_module, weights, capsys):
    """The benchmark exits with an error when a result is too far from float32."""
    benchmark_module.main(["--shapes=8,256,128,4,2", "--tokens=40", "--rounds=1", "--breakdown", "--weights", *weights])
    tables = capsys.readouterr().out.split("\n\n")[-2:]
    for table in tables:
        assert {line.split()[1] for line in table.splitlines() if line.startswith("| ")} > {"bfloat16", *weights}


@on_cpu
@pytest.mark.parametrize("benchmark_module", [decode, frozen], ids=["decode", "frozen"])
def test_a_wrong_format_fails_the_benchmark(as_if_on_a_gpu, benchmark_module, monkeypatch):
    monkeypatch.setitem(_formats.FORMATS, "int4", ("int4", {"activation": "relu2"}))
    with pytest.raises(SystemExit, match="Too far from float32 in some row: int4 on"):
        benchmark_module.main(["--shapes=8,64,32,4,2", "--tokens=40", "--weights=int4"])


def test_sweep_compares_like_with_like():
    run = sweep.measure(SHAPE, "skewed", dynamic=False, rounds=1)
    differences = [result["difference"] for key in ("steps", "products") for result in run[key].values()]
    assert len(differences) == 8 and max(differences) < sweep.TOLERANCE


def test_skewed_routing_gives_a_tenth_of_the_experts_half_the_slots():
    counts = Workload(Shape(4096, 8, 8, 40, 2), "skewed").expert_ids.flatten().bincount()
    assert float(counts.topk(4).values.sum() / counts.sum()) == pytest.approx(0.5, abs=0.02)
