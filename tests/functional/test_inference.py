"""`moe_experts` without gradients: the streaming kernels, MXFP4 weights, and the changes between kernels."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megablocks.functional import ClampedSwiGLU, MXFP4Weight, dequantize_mxfp4, moe_experts, quantize_mxfp4
from tests.checks import assert_rows_close, dirty_memory
from tests.functional.experts_layer import formula

FUNCTIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu2"]
STORAGES = ["linear", "transposed", "mxfp4"]
GATES = ["concatenated", "interleaved", "separate", None]


@dataclasses.dataclass
class Layer:
    device: object
    storage: str = "linear"
    gate: object = "concatenated"
    activation: object = "silu"
    bias: bool = True
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 128
    features: int = 320
    experts: int = 6

    def __post_init__(self):
        columns = self.features * (2 if self.gate in ("concatenated", "interleaved") else 1)
        self.w_up, self.w_down = self.weight(columns, self.hidden), self.weight(self.hidden, self.features)
        self.w_gate = self.weight(columns, self.hidden) if self.gate == "separate" else None
        self.up_bias = self.randn(self.experts, columns) if self.bias else None
        self.down_bias = self.randn(self.experts, self.hidden) if self.bias else None

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def weight(self, outputs, inputs):
        weight = self.randn(self.experts, outputs, inputs) * inputs**-0.5
        if self.storage == "mxfp4":  # neighbouring blocks get different scales
            spread = 2.0 ** torch.randint(-2, 2, (self.experts, outputs, inputs // 32), device=self.device)
            return quantize_mxfp4(weight * spread.repeat_interleave(32, -1))
        return weight.mT.contiguous().mT if self.storage == "transposed" else weight

    def inputs(self, tokens, top_k=2):
        """Ids repeat within a token, and some are -1 or E."""
        ids = torch.randint(-1, self.experts + 1, (tokens, top_k), device=self.device)
        ids[:1, :1] = self.experts - 1
        return self.randn(tokens, self.hidden), ids, torch.rand(tokens, top_k, device=self.device) + 0.5

    def __call__(self, x, ids, weights):
        options = {name: getattr(self, name) for name in ("w_gate", "up_bias", "down_bias", "activation")}
        gate = "concatenated" if self.gate == "separate" else self.gate
        return moe_experts(x, ids, weights, self.w_up, self.w_down, gate=gate, **options)

    def expected(self, x, ids, weights):
        tensors = {name: getattr(self, name) for name in ("w_up", "w_down", "w_gate", "up_bias", "down_bias")}
        packed = {name: dequantize_mxfp4(w, torch.float32) for name, w in tensors.items() if isinstance(w, MXFP4Weight)}
        return formula(x, ids, weights, **{**tensors, **packed}, activation=self.activation, gate=self.gate)

    def check(self, *inputs):
        dirty_memory(self.device)
        assert_rows_close(self(*inputs), self.expected(*inputs))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("storage", STORAGES)
def test_layouts(device, storage, gate):
    layer = Layer(device, storage, gate)
    for tokens in (1, 6, 20, 100, 300, 1500, 9001) if device.type == "cuda" else (7,):
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("gate", GATES)
def test_mxfp4_in_float16(kernel_device, gate):
    layer = Layer(kernel_device, "mxfp4", gate, dtype=torch.float16, features=96, experts=3)
    layer.check(*layer.inputs(9))


@pytest.mark.parametrize("activation", [*FUNCTIONS, ClampedSwiGLU(1.702, 1.0), ClampedSwiGLU(0.5, 2.0)], ids=str)
@pytest.mark.parametrize("storage", ["linear", "mxfp4"])
def test_activations(device, storage, activation):
    layer = Layer(device, storage, "interleaved", activation, bias=False)
    for tokens in (3, 1500) if device.type == "cuda" else (3,):
        layer.check(*layer.inputs(tokens))


@pytest.mark.gpu
@settings(max_examples=60)
@given(
    storage=st.sampled_from(STORAGES),
    gate=st.sampled_from(GATES),
    half=st.booleans(),
    widths=st.tuples(st.integers(4, 90), st.integers(4, 90)),
    experts=st.integers(1, 40),
    tokens=st.integers(1, 20) | st.integers(1, 700),
    top_k=st.integers(1, 8),
)
def test_any_size(storage, gate, half, widths, experts, tokens, top_k):
    hidden, features = (width * (32 if storage == "mxfp4" else 8) for width in widths)
    dtype = torch.float16 if half and storage != "mxfp4" else torch.bfloat16
    layer = Layer(torch.device("cuda"), storage, gate, dtype=dtype, hidden=hidden, features=features, experts=experts)
    layer.check(*layer.inputs(tokens, top_k))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", STORAGES)
def test_every_group_size_on_one_expert(storage):
    layer = Layer(torch.device("cuda"), storage, experts=128)
    for tokens in (*range(1, 35), 63, 64, 65, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025):
        x, ids, weights = layer.inputs(tokens, 1)
        layer.check(x, torch.full_like(ids, 3), weights)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, top_k, experts", [(1100, 3, 600), (8192, 4, 5), (11000, 3, 600), (9, 600, 3)])
def test_mxfp4_after_every_form_of_the_sort(tokens, top_k, experts):
    layer = Layer(torch.device("cuda"), "mxfp4", hidden=64 if experts > 5 else 3200, features=64, experts=experts)
    layer.check(*layer.inputs(tokens, top_k))


@pytest.mark.hopper
@pytest.mark.parametrize("storage", ["linear", "mxfp4"])
def test_launches_and_memory(storage):
    layer = Layer(torch.device("cuda"), storage)
    # Packed weights add a launch that gathers the rows, or under many rows two that expand the weights.
    for tokens, most, more_if_packed in [(1, 3, 0), (100, 4, 1), (2**14, 4, 2), (2**14 + 1, 5, 2)]:
        inputs = layer.inputs(tokens)
        allocated = torch.cuda.memory_allocated()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            layer(*inputs)
            torch.cuda.synchronize()
        launches = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        assert 0 < len(launches) <= most + (storage == "mxfp4") * more_if_packed
        assert torch.cuda.memory_allocated() == allocated


@pytest.mark.parametrize("ids_dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_routing_of_any_dtype_and_stride(device, ids_dtype):
    layer = Layer(device)
    x, ids, weights = layer.inputs(5, 4)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        layer.check(x, ids.to(ids_dtype), weights.to(dtype))
    layer.check(x.T.contiguous().T, ids.to(ids_dtype)[:, ::2], weights.T.contiguous().T[:, :2])


def test_ids_that_would_wrap_in_32_bits_are_skipped(device):
    layer = Layer(device)
    x, _, weights = layer.inputs(2)
    layer.check(x, torch.tensor([[2**32, 1], [1 - 2**32, 2**31]], device=device), weights)


def test_views_and_awkward_sizes(device):
    layer = Layer(device, "linear", "separate")
    x, ids, weights = layer.inputs(3)
    layer.w_up = F.pad(layer.w_up, (8, 16, 1, 2))[:, 1:-2, 8:-16]  # the two differ in their strides
    layer.down_bias = layer.down_bias.T.contiguous().T
    layer.check(x, ids, weights)
    layer.w_down = layer.w_down.mT.contiguous().mT
    layer.check(x, ids, weights)
    layer.check(F.pad(x.flatten(), (1, 0))[1:].view_as(x), ids, weights)
    layer.w_gate = layer.w_gate.mT.contiguous().mT
    layer.check(x, ids, weights)
    for storage in ("linear", "transposed"):
        odd = Layer(device, storage, hidden=65, features=100)
        odd.check(*odd.inputs(3))
    odd = Layer(device, "mxfp4", hidden=96, features=160)  # a row has an odd number of blocks
    for tokens in (3, 200):
        odd.check(*odd.inputs(tokens))


def test_unaligned_mxfp4(device):
    layer = Layer(device, "mxfp4")
    blocks, scales = (F.pad(t.flatten(), (1, 0))[1:].view_as(t) for t in (layer.w_up.blocks, layer.w_up.scales))
    for weight in (MXFP4Weight(blocks, layer.w_up.scales), MXFP4Weight(layer.w_up.blocks, scales)):
        layer.w_up = weight
        for tokens in (2, 600):
            layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("storage", STORAGES)
def test_no_work(device, storage):
    layer = Layer(device, storage)
    assert layer(*layer.inputs(0)).shape == (0, layer.hidden)
    x, ids, weights = layer.inputs(3)
    assert not layer(x, ids[:, :0], weights[:, :0]).any()
    assert not layer(x, torch.full_like(ids, -1), weights * torch.nan).any()


@pytest.mark.parametrize("tokens", [6, 600])
@pytest.mark.parametrize("storage", STORAGES)
def test_nan_stays_in_its_token_and_its_expert(device, storage, tokens):
    layer = Layer(device, storage)
    x, ids, weights = layer.inputs(tokens)
    ids[ids == 2] = 3
    clean = layer(x, ids, weights)
    x[1] = torch.nan
    for weight in (layer.w_up, layer.w_down):
        weight.scales[2].fill_(255) if storage == "mxfp4" else weight[2].fill_(torch.nan)
    others = torch.arange(tokens, device=device) != 1
    assert torch.equal(layer(x, ids, weights)[others], clean[others])


@pytest.mark.parametrize("tokens", [2, 600])
@pytest.mark.parametrize("shift", [-30, 12, 30])
def test_mxfp4_scales_far_from_one(device, shift, tokens):
    layer = Layer(device, "mxfp4", None, "relu", bias=False)
    layer.w_up.scales.add_(shift % 256)
    layer.check(*layer.inputs(tokens))


def test_mxfp4_nan_scale_gives_nan(kernel_device):
    layer = Layer(kernel_device, "mxfp4", dtype=torch.float16 if kernel_device.type == "cpu" else torch.bfloat16)
    layer.w_down.scales[:, 5, 1] = 255
    for tokens in (1, 600) if kernel_device.type == "cuda" else (1,):
        out = layer(*layer.inputs(tokens))[0]
        assert out.isnan().nonzero().flatten().tolist() == [5]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 24, 400])
@pytest.mark.parametrize("storage", STORAGES)
def test_repeatable_on_a_side_stream_and_in_a_graph(storage, tokens):
    layer = Layer(torch.device("cuda"), storage, hidden=1024, features=512)
    inputs = layer.inputs(tokens, 4)

    def chain():  # each call reads the one before, and takes over its scratch memory
        x = inputs[0]
        for _ in range(4):
            x = layer(x, inputs[1], inputs[2] / 8)
        return x

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = chain()
        assert all(torch.equal(chain(), first) for _ in range(20))
    with torch.cuda.graph(graph, stream=stream):
        out = chain()
    for old, new in zip(inputs, layer.inputs(tokens, 4)):
        old.copy_(new)
    graph.replay()
    assert torch.equal(out, chain()) and not torch.equal(out, first)


@pytest.mark.large
def test_weights_past_two_to_the_31_elements():
    layer = Layer(torch.device("cuda"), hidden=2048, features=1024, experts=1, bias=False)
    x, ids, weights = layer.inputs(2)
    expected = layer.expected(x, torch.zeros_like(ids), weights)
    big = [torch.empty(1024, *weight.shape[1:], dtype=x.dtype, device="cuda") for weight in (layer.w_up, layer.w_down)]
    big[0][-1], big[1][-1] = layer.w_up[0], layer.w_down[0]
    assert_rows_close(moe_experts(x, torch.full_like(ids, 1023), weights, *big), expected)


@pytest.mark.parametrize("storage", ["linear", "mxfp4"])
def test_one_compiled_graph_serves_every_batch(device, storage):
    layer = Layer(device, storage, "interleaved", ClampedSwiGLU())
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: layer(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (11, 17, 600):
            inputs = layer.inputs(tokens)
            assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize("tokens", [2, 60])
def test_batch_dimensions(device, tokens):
    layer = Layer(device)
    inputs = layer.inputs(2 * tokens)
    x, ids, weights = (tensor.unflatten(0, (2, tokens)) for tensor in inputs)
    expected = layer(*inputs).unflatten(0, (2, tokens))
    assert torch.equal(layer(x, ids, weights), expected)
    assert torch.equal(layer(x, ids.mT.contiguous().mT, weights), expected)
    layer.check(*(tensor[:1] for tensor in inputs))
    assert torch.equal(layer(x[0, 0], ids[0, 0], weights[0, 0]), layer(x[0, :1], ids[0, :1], weights[0, :1])[0])


@pytest.mark.parametrize("name", ["expert_ids", "expert_weights", "w_up", "w_down", "w_gate", "up_bias", "down_bias"])
@pytest.mark.parametrize("gate", ["concatenated", "separate"])
def test_the_compiled_call_lets_no_bad_argument_through(device, gate, name):
    layer = Layer(device, gate=gate)
    good = dict(zip(["x", "expert_ids", "expert_weights"], layer.inputs(2)), w_up=layer.w_up, w_down=layer.w_down)
    good.update(w_gate=layer.w_gate, up_bias=layer.up_bias, down_bias=layer.down_bias)
    value = layer.w_up if good[name] is None else good[name]
    longer = [torch.cat([value, value], dim) for dim in range(value.dim())]
    dtype = {"expert_ids": torch.float16, "expert_weights": torch.int32}.get(name, torch.float16)
    elsewhere = value.to("cpu" if device.type == "cuda" else "meta")
    if gate == "separate" and name != "up_bias":
        good["up_bias"] = None
    for bad in (*longer, value[None], value[0], value.to(dtype), value.bool(), elsewhere, 1.0):
        with pytest.raises((TypeError, ValueError), match=r"^(expert_|w_|up_|down_)\w+: expected"):
            moe_experts(**{**good, name: bad})


def test_mxfp4_under_autocast_and_with_batch_dimensions(device):
    layer = Layer(device, "mxfp4")
    inputs = layer.inputs(6)
    x, ids, weights = (tensor.unflatten(0, (2, 3)) for tensor in inputs)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x.float(), ids, weights)
    assert torch.equal(out, layer(*inputs).unflatten(0, (2, 3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: {"w_down": dequantize_mxfp4(layer.w_down)}, "w_down: expected an MXFP4Weight"),
        (lambda layer: {"w_up": dequantize_mxfp4(layer.w_up)}, "w_down: expected a tensor, as w_up is one"),
        (lambda layer: {"w_down": layer.w_up}, r"w_down: expected shape \[6, 128, 320\]"),
        (lambda layer: {"w_down": layer.w_down.to("meta")}, "w_down: expected a tensor on cpu"),
    ],
)
def test_bad_mxfp4_arguments(change, message):
    layer = Layer(torch.device("cpu"), "mxfp4")
    vars(layer).update(change(layer))
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*layer.inputs(2))
