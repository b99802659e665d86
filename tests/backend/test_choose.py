"""Which kernels run which layer. The chooser needs no GPU, but only a GPU shows that its choice is what runs."""

import pytest
import torch

from megablocks import Arguments, dMoE
from megablocks.backend import composed, dispatch, native
from megablocks.backend.casts import CastWeight, cast_bytes
from megablocks.backend.formats import FORMATS
from megablocks.backend.operands import Adapter, Layer, Projection, Routing
from megablocks.functional import AccumulatedWeight, FP8Weight, INT4Weight, MXFP4Weight, grouped_experts, moe_experts
from megablocks.functional._activations import describe
from megablocks.layers import moe
from tests.checks import launches
from tests.functional.experts_layer import make_layer, step
from tests.functional.sorted_layer import sorted_layer

pytestmark = pytest.mark.skipif(not dispatch.has_compiled_library(), reason="needs the compiled library")
E, K, H, F = 16, 2, 128, 64


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def dense(outputs, inputs):
    return meta(E, outputs, inputs)


def mxfp4(outputs, inputs):
    blocks = meta(E, outputs, inputs // 32, 16, dtype=torch.uint8)
    return MXFP4Weight(blocks, blocks.new_empty(blocks.shape[:3]))


def fp8(outputs, inputs, by_row=False):
    scales = meta(E, outputs, 1) if by_row else meta(E, -(-outputs // 128), -(-inputs // 128))
    return FP8Weight(meta(E, outputs, inputs, dtype=torch.float8_e4m3fn), scales)


def int4(outputs, inputs):
    return INT4Weight(meta(E, outputs, inputs // 8, dtype=torch.int32), meta(E, outputs, inputs // 32))


def cast(outputs, inputs):
    return CastWeight(meta(E, outputs, inputs), meta(cast_bytes((E, outputs, inputs)), dtype=torch.uint8))


def both(weight, features=F, **options):
    return {"up": weight(2 * features, H, **options), "down": weight(H, features, **options)}


def choose(tokens=1000, major=9, training=False, invariant=False, gate="concatenated", **given):
    x = given.get("x", meta(tokens, H))
    routing = Routing(meta(len(x), K, dtype=torch.int64), meta(len(x), K), None, given.get("max_rows"))
    up = Projection(given.get("up", meta(E, 2 * F, H)), given.get("w_gate"), given.get("bias"))
    down = Projection(given.get("down", meta(E, H, F)))._replace(adapter=given.get("adapter"))
    layer = Layer(up, down, describe("silu", gate, "w_gate" in given), given.get("fp8", False))
    conditions = {"major": major, "training": training, "batch_invariant": invariant}
    return native.choose(x, given.get("routing", routing), layer, **conditions)


PACKED = both(mxfp4)
ADAPTER = {"adapter": Adapter(meta(E, 8, F), meta(E, H, 8))}
COLUMNS = {"up": meta(E, H, 2 * F).mT, "down": meta(E, F, H).mT}
SORTED = {"tokens": 4, "routing": Routing(None, None, meta(E, dtype=torch.int32))}
CHOICES = [
    ("dense", {}),
    ("stream", {"tokens": 32}),
    ("dense", {"tokens": 33}),
    ("dense", {"tokens": 1, "training": True}),
    ("dense", {"tokens": 1, "invariant": True}),
    ("dense", {"tokens": 4, "max_rows": 7}),
    ("dense", SORTED),
    ("stream", {"tokens": 1, **COLUMNS}),
    ("dense", {"tokens": 2, **COLUMNS}),
    ("stream", {"tokens": 4, "gate": "interleaved", **COLUMNS}),
    ("stream", {"tokens": 32, **PACKED}),
    ("packed", {"tokens": 33, **PACKED}),
    ("packed", {"tokens": 1, "invariant": True, **PACKED}),
    ("packed", {**SORTED, **PACKED}),
    ("packed", {"tokens": 1, "training": True, **both(int4)}),
    ("stream", {"tokens": 32, **both(fp8)}),
    ("packed", {"tokens": 33, **both(fp8)}),
    ("packed", {"tokens": 7000, **PACKED}),
    ("expanded", {"tokens": 8000, **PACKED}),
    ("expanded", {"tokens": 5500, "training": True, **PACKED}),
    ("expanded", {"tokens": 6000, **ADAPTER, **both(fp8)}),
    ("expanded", {"tokens": 8000, "up": mxfp4(192, H), "down": mxfp4(H, 96)}),
    ("packed", {"tokens": 8000, "training": True, **both(mxfp4, 4096)}),
    ("packed", {"tokens": 10**6, "training": True, "invariant": True, **PACKED}),
    ("dense", {"tokens": 1, **ADAPTER}),
    ("packed", {"tokens": 1, **ADAPTER, **PACKED}),
    ("stream", {"tokens": 32, "fp8": True, **both(fp8)}),
    ("fp8", {"tokens": 33, "fp8": True, **both(fp8)}),
    ("fp8", {"tokens": 1, "fp8": True, "invariant": True, **both(fp8, 128)}),
    ("packed", {"fp8": True, "training": True, **both(fp8)}),  # gate and up share a block of their gradient
    ("packed", {"fp8": True, **both(fp8, by_row=True)}),
    ("packed", {"fp8": True, **ADAPTER, **both(fp8)}),
    ("packed", {"fp8": True, **PACKED}),
    ("dense", {"tokens": 12287, "fp8": True}),
    ("fp8", {"tokens": 12288, "fp8": True}),
    ("fp8", {"tokens": 12288, "fp8": True, "training": True, **both(dense, 128)}),
    ("dense", {"tokens": 12288, "fp8": True, "training": True, "invariant": True, **both(dense, 128)}),
    ("dense", {"fp8": True, "training": True, "invariant": True, **both(dense, 128)}),
    ("fp8", {"tokens": 1, "fp8": True, "training": True, **both(cast, 128)}),
    ("none: this GPU", {"fp8": True, "major": 8, **both(cast, 128)}),
    ("none: this GPU", {"up": mxfp4(192, H), "down": mxfp4(H, 96)}),  # an odd number of blocks in a row
    ("stream", {"tokens": 64, "major": 8}),
    ("none: this GPU", {"tokens": 65, "major": 10}),
    ("none: this GPU", {"tokens": 1, "major": 12, "invariant": True}),
    ("dense", {"up": meta(E, 4 * F, 2 * H)[:, : 2 * F, :H]}),
    ("dense", {"tokens": 1, "up": meta(E, F, H), "w_gate": meta(E, F, 2 * H)[..., :H]}),
    ("dense", {"tokens": 2**26}),
    ("none: a row spans 1 GiB, or a matrix 64 GiB", {"tokens": 2**27}),
    ("none: a row spans 1 GiB, or a matrix 64 GiB", {"up": meta(E, 2 * F, 2**29)[..., :H]}),
    ("none: the dtype", {"x": meta(5, H, dtype=torch.float32)}),
    ("none: packed weights", {"x": meta(5, H, dtype=torch.float16), **PACKED}),
    ("none: a width", {"up": meta(E, 24, H), "down": meta(E, H, 12)}),
    ("none: a width", {"up": meta(E, 2 * F, H + 4)[..., :H]}),
    ("none: a width", {"down": meta(E, H, F + 8)[..., 1 : F + 1]}),
    ("none: the tokens", {"x": meta(H, 5).T}),
    ("none: an operand is empty", {"tokens": 0}),
    ("none: experts overlap", {"down": meta(1, H, F).expand(E, H, F)}),
    ("none: rows overlap", {"down": meta(E * H * F).as_strided((E, H, F), (H * F, 8, 1))}),
    ("none: a weight is neither", {"down": meta(E, H, 8 * F)[..., ::8]}),
    ("none: gate and up differ", {"up": meta(E, F, H), "w_gate": meta(E, H, F).mT}),
    ("none: a bias", {"bias": meta(2 * F, E).T}),
    ("none: the shapes", {"down": meta(E + 1, H, F)}),
    ("none: the shapes", {"up": mxfp4(2 * F, H)}),
    ("none: the shapes", {"adapter": Adapter(meta(E, 8, F), meta(E, H, 16))}),
    ("none: the shapes", {"bias": torch.empty(E, 2 * F, dtype=torch.bfloat16)}),
]


@pytest.mark.parametrize("expected, case", CHOICES, ids=[f"{name}-{'-'.join(case)}" for name, case in CHOICES])
def test_choice(expected, case):
    assert choose(**case).startswith(expected)


def test_a_format_without_kernels_is_declined(monkeypatch):
    weights = both(int4)
    monkeypatch.setattr(INT4Weight, "format", 9)
    monkeypatch.setitem(FORMATS, 9, INT4Weight)
    assert choose(**weights) == "none: no kernel reads this format"


@pytest.fixture
def native_calls(monkeypatch):
    """Their names, in order. None may decline."""
    calls = []
    for name in ("infer", "forward", "down_backward", "up_backward"):
        run = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *args, name=name, run=run: calls.append(name) or run(*args))
    for name in ("forward", "down_backward", "up_backward"):
        monkeypatch.setattr(composed, name, lambda *args, name=name: pytest.fail(f"the native {name} declined"))
    return calls


@pytest.mark.hopper
@pytest.mark.parametrize("gate", ["concatenated", "interleaved", "separate", None])
def test_a_step_is_three_native_calls_and_ten_launches(native_calls, gate):
    layer = make_layer("cuda", gate=gate)
    grad = torch.ones_like(layer["x"])
    assert len(launches(lambda: step(layer, grad))) == 10
    assert native_calls == ["forward", "down_backward", "up_backward"] * 2


@pytest.mark.hopper
def test_sorted_rows_and_buffers_are_native_too(native_calls):
    layer = sorted_layer("cuda")
    layer.update({name: AccumulatedWeight(layer[name], layer[name].float()) for name in ("w_up", "w_down")})
    grad = torch.ones_like(layer["rows"])
    assert len(launches(lambda: step(layer, grad, function=grouped_experts))) == 9
    assert native_calls == ["forward", "down_backward", "up_backward"] * 2


@pytest.mark.hopper
@pytest.mark.parametrize("tokens, count", [(1, 3), (150, 4)])
def test_inference_is_one_native_call_without_pythons_checks(native_calls, monkeypatch, tokens, count):
    monkeypatch.setattr("megablocks.functional._moe_experts.check_layer", lambda *_: pytest.fail("checked"))
    layer = make_layer("cuda", tokens, biased=True)
    assert len(launches(lambda: moe_experts(**layer))) == count
    assert native_calls == ["infer"] * 2


@pytest.mark.hopper
def test_a_layer_sorts_once_and_its_loss_is_one_launch_each_way(native_calls):
    args = Arguments(128, 64, moe_num_experts=8, moe_top_k=2, mlp_type="glu", fp16=False, bf16=True, bias=False)
    layer, x = dMoE(args).cuda(), torch.randn(256, 128, device="cuda").bfloat16()

    def train():
        out = layer(x)
        torch.autograd.backward([out, moe.batched_load_balancing_loss(args)], [x, x[0, 0]])
        moe.clear_load_balancing_loss()

    def count(names, *words):
        return [sum(word in name for name in names) for word in words]

    assert count(launches(train), "place_slots", "weigh_scores", "weigh_counts", "reduce_kernel") == [1, 1, 1, 0]
    with torch.no_grad():
        assert count(launches(lambda: layer.eval()(x)), "place_slots") == [1]
        assert count(launches(lambda: layer(x[:1])), "place_slots") == [0]
