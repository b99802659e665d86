"""`LoRAWeight` under PyTorch's machinery, the memory that it takes, and its refusals."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from megablocks.backend import composed
from megablocks.functional import LoRAWeight, moe_experts, quantize_int4, set_batch_invariant
from tests.checks import assert_rows_close
from tests.expert_checks import assert_same_bits
from tests.functional.adapted_layer import adapted, each_base, factors, frozen_base, over
from tests.functional.experts_layer import assert_same_results, make_layer, step
from tests.functional.packed_layer import first_tokens
from tests.functional.test_moe_experts_runtime import RecordOperators


def adapted_layer(device, base="dense", rank=12, hidden=128, features=64, **options):
    layer = over(base, make_layer(device, hidden=hidden, features=features, **options))[0]
    return layer | factors(layer, rank, dtype=torch.float32)


def adapted_step(layer, function=None):
    return step(layer, function=function or adapted(), trained=frozen_base(layer))


@pytest.mark.parametrize(
    "device, base, gate, activation",
    [
        ("cpu", "mxfp4", "separate", "silu"),
        pytest.param("cuda", "dense", "concatenated", "silu", marks=pytest.mark.gpu),
        pytest.param("cuda", "mxfp4", "separate", torch.sin, marks=pytest.mark.gpu),
    ],
)
def test_compiles_whole_for_any_token_count(device, base, gate, activation):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(adapted(), backend=counter, fullgraph=True)
    for tokens in (16, 17, 300):
        layer = adapted_layer(device, base, tokens=tokens, gate=gate, biased=True) | {"activation": activation}
        assert_same_results(adapted_step(layer, compiled), adapted_step(layer))
    assert counter.frame_count == 2


def test_a_compiled_call_follows_its_scale_and_rank(device):
    """The weights come from outside the graph in one call, and are made within it in the other."""
    torch.compiler.reset()
    layer = make_layer(device)

    def inside(a, b, scale):
        return moe_experts(**layer | {"w_up": LoRAWeight(layer["w_up"], a, b, scale)})

    compiled = [torch.compile(each, backend="eager", fullgraph=True) for each in (inside, moe_experts)]
    for rank, scale in ((8, 2.0), (5, 0.3), (19, 1.0)):
        a, b = factors(layer, rank, ["w_up"]).values()
        expected = inside(a, b, scale)
        assert_same_bits(compiled[0](a, b, scale), expected, "inside")
        assert_same_bits(compiled[1](**layer | {"w_up": LoRAWeight(layer["w_up"], a, b, scale)}), expected, "outside")


@pytest.mark.gpu
def test_inductor():
    torch.compiler.reset()
    layer = adapted_layer("cuda", biased=True)
    expected = adapted_step(layer)
    for name, result in adapted_step(layer, torch.compile(adapted(), fullgraph=True)).items():
        assert_rows_close(result.flatten(), expected[name].flatten(), 1e-2, name)


@pytest.mark.gpu
@each_base
@pytest.mark.parametrize("tokens", [4, 700])
def test_cuda_graph_follows_new_routing_and_factors(base, tokens):
    layer = adapted_layer("cuda", base, tokens=tokens, hidden=256, features=128, biased=True)

    def both():
        return adapted_step(layer) | {"without autograd": adapted()(**layer)}

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both()
    for low, high in [(0, 4), (2, 3), (-1, 6)]:
        layer["expert_ids"].random_(low, high)
        layer["w_down.b"].normal_(std=0.3)
        graph.replay()
        assert_same_results(results, both())


@pytest.mark.hopper
@each_base
def test_hopper_runs_adapters_in_the_native_passes(base, monkeypatch):
    for name in ("forward", "down_backward", "up_backward"):
        monkeypatch.setattr(composed, name, lambda *_, name=name: pytest.fail(f"the native {name} declined"))
    layer = adapted_layer("cuda", base, tokens=700, hidden=256, features=128, biased=True)
    assert adapted_step(layer)["w_up.a"].any() and adapted()(**first_tokens(layer, 1)).any()


@pytest.mark.gpu
@each_base
def test_batch_invariance(base):
    layer = adapted_layer("cuda", base, tokens=700, hidden=256, features=128)
    set_batch_invariant(True)
    try:
        expected = adapted_step(layer)["out"]
        for tokens in (1, 16, 700):
            assert_same_bits(adapted()(**first_tokens(layer, tokens)), expected[:tokens], f"{tokens} tokens")
    finally:
        set_batch_invariant(False)


def test_opcheck(device):
    with RecordOperators() as recorder:
        adapted_step(adapted_layer(device, tokens=20, biased=True))
    assert len(recorder.calls) == 3
    for operator, args in recorder.calls:
        forward = not operator.name().endswith("backward")
        args = [a.detach().requires_grad_(forward and a.requires_grad) if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(operator, tuple(args), test_utils=("test_schema", "test_faketensor"))


def test_meta_tensors():
    layer = adapted_layer("meta")
    for name, result in adapted_step(layer).items():
        assert result.is_meta and result.shape == layer.get(name, layer["x"]).shape


def test_checkpointing_and_a_second_backward_pass(device):
    layer, function = adapted_layer(device), adapted()
    expected = adapted_step(layer)
    assert_same_results(
        adapted_step(layer, lambda **given: checkpoint(function, use_reentrant=False, **given)), expected
    )
    a = layer["w_up.a"].requires_grad_()
    out = function(**layer)
    for keep in (True, False):
        assert_same_bits(torch.autograd.grad(out, a, torch.ones_like(out), keep)[0], expected["w_up.a"], "w_up.a")


def test_flops():
    layer = adapted_layer("cpu", rank=8, tokens=10)
    with FlopCounterMode(display=False) as counter:
        adapted_step(layer)
    weights, adapters = 3 * 128 * 64, 8 * (128 + 128) + 8 * (64 + 128)
    assert counter.get_total_flops() == 2 * 20 * (2 * weights + 3 * adapters)


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@each_base
def test_nothing_of_a_weights_size_is_made_or_kept(device, base):
    layer, saved = adapted_layer(device, base, 8, tokens=20, experts=8), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t)
    with LargestResult() as largest, hooks:
        adapted_step(layer)
        adapted()(**first_tokens(layer, 1))
    assert largest.elements <= layer["w_up.a"].numel()
    assert sorted(tensor.shape[1] for tensor in saved if tensor.dim() == 2 and len(tensor) == 40) == [8, 8, 128]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 256])
def test_peak_memory_is_far_below_one_weight(tokens):
    layer = adapted_layer("cuda", rank=8, tokens=tokens, hidden=1024, features=1024, experts=32)
    run = adapted_step if tokens > 1 else lambda layer: adapted()(**layer)
    run(layer)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(layer)
    assert torch.cuda.max_memory_allocated() - before < layer["w_down"].nbytes / 2


BAD_FIELDS = [
    ("base", lambda _: None, TypeError, "base: expected a tensor"),
    ("base", lambda w: w[0], ValueError, r"base: expected shape \[E, out, in\]"),
    ("base", lambda w: w.to(torch.float8_e4m3fn), ValueError, "base: expected dtype"),
    ("base", lambda w: quantize_int4(w[:3]), ValueError, r"a: expected shape \[3, r, 64\], got \[4, 8, 64\]"),
    ("a", lambda a: a.tolist(), TypeError, "a: expected a tensor"),
    ("a", lambda a: a[:3], ValueError, r"a: expected shape \[4, r, 64\], got \[3, 8, 64\]"),
    ("a", lambda a: a.mT, ValueError, r"a: expected shape \[4, r, 64\], got \[4, 64, 8\]"),
    ("a", lambda a: a.flatten(0, 1), ValueError, r"a: expected shape \[4, r, 64\], got \[32, 64\]"),
    ("a", lambda a: a.int(), ValueError, "a: expected dtype"),
    ("a", lambda a: a.to("meta"), ValueError, "a: expected a tensor on"),
    ("b", lambda b: b[:1], ValueError, r"b: expected shape \[4, 128, 8\], got \[1, 128, 8\]"),
    ("b", lambda b: b[..., :7], ValueError, r"b: expected shape \[4, 128, 8\], got \[4, 128, 7\]"),
    ("b", lambda b: b.to("meta"), ValueError, "b: expected a tensor on"),
    ("scale", lambda _: float("nan"), ValueError, "scale: expected a finite number, got nan"),
    ("scale", lambda _: torch.tensor(2.0), ValueError, "scale: expected a finite number, got tensor"),
]


@pytest.mark.parametrize("name, spoil, error, message", BAD_FIELDS, ids=[case[0] for case in BAD_FIELDS])
def test_a_bad_field_is_refused_when_the_weight_is_made(device, name, spoil, error, message):
    layer = adapted_layer(device, rank=8)
    fields = {"base": layer["w_down"], "a": layer["w_down.a"], "b": layer["w_down.b"], "scale": 1.0}
    with pytest.raises(error, match=message):
        LoRAWeight(**fields | {name: spoil(fields[name])})


def test_other_refusals_come_before_any_launch(device):
    layer = make_layer(device, hidden=64, features=32)

    def lora(base, rank=8):
        return LoRAWeight(base, *factors(layer | {"w_up": getattr(base, "base", base)}, rank, ["w_up"]).values())

    for rank in (0, 1025):
        with pytest.raises(ValueError, match="a: expected a rank of 1 to 1024"):
            LoRAWeight(layer["w_up"], *(layer["x"].new_zeros(shape) for shape in ((4, rank, 64), (4, 64, rank))))
    for change, error, message in [
        ({"w_up": lora(lora(layer["w_up"], 600), 600)}, ValueError, "w_up: expected adapters whose ranks sum to 1024"),
        ({"w_down": lora(layer["w_down"][:3])}, ValueError, r"w_down: expected shape \[4, 64, 32\], got \[3, 64, 32\]"),
        ({"w_down": lora(layer["w_down"].float())}, ValueError, "w_down: expected dtype"),
        ({"w_up": lora(quantize_int4(layer["w_up"]))}, TypeError, "w_down: expected an INT4Weight"),
        ({"up_bias": lora(layer["w_up"])}, TypeError, "up_bias: expected a tensor"),
    ]:
        with RecordOperators() as recorder, pytest.raises(error, match=message):
            moe_experts(**layer | change)
        assert not recorder.calls
    trained = lora(layer["w_up"])
    trained.b.requires_grad_()
    with pytest.raises(ValueError, match="out: expected a call that needs no gradient"):
        moe_experts(**layer | {"w_up": trained}, out=torch.empty_like(layer["x"]))
