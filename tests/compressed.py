"""Tensors as the compressed-tensors library writes and reads them."""

import pytest
import torch
import torch.nn.functional as F

library = pytest.importorskip("compressed_tensors")


def weight_scheme(name, **options):
    """`name` is as "fp8-block" or "int4-32"."""
    kind, detail = name.split("-")
    if kind == "int4":
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": int(detail)}
    else:
        block = [128, 128] if detail == "block" else None
        weights = {"type": "float", "num_bits": 8, "strategy": detail, "block_structure": block}
    format = "pack-quantized" if kind == "int4" else "float-quantized"
    return library.quantization.QuantizationScheme(targets=["Linear"], weights=weights, format=format, **options)


def compress(matrix, scheme):
    """The tensors that a checkpoint has for `matrix`, and the values that the library reads back from them."""
    arguments, (rows, columns) = scheme.weights, matrix.shape
    blocks = {"block": (128, 128), "channel": (1, columns), "tensor": matrix.shape, "group": (1, arguments.group_size)}
    largest = F.max_pool2d(matrix.abs()[None], tuple(blocks[arguments.strategy]), ceil_mode=True)[0]
    largest = largest.flatten() if arguments.strategy == "tensor" else largest
    scale, _ = library.quantization.utils.calculate_qparams(-largest, largest, arguments)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress({"weight": matrix, "weight_scale": scale}, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"][:rows, :columns].to(torch.float32)
