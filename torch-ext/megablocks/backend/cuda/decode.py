"""A whole layer without gradients, by csrc/decode."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._custom_op import without_autograd
from ..._ops import ops
from ..activation import Activation
from ..mxfp4 import MXFP4Weight

if hasattr(ops, "cuda_experts"):
    _cuda_experts = without_autograd(ops.cuda_experts.default)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> Tensor | None:
    """The layer's output [..., H], or None unless the operands make a layer that these kernels can read.

    The weights are all tensors or all MXFP4, and `w_gate` may be None.
    """
    gate_scales = up_scales = down_scales = None
    if isinstance(w_up, MXFP4Weight):
        w_up, up_scales, w_down, down_scales = w_up.blocks, w_up.scales, w_down.blocks, w_down.scales
        if w_gate is not None:
            w_gate, gate_scales = w_gate.blocks, w_gate.scales
    # Spelt out: a call that unpacks sequences costs a decoding step most of a microsecond.
    return _cuda_experts(
        x, expert_ids, expert_weights, w_gate, w_up, w_down, gate_scales, up_scales, down_scales, up_bias, down_bias,
        activation.function, activation.gate, activation.alpha, activation.limit,
    )  # fmt: skip
