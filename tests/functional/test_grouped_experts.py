"""`grouped_experts` against the layer's formula, with each row as a token that has one slot."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.functional import ClampedSwiGLU, dequantize_mxfp4, grouped_experts, quantize_mxfp4
from tests.checks import assert_rows_close, dirty_memory
from tests.expert_checks import assert_same_bits, column_major
from tests.functional.experts_layer import compare, step
from tests.functional.sorted_layer import COUNTS, sorted_formula, sorted_layer


def check(layer, function=grouped_experts, trained=None):
    grad = torch.randn_like(layer["rows"])
    grad[int(layer["counts"].long().sum()) :] = torch.nan
    wide = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in layer.items()}
    expected = step(wide, grad.double(), function=sorted_formula, trained=trained)
    dirty_memory(grad.device)
    results = step(layer, grad, function=function, trained=trained)
    compare(results, expected, whole_experts=True)
    return results


@pytest.mark.parametrize(
    "gate, activation, biased, weighted",
    [
        ("concatenated", "silu", False, True),
        ("interleaved", ClampedSwiGLU(), True, True),
        ("separate", "gelu", True, False),
        (None, "relu2", False, False),
        ("separate", torch.sin, True, True),
    ],
    ids=["silu", "clamped", "gelu", "ungated", "callable"],
)
def test_results_and_gradients(kernel_device, gate, activation, biased, weighted):
    layer = {**sorted_layer(kernel_device, weighted=weighted, gate=gate, biased=biased), "activation": activation}
    results = check(layer)
    with torch.no_grad():
        assert_same_bits(grouped_experts(**layer), results["out"], "without autograd")


@given(
    counts=st.lists(st.sampled_from([0, 9, 63, 64, 65, 128, 129, 300]), min_size=1, max_size=6),
    spare=st.sampled_from([0, 1, 200]),
    widths=st.tuples(st.sampled_from([40, 64, 264]), st.sampled_from([40, 100, 136])),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    transposed=st.booleans(),
)
def test_any_sizes(device, counts, spare, widths, dtype, transposed):
    torch.manual_seed(0)
    layer = sorted_layer(device, counts, spare, dtype=dtype, hidden=widths[0], features=widths[1], biased=True)
    if transposed:
        layer.update(w_up=column_major(layer["w_up"]), w_down=column_major(layer["w_down"]))
    check(layer)


@pytest.mark.parametrize("trained", ["rows", "row_weights", "w_up", "w_down", "up_bias", "down_bias"])
def test_one_gradient_alone(device, trained):
    check(sorted_layer(device, biased=True), trained=[trained])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8, torch.uint32], ids=str)
def test_counts_of_any_dtype_on_either_device(device, dtype):
    layer = sorted_layer(device)
    for where in (device, "cpu"):
        check({**layer, "counts": layer["counts"].to(dtype).repeat_interleave(2).to(where)[::2]})


def test_row_weights_in_16_bits_and_strided(device):
    layer = sorted_layer(device)
    check({**layer, "row_weights": layer["row_weights"].half().repeat_interleave(2)[::2]})


def test_mxfp4(device):
    layer = sorted_layer(device, hidden=64, features=96, dtype=torch.bfloat16, biased=True)
    packed = {name: quantize_mxfp4(layer[name]) for name in ("w_up", "w_down")}
    expected = sorted_formula(**{**layer, **{name: dequantize_mxfp4(weight) for name, weight in packed.items()}})
    assert_rows_close(grouped_experts(**{**layer, **packed}), expected)


@pytest.mark.parametrize("activation", ["silu", torch.sin], ids=["fused", "callable"])
def test_compiles_whole(device, activation):
    torch.compiler.reset()
    compiled = torch.compile(grouped_experts, fullgraph=True, backend="aot_eager", dynamic=True)
    for counts in (COUNTS, [3, 60, 0, 9]):
        check({**sorted_layer(device, counts, biased=True), "activation": activation}, compiled)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_counts():
    layer = sorted_layer("cuda", spare=0)
    step(layer, function=grouped_experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, function=grouped_experts)
    for counts in ([0, 0, 0, 0], [100, 3, 0, 75], [1, 2, 3, 4]):
        layer["counts"].copy_(torch.tensor(counts))
        graph.replay()
        for name, expected in step(layer, function=grouped_experts).items():
            assert torch.equal(results[name], expected), name


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_never_waits_for_the_device(where):
    layer = sorted_layer("cuda")
    layer["counts"] = layer["counts"].to(where)
    step(layer, function=grouped_experts)
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    busy = torch.cuda.current_stream().record_event()
    step(layer, function=grouped_experts)
    assert not busy.query()


@pytest.mark.parametrize(
    "name, spoil, message",
    [
        ("rows", lambda rows: rows[None], "rows: expected shape"),
        ("rows", lambda rows: rows.long(), "rows: expected dtype"),
        ("counts", lambda counts: None, "counts: expected a tensor"),
        ("counts", lambda counts: counts.tolist(), "counts: expected a tensor"),
        ("counts", lambda counts: counts[1:], r"counts: expected shape \[4\]"),
        ("counts", lambda counts: counts.float(), "counts: expected dtype"),
        ("counts", lambda counts: counts.to("meta"), "counts: expected a tensor on the CPU or on"),
        ("counts", lambda counts: counts.cpu() + 2, "counts: expected a sum of at most the 183 rows, got 186"),
        ("counts", lambda counts: counts.cpu() - 1, "counts: expected sizes of 0 or more, got -1"),
        ("row_weights", lambda weights: weights[:, None], "row_weights: expected shape"),
        ("row_weights", lambda weights: weights[1:], "row_weights: expected shape"),
        ("row_weights", lambda weights: weights.int(), "row_weights: expected dtype"),
        ("w_down", lambda weight: weight.mT, "w_down: expected shape"),
    ],
)
def test_bad_arguments(device, name, spoil, message):
    layer = sorted_layer(device)
    with pytest.raises((TypeError, ValueError), match=message):
        grouped_experts(**{**layer, name: spoil(layer[name])})
