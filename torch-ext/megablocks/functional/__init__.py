"""The routed-expert functions and the router, as plain functions of tensors."""

from ..backend.mxfp4 import MXFP4Weight
from ..backend.settings import set_batch_invariant, set_sm_limit
from ._accumulated import AccumulatedWeight
from ._activations import ClampedSwiGLU
from ._moe_experts import grouped_experts, moe_experts
from ._mxfp4 import dequantize_mxfp4, quantize_mxfp4
from ._route import route

__all__ = [
    "AccumulatedWeight",
    "ClampedSwiGLU",
    "MXFP4Weight",
    "dequantize_mxfp4",
    "grouped_experts",
    "moe_experts",
    "quantize_mxfp4",
    "route",
    "set_batch_invariant",
    "set_sm_limit",
]
