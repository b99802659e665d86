"""`moe_experts` under PyTorch's machinery (streams, graphs, the compiler, checkpointing), and its refusals."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from megablocks._ops import add_op_namespace_prefix
from megablocks.functional import ClampedSwiGLU, moe_experts
from tests.expert_checks import assert_same_bits, column_major
from tests.functional.experts_layer import assert_same_results, compare, expected_step, make_layer, step

fused_or_not = pytest.mark.parametrize("activation", ["silu", torch.sin], ids=["fused", "callable"])


@pytest.mark.gpu
def test_side_stream():
    layer = make_layer("cuda", biased=True)
    expected = step(layer)
    late = {name: torch.zeros_like(layer[name]) for name in ("x", "expert_ids", "expert_weights")}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for name, tensor in late.items():
            tensor.copy_(layer[name])
        results = step({**layer, **late})
    torch.cuda.synchronize()
    assert_same_results(results, expected)


@pytest.mark.gpu
def test_two_streams_at_once():
    layers = [make_layer("cuda", tokens=3000, hidden=512, features=256) for _ in range(2)]
    expected = [step(layer) for layer in layers]
    streams = [torch.cuda.Stream() for _ in layers]
    torch.cuda.synchronize()
    results = []
    for layer, stream in zip(layers, streams):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that both queues are full when they start
            results.append([step(layer) for _ in range(5)])
    torch.cuda.synchronize()
    for repeats, wanted in zip(results, expected):
        for result in repeats:
            assert_same_results(result, wanted)


@pytest.mark.gpu
def test_a_green_context_stays_current():
    layer = make_layer("cuda", tokens=700, biased=True)
    expected = step(layer)
    context = torch.cuda.GreenContext.create(num_sms=32, device_id=0)
    torch.cuda.synchronize()
    context.set_context()
    # Autograd's own thread stays in the primary context, where nothing orders its launches after forward's.
    with torch.autograd.set_multithreading_enabled(False):
        results = step(layer)
    torch.cuda.synchronize()
    context.pop_context()  # raises if another context has become current
    assert_same_results(results, expected)


@pytest.mark.gpu
def test_a_new_thread_has_no_context_yet():
    layer = make_layer("cuda", biased=True)
    expected = step(layer)
    with ThreadPoolExecutor(1) as thread:
        assert_same_results(thread.submit(step, layer).result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    layer = make_layer("cuda:1", biased=True)
    compare(step(layer), expected_step(layer), whole_experts=True)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_cuda_graph_follows_new_routing(dtype):
    layer = make_layer("cuda", tokens=700, biased=True, dtype=dtype)
    step(layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer)
    for low, high in [(0, 4), (2, 3), (-1, 6), (0, 4)]:
        layer["expert_ids"].random_(low, high)
        layer["x"].normal_()
        graph.replay()
        assert_same_results(results, step(layer))


@pytest.mark.gpu
@fused_or_not
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_never_waits_for_the_device(activation, dtype):
    layer = {**make_layer("cuda", biased=True, dtype=dtype), "activation": activation}
    step(layer)
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)  # about a quarter of a second
    busy = torch.cuda.current_stream().record_event()
    step(layer)
    assert not busy.query()


@pytest.mark.parametrize(
    "gate, activation",
    [("concatenated", "silu"), ("separate", torch.sin), ("interleaved", ClampedSwiGLU())],
    ids=["fused", "callable", "clamped"],
)
def test_compiles_whole_for_any_token_count(device, gate, activation):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" and activation == "silu" else "aot_eager")
    compiled = torch.compile(moe_experts, backend=counter, fullgraph=True)
    for tokens in (16, 17, 1000, 1100, 0):
        layer = {**make_layer(device, tokens=tokens, gate=gate, biased=True), "activation": activation}
        layer["w_down"] = column_major(layer["w_down"])
        assert_same_results(step(layer, function=compiled), step(layer))
    assert counter.frame_count <= 3  # the first size, any size, and none


def test_compiles_for_inference_under_autocast(device):
    torch.compiler.reset()
    layer = make_layer(device, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        out = torch.compile(moe_experts, backend="aot_eager", fullgraph=True)(**layer)
        assert_same_bits(out, moe_experts(**layer), "out")


class RecordOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith(add_op_namespace_prefix("")):
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("gate, biased", [("concatenated", False), ("separate", True)])
def test_opcheck(device, gate, biased):
    layer = make_layer(device, tokens=20, gate=gate, biased=biased)
    layer["w_down"] = column_major(layer["w_down"]) if biased else layer["w_down"]
    with RecordOperators() as recorder:
        step(layer)
    assert len(recorder.calls) >= 2
    for operator, args in recorder.calls:
        forward = not operator.name().endswith("backward")
        args = [a.detach().requires_grad_(forward and a.requires_grad) if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(operator, tuple(args))


@fused_or_not
def test_meta_tensors(activation):
    layer = {**make_layer("meta", biased=True), "activation": activation}
    for name, result in step(layer).items():
        assert result.is_meta and result.shape == layer.get(name, layer["x"]).shape


def test_activation_checkpointing(device):
    layer = make_layer(device)
    results = step(layer, function=lambda **arguments: checkpoint(moe_experts, use_reentrant=False, **arguments))
    assert_same_results(results, step(layer))


def test_second_derivative_is_refused(device):
    layer = make_layer(device)
    x = layer["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="second derivative"):  # the square keeps a detached gradient from raising
        (grad,) = torch.autograd.grad(moe_experts(**layer).sum() + x.square().sum(), x, create_graph=True)
        grad.sum().backward()


def test_backward_keeps_only_the_preact_and_the_routing(device):
    layer = make_layer(device, biased=True)
    given = {value.data_ptr() for value in layer.values() if torch.is_tensor(value)}
    saved = {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step(layer)
    rows, columns = layer["expert_ids"].numel(), layer["w_up"].shape[1]
    assert 0 <= sum(size for address, size in saved.items() if address not in given) - 2 * rows * columns <= 16 * rows


@pytest.mark.gpu
def test_held_memory_is_the_preact_plus_two_percent():
    layer = make_layer("cuda", tokens=16384, hidden=512, features=256, experts=32, top_k=8)
    for name in ("x", "expert_weights", "w_up", "w_down"):
        layer[name].requires_grad_()
    step(layer)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = moe_experts(**layer)
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before - out.nbytes
    assert held <= 1.02 * 16384 * 8 * 512 * 2


BAD_ARGUMENTS = [
    ("x", lambda x: x.tolist(), TypeError, "x: expected a tensor"),
    ("x", lambda x: x.long(), ValueError, "x: expected dtype"),
    ("x", lambda x: x[0, 0], ValueError, "x: expected shape"),
    ("x", lambda x: x[:, :64], ValueError, r"w_up: expected shape \[E, F, 64\], got \[4, 104, 72\]"),
    ("expert_ids", lambda ids: ids[1:], ValueError, "expert_ids: expected shape"),
    ("expert_ids", lambda ids: ids[:, 0], ValueError, "expert_ids: expected shape"),
    ("expert_ids", lambda ids: ids.float(), ValueError, "expert_ids: expected dtype"),
    ("expert_ids", lambda ids: ids.bool(), ValueError, "expert_ids: expected dtype"),
    ("expert_ids", lambda ids: ids.to("meta"), ValueError, "expert_ids: expected a tensor on"),
    ("expert_weights", lambda _: None, TypeError, "expert_weights: expected a tensor"),
    ("expert_weights", lambda weights: weights[:, :1], ValueError, "expert_weights: expected shape"),
    ("expert_weights", lambda weights: weights.long(), ValueError, "expert_weights: expected dtype"),
    ("w_up", lambda w: w[0], ValueError, "w_up: expected shape"),
    ("w_up", lambda w: w[:0], ValueError, "w_up: expected 1 to"),
    ("w_up", lambda w: w[:1].expand(2**15 + 1, -1, -1), ValueError, "w_up: expected 1 to"),
    ("w_up", lambda w: w.half(), ValueError, "w_up: expected dtype"),
    ("w_gate", lambda w: w[:, 1:], ValueError, "w_gate: expected shape"),
    ("w_down", lambda w: w.mT, ValueError, "w_down: expected shape"),
    ("w_down", lambda w: w.to("meta"), ValueError, "w_down: expected a tensor on"),
    ("up_bias", lambda bias: bias[0], ValueError, "up_bias: expected shape"),
    ("down_bias", lambda bias: bias.float(), ValueError, "down_bias: expected dtype"),
    ("activation", lambda _: "swish", ValueError, "activation: expected a callable or one of"),
    ("activation", lambda _: None, ValueError, "activation: expected a callable or one of"),
    ("gate", lambda _: True, ValueError, "gate: expected one of"),
]


@pytest.mark.parametrize("name, spoil, error, message", BAD_ARGUMENTS, ids=[case[0] for case in BAD_ARGUMENTS])
def test_bad_argument_is_refused_before_any_work(device, name, spoil, error, message):
    layer = make_layer(device, gate="separate", biased=True)
    layer[name] = spoil(layer.get(name))
    with RecordOperators() as recorder, pytest.raises(error, match=message):
        moe_experts(**layer)
    assert not recorder.calls


def test_other_refusals():
    layer = make_layer("cpu")
    with pytest.raises(ValueError, match="w_up: expected an even number of rows"):
        moe_experts(**{**layer, "w_up": layer["w_up"][:, 1:]})
    with pytest.raises(ValueError, match="gate: ClampedSwiGLU expects"):
        moe_experts(**{**layer, "gate": None}, activation=ClampedSwiGLU())
    with pytest.raises(ValueError, match="activation's result: expected shape"):
        moe_experts(**{**layer, "gate": None}, activation=torch.sin)
    with pytest.raises(ValueError, match="activation's result: expected shape"):
        moe_experts(**layer, activation=lambda gate: gate[:, :1])
    with pytest.raises(TypeError, match="activation's result: expected a tensor"):
        moe_experts(**layer, activation=lambda gate: None)
    with pytest.raises(ValueError, match="limit: expected a positive number"):
        ClampedSwiGLU(limit=float("nan"))
    too_many = {name: layer[name][:1].expand(2**30, -1) for name in ("x", "expert_ids", "expert_weights")}
    with pytest.raises(ValueError, match="expert_ids: expected at most"):
        moe_experts(**{**layer, **too_many})
