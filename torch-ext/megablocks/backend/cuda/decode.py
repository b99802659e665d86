"""A whole layer without gradients, by csrc/decode."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..._custom_op import without_autograd
from ..._ops import ops
from ..activation import Activation
from ..mxfp4 import Weight, split_scales

if hasattr(ops, "cuda_experts"):
    _cuda_experts = without_autograd(ops.cuda_experts.default)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    weights: Sequence[Weight],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> Tensor | None:
    """The layer's output [..., H], or None unless the operands make a layer that these kernels can read.

    `weights` is (up, down) or (gate, up, down).
    """
    values, scales = split_scales(weights)
    return _cuda_experts(x, expert_ids, expert_weights, values, scales, up_bias, down_bias, *activation)
