"""Small FP8 and compressed-tensors checkpoints, written with their own libraries, and their loading."""

import importlib
import json
import re
import types

import torch

from megablocks import functional
from megablocks.integrations.transformers import keep_packed
from tests.small_models import MODELS, small_model, transformers

fp8 = importlib.import_module("transformers.integrations.finegrained_fp8")
safetensors = importlib.import_module("safetensors.torch")

AutoModel = transformers.AutoModelForCausalLM
EXPERT_MATRIX = r"\.experts\.\d+\.\w+\.weight$"


def wide_model(name, features=128):
    """With several blocks of scales in each matrix."""
    sizes = {key: features for key in ("intermediate_size", "moe_intermediate_size") if key in MODELS[name]}
    return small_model(name, layers=1, **{"hidden_size": 256, "intermediate_size": features, **sizes})


def write_checkpoint(path, model, pattern, convert, **config):
    """In `path` / "packed", with the matrices that match `pattern` as `convert` stores them. Returns them expanded."""
    model.save_pretrained(path / "dense")
    dense, packed = safetensors.load_file(path / "dense/model.safetensors"), {}
    for key, tensor in dense.items():
        if re.search(pattern, key):
            stored, dense[key] = convert(tensor * 2 ** torch.linspace(-2, 0, tensor.shape[1]))
            packed.update({key.removesuffix("weight") + name: each.contiguous() for name, each in stored.items()})
        else:
            packed[key] = tensor
    written = json.loads((path / "dense/config.json").read_text())
    (path / "packed").mkdir()
    (path / "packed/config.json").write_text(json.dumps({**written, **config}))
    safetensors.save_file(packed, path / "packed/model.safetensors", {"format": "pt"})
    safetensors.save_file({k: v.contiguous() for k, v in dense.items()}, path / "dense/new", {"format": "pt"})
    (path / "dense/new").replace(path / "dense/model.safetensors")
    return AutoModel.from_pretrained(path / "dense", experts_implementation="eager")


def load(path, keep=False, **options):
    if keep:
        options["config"] = keep_packed(transformers.AutoConfig.from_pretrained(path))
    model, report = AutoModel.from_pretrained(path, output_loading_info=True, **{"dtype": torch.float32, **options})
    assert not any(report.values())
    return model


def write_fp8_checkpoint(path, name="qwen3_moe", features=256, block=(128, 128), scale_fmt="float", fp4=False):
    """Only the experts are quantised: transformers' FP8 linear layers need kernels from the Hub."""
    owner = types.SimpleNamespace(
        quantization_config=types.SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    )

    def convert(matrix):
        if fp4:
            weight = functional.quantize_mxfp4(matrix[None])
            values, scales = weight.blocks[0].flatten(1).view(torch.int8), weight.scales[0].view(torch.float8_e8m0fnu)
            scales = scales if scale_fmt == "ue8m0" else scales.float()
        else:
            rows, columns = matrix.shape
            matrix = torch.nn.functional.pad(matrix, (0, -columns % block[1], 0, -rows % block[0])) if block else matrix
            values, scales = fp8.Fp8Quantize(owner).convert({"w": matrix}).values()
        expanded = fp8.Fp8Dequantize(owner)._dequantize_one(values, scales, torch.float32)
        if not fp4:
            values, expanded = values[:rows, :columns], expanded[:rows, :columns]
        return {"weight": values, "weight_scale_inv": scales}, expanded

    model = wide_model(name, features)
    dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "scale_fmt": scale_fmt,
        "modules_to_not_convert": dense,
    }
    options = {"expert_dtype": "fp4"} if fp4 else {}  # 5.17 reads it from the model's config, and 5.27 from this one
    config.update(options)
    return write_checkpoint(path, model, EXPERT_MATRIX, convert, quantization_config=config, **options)


def write_compressed_checkpoint(path, scheme, name="qwen3_moe", features=128, pattern=EXPERT_MATRIX, **options):
    compressed = importlib.import_module("tests.compressed")
    scheme, model = compressed.weight_scheme(scheme, **options), wide_model(name, features)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    ignore = [name for name in linear if not re.search(pattern, f"{name}.weight")]
    scheme.targets = ["Linear", "re:.*experts.*"]
    config = compressed.library.quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed", ignore=ignore
    )
    expanded = write_checkpoint(path, model, pattern, lambda matrix: compressed.compress(matrix, scheme))
    compressed.library.compressors.ModelCompressor(config).update_config(path / "packed")
    return expanded
