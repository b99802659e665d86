"""The routed-expert functions and the router, as plain functions of tensors."""

from ..backend.fp8 import FP8Weight
from ..backend.int4 import INT4Weight
from ..backend.mxfp4 import MXFP4Weight
from ..backend.settings import set_batch_invariant, set_sm_limit
from ._accumulated import AccumulatedWeight
from ._activations import ClampedSwiGLU
from ._adapters import LoRAWeight
from ._balancing import attach_loss, balancing_loss, sequence_balancing_loss, update_selection_bias, z_loss
from ._expert_parallel import sharded_experts
from ._moe_experts import grouped_experts, moe_experts
from ._quantize import dequantize_fp8, dequantize_int4, dequantize_mxfp4, quantize_fp8, quantize_int4, quantize_mxfp4
from ._route import route

__all__ = [
    "AccumulatedWeight",
    "ClampedSwiGLU",
    "FP8Weight",
    "INT4Weight",
    "LoRAWeight",
    "MXFP4Weight",
    "attach_loss",
    "balancing_loss",
    "dequantize_fp8",
    "dequantize_int4",
    "dequantize_mxfp4",
    "grouped_experts",
    "moe_experts",
    "quantize_fp8",
    "quantize_int4",
    "quantize_mxfp4",
    "route",
    "sequence_balancing_loss",
    "set_batch_invariant",
    "set_sm_limit",
    "sharded_experts",
    "update_selection_bias",
    "z_loss",
]
