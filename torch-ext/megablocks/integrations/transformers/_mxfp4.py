"""A transformers quantizer that loads a gpt-oss MXFP4 checkpoint as it is stored, for `moe_experts` to read.

Importing this module imports transformers and registers the quantizer.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import Mxfp4Config

from ...backend.mxfp4 import BLOCK
from ...functional import ClampedSwiGLU, MXFP4Weight, moe_experts
from ...layers._hub_host import departure_from_gpt_oss

METHOD = __name__  # a name is registered once, and the hub's copy of this package may be loaded beside pip's
_PACKED = {weight: [f"{weight}_blocks", f"{weight}_scales"] for weight in ("gate_up_proj", "down_proj")}


class MXFP4Experts(nn.Module):
    """Takes the place of a `GptOssExperts`. Its parameters have the checkpoint's names, shapes and dtypes."""

    def __init__(self, dense: Any, limit: float) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = dense.num_experts, dense.alpha, limit
        for name in _PACKED:
            weight, bias = getattr(dense, name), getattr(dense, f"{name}_bias")
            experts, inputs, outputs = weight.shape
            scales = weight.new_empty(experts, outputs, inputs // BLOCK, dtype=torch.uint8)
            blocks = scales.new_empty(*scales.shape, BLOCK // 2)
            for part, tensor in (("blocks", blocks), ("scales", scales), ("bias", bias)):
                self.register_parameter(f"{name}_{part}", nn.Parameter(tensor, requires_grad=False))

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = moe_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            MXFP4Weight(self.gate_up_proj_blocks, self.gate_up_proj_scales),
            MXFP4Weight(self.down_proj_blocks, self.down_proj_scales),
            up_bias=self.gate_up_proj_bias.to(hidden_states.dtype),
            down_bias=self.down_proj_bias.to(hidden_states.dtype),
            activation=ClampedSwiGLU(self.alpha, self.limit),
            gate="interleaved",
        )
        return out.to(hidden_states.dtype)


@register_quantization_config(METHOD)
class PackedConfig(Mxfp4Config):
    def __init__(self, modules_to_not_convert: list[str] | None = None, **_: Any) -> None:
        super().__init__(modules_to_not_convert)
        self.quant_method = METHOD  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        """What `save_pretrained` writes is an ordinary MXFP4 checkpoint, which loads without us."""
        return {**super().to_dict(), "quant_method": "mxfp4"}


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # to transformers: only checkpoints that are quantised already
    quantization_config: PackedConfig
    # Expert parallelism splits these as it would the weights that they stand for.
    serialized_names: ClassVar = _PACKED

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        kept_dense = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, kept_dense):
                if departure := departure_from_gpt_oss(module):
                    raise ValueError(f"{name}: keep_mxfp4 expected gpt-oss's experts, got a module with {departure}")
                model.set_submodule(name, MXFP4Experts(module, getattr(model.config, "swiglu_limit", module.limit)))

    def update_ep_plan(self, config: Any) -> Any:
        """What `serialized_names` says, for transformers 5.17."""
        packed = {f"layers.*.mlp.experts.{name}": "grouped_gemm" for names in _PACKED.values() for name in names}
        config.base_model_ep_plan = {**config.base_model_ep_plan, **packed}
        return config

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
