"""A transformers quantizer that loads a gpt-oss MXFP4 checkpoint as it is stored, for `moe_experts` to read.

Importing this module imports transformers and registers the quantizer.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import Mxfp4Config

from ...backend.mxfp4 import BLOCK
from ...layers._hub_host import departure_from_gpt_oss
from ._quantizer import ExpertsQuantizer, dense_weight, pack_experts

METHOD = __name__  # a name is registered once, and the hub's copy of this package may be loaded beside pip's
_PACKED = {weight: [f"{weight}_blocks", f"{weight}_scales"] for weight in ("gate_up_proj", "down_proj")}


@register_quantization_config(METHOD)
class PackedConfig(Mxfp4Config):
    def __init__(self, modules_to_not_convert: list[str] | None = None, **_: Any) -> None:
        super().__init__(modules_to_not_convert)
        self.quant_method = METHOD  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        """What `save_pretrained` writes is an ordinary MXFP4 checkpoint, which loads without us."""
        return {**super().to_dict(), "quant_method": "mxfp4"}


@register_quantizer(METHOD)
class PackedQuantizer(ExpertsQuantizer):
    shardable = True
    # Expert parallelism splits these as it would the weights that they stand for.
    serialized_names: ClassVar = _PACKED

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        kept_dense = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, kept_dense):
                if departure := departure_from_gpt_oss(module):
                    raise ValueError(f"{name}: keep_mxfp4 expected gpt-oss's experts, got a module with {departure}")
                tensors = {}
                for projection, (blocks, scales) in _PACKED.items():
                    experts, outputs, inputs = dense_weight(module, projection).shape
                    tensors[blocks] = torch.empty(
                        experts, outputs, inputs // BLOCK, BLOCK // 2, dtype=torch.uint8, device="meta"
                    )
                    tensors[scales] = tensors[blocks].new_empty(tensors[blocks].shape[:3])
                pack_experts(module, tensors)
                module.limit = getattr(model.config, "swiglu_limit", module.limit)
                self.frozen[name] = list(tensors)

    def update_ep_plan(self, config: Any) -> Any:
        """What `serialized_names` says, for transformers 5.17."""
        packed = {f"layers.*.mlp.experts.{name}": "grouped_gemm" for names in _PACKED.values() for name in names}
        config.base_model_ep_plan = {**config.base_model_ep_plan, **packed}
        return config
