"""Reads an experts module's two weights, in any of the forms that it may hold them in.

With `p` for a projection's name, such as `gate_up_proj`:

    p                          dense, and transposed if the module says so
    p, p_scale_inv             transformers' FP8Experts: E4M3, or as int8 two E2M1 values a byte
    p or p_packed, p_scale     a compressed-tensors checkpoint's FP8 or INT4, by `keep_packed`
    p_blocks, p_scales         gpt-oss's MXFP4, by `keep_mxfp4`
    up_values, up_scales       any format, by `quantize_experts`. Likewise `down_`

Packed weights are always [E, out, in].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._checks import COMPUTE_DTYPES, is_dtensor
from ...backend.mxfp4 import BLOCK
from ...backend.reference._scaled import FP8_BLOCK
from ...functional import FP8Weight, INT4Weight, MXFP4Weight

_PACKED_NAMES = frozenset(("down_proj_scale_inv", "down_proj_scale", "down_proj_scales", "down_scales"))
_FORMATS: dict[torch.dtype, Any] = {torch.uint8: MXFP4Weight, torch.int32: INT4Weight}  # by the values' dtype
_IF_CAST = (
    "If model.to(dtype) has cast them, pass the dtype to from_pretrained instead. "
    "If FSDP2's param_dtype has, pass the experts' parameters to fully_shard as ignored_params."
)


def is_packed(experts: Any) -> bool:
    return not _PACKED_NAMES.isdisjoint(experts._parameters)


def projections(experts: Any) -> dict[str, str]:
    """Our name for each projection, and the module's."""
    return {"up": "gate_up_proj" if experts.has_gate else "up_proj", "down": "down_proj"}


def read_weights(experts: Any) -> tuple[Any, Any]:
    """`w_up` and `w_down` for `moe_experts`."""
    if is_packed(experts):
        up, down = [_read_packed(experts, ours, theirs) for ours, theirs in projections(experts).items()]
        return up, down
    up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
    return (up.mT, down.mT) if experts.is_transposed else (up, down)


def check_packed(name: str, experts: Any) -> None:
    """Raises now, with the module's `name`, what its first call would."""
    try:
        kinds = [type(weight).__name__ for weight in read_weights(experts)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"expected both projections in one format, got {' and '.join(kinds)}")
    except ValueError as error:
        raise ValueError(f"megablocks cannot run {name}: {error}") from None


def packed_weight(values: Tensor, scales: Tensor) -> Any:
    return _FORMATS.get(values.dtype, FP8Weight)(values, scales)


def _read_packed(experts: Any, ours: str, theirs: str) -> Any:
    stored = experts._parameters
    if f"{ours}_values" in stored:
        return packed_weight(_codes(experts, f"{ours}_values"), _frozen(experts, f"{ours}_scales"))
    if f"{theirs}_blocks" in stored:
        return MXFP4Weight(_frozen(experts, f"{theirs}_blocks"), _frozen(experts, f"{theirs}_scales"))
    if f"{theirs}_packed" in stored:
        return INT4Weight(_frozen(experts, f"{theirs}_packed"), _frozen(experts, f"{theirs}_scale"))
    if theirs not in stored:  # as under peft, which adds its adapter to the codes and knows nothing of the scales
        raise ValueError(
            f"{theirs}: expected the FP8 codes as they are stored, got a parametrization of them. "
            "Call megablocks.integrations.peft.fuse_adapters(model) before peft adds its adapters."
        )
    values, gated = _codes(experts, theirs), theirs == "gate_up_proj"
    if f"{theirs}_scale" in stored:
        return _fp8(values, _frozen(experts, f"{theirs}_scale"), gated)

    scales = _frozen(experts, f"{theirs}_scale_inv")
    if values.dtype == torch.int8:
        if scales.element_size() > 1:
            raise ValueError(
                f"{theirs}_scale_inv: expected the scale_fmt 'ue8m0' for FP4 experts, got {scales.dtype}. {_IF_CAST}"
            )
        if values.shape[2] % (BLOCK // 2):
            raise ValueError(f"{theirs}: expected a multiple of {BLOCK} FP4 inputs, got {2 * values.shape[2]}")
        return MXFP4Weight(values.view(torch.uint8).unflatten(2, (-1, BLOCK // 2)), scales.view(torch.uint8))
    if experts.block_size is not None and tuple(experts.block_size) != (FP8_BLOCK, FP8_BLOCK):
        raise ValueError(f"weight_block_size: expected {[FP8_BLOCK, FP8_BLOCK]} or None, got {experts.block_size}")
    return _fp8(values, scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales, gated)


def _fp8(values: Tensor, scales: Tensor, gated: bool) -> FP8Weight:
    """From tensors that were quantised for each expert and projection, and then stacked and joined."""
    if scales.dim() < 3:  # each was a number
        scales = scales.reshape(scales.shape[0], -1, 1)
    features = values.shape[1] // 2
    if gated and scales.shape[1:] == (2, 1):  # one for the gate and one for up, which only rows can express
        scales = scales[:, :, None].expand(-1, 2, features, 1).reshape(-1, 2 * features, 1).contiguous()
    elif gated and features % FP8_BLOCK and scales.shape[1] == 2 * -(-features // FP8_BLOCK):
        raise ValueError(
            f"gate_up_proj: expected an expert width that is a multiple of {FP8_BLOCK}, got {features}. "
            "The gate ends in a partial block, so up's blocks do not line up with those of the joined weight."
        )
    return FP8Weight(values, scales)


def _codes(experts: Any, name: str) -> Tensor:
    codes = _frozen(experts, name)
    if codes.dtype in COMPUTE_DTYPES:  # cast codes cannot be told from dense weights
        raise ValueError(
            f"{name}: expected FP8 or FP4 codes beside its scales, got {codes.dtype}. {_IF_CAST} "
            "If the checkpoint has them dense, name the module in its modules_to_not_convert."
        )
    return codes


def _frozen(experts: Any, name: str) -> Tensor:
    """transformers marks every float parameter as trainable. Outside a call, a sharded one is a DTensor."""
    tensor = getattr(experts, name)
    tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return tensor.detach() if tensor.requires_grad else tensor
