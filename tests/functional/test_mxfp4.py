"""The MXFP4 weight type, and conversion to and from it. test_packed_experts.py has the layer on such weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.functional import MXFP4Weight, dequantize_mxfp4, quantize_mxfp4

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def every_byte_at(scales, device):
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(1, len(scales), 1, 1)
    return MXFP4Weight(blocks, torch.tensor(scales, dtype=torch.uint8).view(1, -1, 1).repeat(1, 1, 16)).to(device)


def test_dequantize_follows_the_format(device):
    scales = [0, 1, 100, 127, 130, 252]
    pairs = torch.tensor([[VALUES[byte % 16], VALUES[byte // 16]] for byte in range(256)]).flatten()
    expected = torch.stack([pairs * 2.0 ** (scale - 127) for scale in scales])[None]
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(dequantize_mxfp4(every_byte_at(scales, device), dtype).cpu().double(), expected)
    assert dequantize_mxfp4(every_byte_at([255], device)).isnan().all()


@pytest.mark.transformers
def test_dequantize_equals_transformers_bit_for_bit():
    theirs = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    weight = every_byte_at(list(range(255)), "cpu")
    expected = theirs(weight.blocks, weight.scales).mT
    assert torch.equal(dequantize_mxfp4(weight).view(torch.int16), expected.view(torch.int16))


@given(exponent=st.integers(-110, 110), blocks=st.integers(1, 3), seed=st.integers(0, 99))
def test_quantize_takes_the_smallest_scale_and_the_nearest_value(exponent, blocks, seed):
    weight = torch.randn(2, 32 * blocks, 3, generator=torch.manual_seed(seed)).mT * 2.0**exponent
    packed = quantize_mxfp4(weight)
    assert packed.shape == weight.shape
    scale = 2.0 ** (packed.scales.double() - 127)[..., None]
    scaled = weight.double().unflatten(-1, (blocks, 32)) / scale
    assert (scaled.abs().amax(-1) > 3).all() and (scaled.abs() <= 6).all()
    nearest = VALUES[(scaled[..., None] - VALUES).abs().argmin(-1)]
    assert torch.equal(dequantize_mxfp4(packed, torch.float64), (nearest * scale).flatten(-2))


def test_quantize_ties_zeros_and_non_finite_blocks(device):
    weight = torch.zeros(1, 4, 32, device=device)
    weight[0, 0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6])
    weight[0, 2, 5], weight[0, 3, 7] = torch.inf, torch.nan
    restored = dequantize_mxfp4(quantize_mxfp4(weight))[0]
    assert restored[0, :8].tolist() == [0, 1, 1, 2, 2, 4, -4, 6]
    assert not restored[1].any() and restored[2:].isnan().all()


def test_quantizing_again_changes_no_value(device):
    once = dequantize_mxfp4(quantize_mxfp4(torch.randn(2, 5, 64, device=device)))
    assert torch.equal(dequantize_mxfp4(quantize_mxfp4(once)), once)


BLOCKS, SCALES = torch.zeros(2, 4, 3, 16, dtype=torch.uint8), torch.zeros(2, 4, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MXFP4Weight(BLOCKS.flatten(2), SCALES), "blocks: expected shape"),
        (lambda: MXFP4Weight(BLOCKS.float(), SCALES), "blocks: expected dtype"),
        (lambda: MXFP4Weight(BLOCKS, SCALES[:1]), "scales: expected shape"),
        (lambda: MXFP4Weight(BLOCKS, SCALES.to("meta")), "scales: expected a tensor on cpu"),
        (lambda: MXFP4Weight(BLOCKS[:, ::2], SCALES[:, ::2]), "expected contiguous"),
        (lambda: quantize_mxfp4(torch.zeros(2, 4, 48)), "multiple of 32"),
        (lambda: quantize_mxfp4(torch.zeros(4, 32)), "weight: expected shape"),
        (lambda: dequantize_mxfp4(BLOCKS), "expected an MXFP4Weight"),
        (lambda: dequantize_mxfp4(MXFP4Weight(BLOCKS, SCALES), torch.int32), "dtype: expected"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
