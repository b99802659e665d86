"""The FP8 and INT4 weight types, and conversion to and from them. test_packed_experts.py has the layer on them."""

import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megablocks.functional import FP8Weight, INT4Weight, dequantize_fp8, dequantize_int4, quantize_fp8, quantize_int4
from tests.functional.packed_layer import SCHEMES

E8M0 = torch.float8_e8m0fnu
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()  # the magnitudes
PAIRS = [(quantize_fp8, dequantize_fp8), (quantize_int4, dequantize_int4)]
both_formats = pytest.mark.parametrize("quantize, dequantize", PAIRS, ids=["fp8", "int4"])


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "mxfp4"])
def test_dequantize_follows_the_format(device, scheme):
    dequantize = dequantize_fp8 if scheme.startswith("fp8") else dequantize_int4
    for shape in [(2, 130, 264), (1, 2, 8), (1, 200, 128)]:
        weight, values = SCHEMES[scheme](shape)
        assert weight.shape == shape
        for dtype in (torch.float32, torch.bfloat16):
            assert torch.equal(dequantize(weight.to(device), dtype).cpu(), values.float().to(dtype))


def assert_smallest_scales(weight, scales, block, largest):
    """Returns each value's scale."""
    rows, columns = torch.arange(weight.shape[1]) // block[0], torch.arange(weight.shape[2]) // block[1]
    below = (scales.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[scales.itemsize]) - 1).view(scales.dtype)
    for row in range(scales.shape[1]):
        for column in range(scales.shape[2]):
            least = weight[:, rows == row][:, :, columns == column].abs().amax((1, 2)) / largest
            assert (below[:, row, column].float() < least).all() and (least <= scales[:, row, column].float()).all()
    return scales.double()[:, rows][:, :, columns]


@given(
    scaling=st.sampled_from(["block", "row", "expert"]),
    dtype=st.sampled_from([*SCALE_DTYPES, E8M0]),
    shape=st.sampled_from([(1, 1), (3, 130), (129, 5)]),
    exponent=st.integers(-12, 12),
)
def test_fp8_takes_the_smallest_scale_and_the_nearest_code(scaling, dtype, shape, exponent):
    weight = torch.randn(2, *shape[::-1], generator=torch.manual_seed(exponent)).mT * 2.0**exponent
    packed = quantize_fp8(weight, scaling=scaling, scale_dtype=dtype)
    block = {"block": (128, 128), "row": (1, shape[1]), "expert": shape}[scaling]
    assert packed.scales.dtype == dtype
    scaled = weight.double() / assert_smallest_scales(weight, packed.scales, block, 448)
    nearest = (scaled.abs()[..., None] - E4M3).abs().amin(-1)
    assert ((packed.values.double() - scaled).abs() <= nearest + 1e-6 * scaled.abs()).all()


@given(
    group=st.sampled_from([32, 64, 128]),
    dtype=st.sampled_from(SCALE_DTYPES),
    inputs=st.sampled_from([8, 128, 200]),
    exponent=st.integers(-12, 12),
)
def test_int4_takes_the_smallest_scale_and_the_nearest_code(group, dtype, inputs, exponent):
    weight = torch.randn(2, inputs, 3, generator=torch.manual_seed(exponent)).mT * 2.0**exponent
    packed = quantize_int4(weight, group_size=group, scale_dtype=dtype)
    assert packed.scales.dtype == dtype
    scale = assert_smallest_scales(weight, packed.scales, (1, group), 7.5)
    assert ((dequantize_int4(packed, torch.float64) - weight).abs() <= 0.50001 * scale).all()


@both_formats
def test_zeros_and_non_finite_blocks(device, quantize, dequantize):
    weight = torch.ones(4, 1, 256, device=device)
    weight[0, 0, :128], weight[1, 0, 5], weight[2, 0, 7], weight[3, 0, :128] = 0, -torch.inf, torch.nan, 1e-42
    restored = dequantize(quantize(weight), torch.float32)[:, 0]
    assert not restored[0, :128].any() and restored[1:3, :32].isnan().all() and (restored[3, :128] < 1e-37).all()
    assert ((restored[:, 128:] - 1).abs() < 0.07).all()


@both_formats
def test_weights_too_large_for_a_float16_scale_are_not_clipped(quantize, dequantize):
    assert not dequantize(quantize(torch.full((1, 1, 32), 1e9), scale_dtype=torch.float16)).isfinite().any()


@both_formats
@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
def test_empty_weights(quantize, dequantize, shape):
    assert dequantize(quantize(torch.zeros(shape))).shape == shape


@pytest.mark.transformers
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("block", [(128, 128), None])
def test_fp8_from_transformers(block, scale_fmt):
    library = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = types.SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    owner, weight = types.SimpleNamespace(quantization_config=config), torch.randn(2, 256, 384)
    weight[:, 128:, :128] *= 9
    stored = library.Fp8Quantize(owner).convert({"w": weight})
    expected = library.Fp8Dequantize(owner)._dequantize_one(stored["w"], stored["w_scale_inv"], torch.float32)
    assert torch.equal(dequantize_fp8(FP8Weight(stored["w"], stored["w_scale_inv"]), torch.float32), expected)
    ours = quantize_fp8(weight, scaling="block" if block else "expert", scale_dtype=stored["w_scale_inv"].dtype)
    torch.testing.assert_close(ours.scales.float(), stored["w_scale_inv"].float())


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "fp8-tensor", "int4-32", "int4-64", "int4-128"])
def test_tensors_from_compressed_tensors(scheme):
    pytest.importorskip("compressed_tensors")
    from tests.compressed import compress, weight_scheme

    matrix = torch.randn(200, 384) * torch.rand(200, 1)
    stored, expected = compress(matrix, weight_scheme(scheme))
    scales = torch.atleast_2d(stored["weight_scale"])[None]
    if scheme.startswith("fp8"):
        actual = dequantize_fp8(FP8Weight(stored["weight"][None].contiguous(), scales), torch.float32)
    else:
        actual = dequantize_int4(INT4Weight(stored["weight_packed"][None], scales), torch.float32)
    assert torch.equal(actual[0], expected) and (expected - matrix).norm() < 0.15 * matrix.norm()


CODES, WORDS = torch.zeros(2, 200, 256, dtype=torch.float8_e4m3fn), torch.zeros(2, 4, 32, dtype=torch.int32)
BLOCKS, GROUPS = torch.ones(2, 2, 2), torch.ones(2, 4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FP8Weight(CODES[0], BLOCKS), "values: expected shape"),
        (lambda: FP8Weight(CODES.view(torch.float8_e5m2), BLOCKS), "values: expected dtype"),
        (lambda: FP8Weight(CODES.view(torch.float8_e4m3fnuz), BLOCKS), "values: expected dtype"),
        (lambda: FP8Weight(CODES, 1.0), "scales: expected a tensor"),
        (lambda: FP8Weight(CODES, BLOCKS.byte()), "scales: expected dtype"),
        (lambda: FP8Weight(CODES, torch.ones(2, 4, 4)), r"scales: expected shape \[2, 2, 2\] .* got \[2, 4, 4\]"),
        (lambda: FP8Weight(CODES, torch.ones(2, 200, 2)), "scales: expected shape"),
        (lambda: FP8Weight(CODES, torch.ones(2)), "scales: expected shape"),
        (lambda: FP8Weight(CODES, BLOCKS.to("meta")), "scales: expected a tensor on cpu"),
        (lambda: FP8Weight(CODES.mT, BLOCKS), "expected contiguous"),
        (lambda: FP8Weight(CODES, BLOCKS.clone().requires_grad_()), "scales: .* frozen"),
        (lambda: INT4Weight(WORDS.byte(), GROUPS), "packed: expected dtype"),
        (lambda: INT4Weight(WORDS, GROUPS[:, :2]), "scales: expected shape"),
        (lambda: INT4Weight(WORDS, torch.ones(2, 4, 16)), "scales: expected a last dimension of 8 or 4 or 2"),
        (lambda: INT4Weight(WORDS, GROUPS.to(E8M0)), "scales: expected dtype"),
        (lambda: INT4Weight(WORDS, GROUPS[:, :, ::2]), "expected contiguous"),
        (lambda: quantize_fp8(torch.zeros(4, 32)), "weight: expected shape"),
        (lambda: quantize_fp8(CODES), "weight: expected dtype"),
        (lambda: quantize_fp8(GROUPS, scaling="channel"), "scaling: expected 'block' or 'row' or 'expert'"),
        (lambda: quantize_fp8(GROUPS, scale_dtype=torch.float64), "scale_dtype: expected"),
        (lambda: quantize_int4(torch.zeros(2, 4, 36)), "multiple of 8"),
        (lambda: quantize_int4(GROUPS, group_size=16), "group_size: expected 32 or 64 or 128, got 16"),
        (lambda: quantize_int4(GROUPS, group_size=32.0), "group_size: expected"),
        (lambda: quantize_int4(GROUPS, scale_dtype=E8M0), "scale_dtype: expected"),
        (lambda: dequantize_fp8(INT4Weight(WORDS, GROUPS)), "expected an FP8Weight, got INT4Weight"),
        (lambda: dequantize_int4(INT4Weight(WORDS, GROUPS), torch.int8), "dtype: expected"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
