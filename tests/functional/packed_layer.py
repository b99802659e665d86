"""Layers whose weights are random codes and scales, beside their values in float64. No quantiser is involved."""

import functools

import torch

from megablocks.functional import FP8Weight, INT4Weight, MXFP4Weight, set_batch_invariant
from tests.checks import TOLERANCE, dirty_memory
from tests.expert_checks import assert_located
from tests.functional.experts_layer import compare, expected_step, make_layer, step

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
WEIGHTS = ("w_up", "w_down", "w_gate")
# A kernel may round each weight to the input's dtype, which is one more rounding for each product than dense ones have.
PACKED_TOLERANCE = {**TOLERANCE, torch.bfloat16: 1.5e-2, torch.float16: 3e-3}


def random_scales(codes, block, dtype):
    """Neighbours differ by up to four times, and the weights have the variance 1 / in. Returns them and the weights."""
    experts, outputs, inputs = codes.shape
    rows, columns = torch.arange(outputs) // block[0], torch.arange(inputs) // block[1]
    shape = (experts, int(rows[-1]) + 1, int(columns[-1]) + 1)
    scales = (2 ** (2 * torch.rand(shape) - 1.2) * inputs**-0.5 / float(codes.std())).to(dtype)
    return scales, codes * scales.double()[:, rows][:, :, columns]


def fp8(shape, block=(128, 128), dtype=torch.float32):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales, values = random_scales(codes.double(), block, dtype)
    return FP8Weight(codes, scales), values


def int4(shape, group=32, dtype=torch.bfloat16):
    octets = torch.randint(256, (*shape[:2], shape[2] // 2), dtype=torch.uint8)
    scales, values = random_scales(nibbles(octets).double() - 8, (1, group), dtype)
    return INT4Weight(octets.view(torch.int32), scales), values


def mxfp4(shape):
    octets = torch.randint(256, (*shape[:2], shape[2] // 2), dtype=torch.uint8)
    scales, values = random_scales(E2M1[nibbles(octets).long()], (1, 32), torch.float8_e8m0fnu)
    return MXFP4Weight(octets.unflatten(2, (-1, 16)), scales.view(torch.uint8)), values


def nibbles(octets):
    return torch.stack([octets % 16, octets // 16], -1).flatten(-2)


FORMATS = {"fp8": fp8, "int4": int4, "mxfp4": mxfp4}
SCHEMES = {
    **{
        f"fp8-{name}-{dtype}": functools.partial(fp8, block=block, dtype=getattr(torch, dtype))
        for name, block in {"block": (128, 128), "row": (1, 2**30), "expert": (2**30, 2**30)}.items()
        for dtype in ("float32", "bfloat16", "float16", "float8_e8m0fnu")
    },
    **{
        f"int4-{group}-{dtype}": functools.partial(int4, group=group, dtype=getattr(torch, dtype))
        for group in (32, 64, 128)
        for dtype in ("float32", "bfloat16", "float16")
    },
    "mxfp4": mxfp4,
}


def pack(layer, make):
    """`layer` with weights from `make`, and with their values in their place."""
    device = layer["w_up"].device
    made = {name: make(layer[name].shape) for name in WEIGHTS if name in layer}
    return tuple({**layer, **{name: pair[side].to(device) for name, pair in made.items()}} for side in (0, 1))


def packed_layer(device, make, tokens=300, hidden=256, features=384, biased=True, activation="silu", **options):
    """Expert 1 has no rows, and some slots are skipped. The first token keeps all of its own."""
    layer = make_layer(device, tokens, hidden, features, biased=biased, **options)
    ids = layer["expert_ids"]
    ids[ids == 1] = 0
    ids[1::7, -1] = -1
    return pack({**layer, "activation": activation}, make)


def first_tokens(layer, tokens):
    return {**layer, **{name: layer[name][:tokens] for name in ("x", "expert_ids", "expert_weights")}}


def check_packed(packed, dense, function, slack=1):
    """The result and every gradient of the whole batch, and those of its first tokens."""
    grad, tolerance = torch.randn_like(packed["x"]), slack * PACKED_TOLERANCE[packed["x"].dtype]
    expected = {name: value for name, value in expected_step(dense, grad).items() if name not in WEIGHTS}
    for tokens in sorted({1, 5, 16, 128, len(grad)} if grad.is_cuda else {1}):  # a GPU's kernels depend on the count
        dirty_memory(grad.device)
        out = function(**first_tokens(packed, tokens))
        assert_located(out, expected["out"][:tokens], f"{tokens} tokens without autograd", tolerance)
        if grad.is_cuda and tokens in (1, 16, 128):
            few = step(first_tokens(packed, tokens), grad[:tokens], function=function, trained=["x"])
            compare(few, {name: expected[name][:tokens] for name in few}, tolerance)
    dirty_memory(grad.device)
    compare(step(packed, grad, function=function), expected, tolerance)
    if grad.is_cuda and len(grad) >= 1000:  # so many rows may have had the weights expanded, which invariance forbids
        before = set_batch_invariant(True)
        try:
            dirty_memory(grad.device)
            compare(step(packed, grad, function=function), expected, tolerance)
        finally:
            set_batch_invariant(before)
