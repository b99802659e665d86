"""Runs transformers' Mixture-of-Experts models on our kernels, and converts checkpoints to and from them."""

from ._checkpoint import dmoe_to_transformers, transformers_to_dmoe
from ._setup import convert, keep_mxfp4, keep_packed, quantize_experts, register, set_precision

__all__ = [
    "convert",
    "dmoe_to_transformers",
    "keep_mxfp4",
    "keep_packed",
    "quantize_experts",
    "register",
    "set_precision",
    "transformers_to_dmoe",
]
