"""Expert weights to and from the packed formats. Both directions go an expert at a time, to bound their temporaries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._checks import COMPUTE_DTYPES, check_tensor
from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import casts, dispatch, fp8, int4
from ..backend.casts import CastWeight
from ..backend.formats import PackedWeight
from ..backend.fp8 import FP8Weight
from ..backend.int4 import INT4Weight
from ..backend.mxfp4 import MXFP4Weight
from ..backend.reference import _mxfp4, _scaled


def quantize_mxfp4(weight: Tensor) -> MXFP4Weight:
    """Rounds `weight` [E, out, in] to MXFP4, in blocks of 32 along `in`.

    A block gets the smallest scale that clips none of its values, and they round to nearest, ties to even.
    A block with an infinity or a NaN becomes NaN.
    """
    _check_weight(weight, _mxfp4.BLOCK)
    experts, outputs, inputs = weight.shape
    scales = weight.new_empty(experts, outputs, inputs // _mxfp4.BLOCK, dtype=torch.uint8)
    return _fill(MXFP4Weight(scales.new_empty(*scales.shape, _mxfp4.BLOCK // 2), scales), weight, _mxfp4.quantize)


@overload
def quantize_fp8(
    weight: Tensor, *, scaling: str = ..., scale_dtype: torch.dtype = ..., trainable: Literal[False] = ...
) -> FP8Weight: ...
@overload
def quantize_fp8(weight: Tensor, *, trainable: Literal[True]) -> CastWeight: ...
def quantize_fp8(
    weight: Tensor, *, scaling: str = "block", scale_dtype: torch.dtype = torch.float32, trainable: bool = False
) -> FP8Weight | CastWeight:
    """Rounds `weight` [E, out, in] to E4M3, by the rules of `quantize_mxfp4`.

    Args:
        scaling: what shares a scale: a "block" of 128 x 128, a "row" or an "expert".
        scale_dtype: float32, bfloat16, float16, or float8_e8m0fnu for powers of two.
        trainable: make the casts that `precision="fp8"` would make in each call, at two bytes a parameter. The result
            stands for `weight`, which gets the gradient, until it changes or an optimizer steps.
    """
    _check_weight(weight, 1)
    _check_choice("trainable", trainable, (False, True))
    if trainable:
        _check_choice("scaling with trainable=True", scaling, ("block",))
        _check_choice("scale_dtype with trainable=True", scale_dtype, (torch.float32,))
        cast = CastWeight(weight, cast_fp8(weight.detach()))
        if not torch.compiler.is_compiling() and type(cast.scales) is Tensor:
            casts.watch(cast.scales, weight)
        return cast
    _check_choice("scaling", scaling, ("block", "row", "expert"))
    _check_choice("scale_dtype", scale_dtype, fp8.SCALE_DTYPES)
    (experts, outputs, inputs), side = weight.shape, _scaled.FP8_BLOCK
    shapes = {"block": (-(-outputs // side), -(-inputs // side)), "row": (outputs, 1), "expert": (1, 1)}
    scales = weight.new_empty(experts, *shapes[scaling], dtype=scale_dtype)
    packed = FP8Weight(weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn), scales)
    return _fill(packed, weight, lambda matrix: _scaled.quantize_fp8(matrix, packed.block, scale_dtype))


@custom_op(add_op_namespace_prefix("cast_fp8"), mutates_args=())
def cast_fp8(weight: Tensor) -> Tensor:
    return dispatch.implementation("cast_fp8", weight.device).cast_fp8(weight)


cast_fp8.register_fake(lambda weight: weight.new_empty(casts.cast_bytes(weight.shape), dtype=torch.uint8))


def quantize_int4(weight: Tensor, *, group_size: int = 32, scale_dtype: torch.dtype = torch.bfloat16) -> INT4Weight:
    """Rounds `weight` [E, out, in] to integers of four bits. `in` is a multiple of 8.

    A group's scale is its largest magnitude over 7.5, rounded up, so each value is within half a scale of its code.
    A group with an infinity or a NaN becomes NaN.

    Args:
        group_size: 32, 64 or 128 columns share a scale.
        scale_dtype: bfloat16, float16 or float32.
    """
    _check_weight(weight, _scaled.INT4_WORD)
    _check_choice("group_size", group_size, int4.GROUP_SIZES)
    _check_choice("scale_dtype", scale_dtype, int4.SCALE_DTYPES)
    experts, outputs, inputs = weight.shape
    words = weight.new_empty(experts, outputs, inputs // _scaled.INT4_WORD, dtype=torch.int32)
    packed = INT4Weight(words, weight.new_empty(experts, outputs, -(-inputs // group_size), dtype=scale_dtype))
    return _fill(packed, weight, lambda matrix: _scaled.quantize_int4(matrix, group_size, scale_dtype))


def dequantize_mxfp4(weight: MXFP4Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `weight`, [E, out, in]. bfloat16 holds them exactly."""
    return _dequantize(weight, MXFP4Weight, dtype)


def dequantize_fp8(weight: FP8Weight | CastWeight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `weight`, [E, out, in]: each code times its scale in float32, rounded to `dtype`."""
    return _dequantize(weight, CastWeight if isinstance(weight, CastWeight) else FP8Weight, dtype)


def dequantize_int4(weight: INT4Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of `weight`, [E, out, in]: each code times its scale in float32, rounded to `dtype`."""
    return _dequantize(weight, INT4Weight, dtype)


def _check_weight(weight: Tensor, multiple: int) -> None:
    check_tensor("weight", weight, shape=("E", "out", "in"), dtypes=COMPUTE_DTYPES)
    if weight.shape[2] % multiple:
        raise ValueError(f"weight: expected a last dimension that is a multiple of {multiple}, got {weight.shape[2]}")


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}: expected {' or '.join(map(repr, choices))}, got {value!r}")


def _fill(packed: Any, weight: Tensor, quantize: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Any:
    if weight.numel() == 0:
        packed.scales.fill_(1)
        return packed
    for expert, matrix in enumerate(weight.detach()):
        packed.values[expert], packed.scales[expert] = quantize(matrix)
    return packed


def _dequantize(weight: PackedWeight, kind: type[PackedWeight], dtype: torch.dtype) -> Tensor:
    if not isinstance(weight, kind):
        raise TypeError(f"weight: expected an {kind.__name__}, got {type(weight).__name__}")
    _check_choice("dtype", dtype, COMPUTE_DTYPES)
    out = weight.values.new_empty(weight.shape, dtype=dtype)
    for expert in range(len(out)):
        out[expert] = weight.dequantize(expert)
    return out
