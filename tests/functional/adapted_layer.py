"""Layers with adapters as flat keyword arguments, so that `step` differentiates by the factors too.

A weight `w` has the factors `w.a` and `w.b`, and those of a second adapter are `w.a2` and `w.b2`.
"""

import pytest
import torch

from megablocks.functional import LoRAWeight, moe_experts
from tests.checks import dirty_memory
from tests.functional.experts_layer import compare, formula, step
from tests.functional.packed_layer import FORMATS, PACKED_TOLERANCE, WEIGHTS, pack

SCALES = {"": 0.7, "2": -1.5}
each_base = pytest.mark.parametrize("base", ["dense", *FORMATS])


def over(base, layer):
    """The layer with weights in this format, and their values."""
    if base == "dense":
        return layer, None
    packed, dense = pack(layer, FORMATS[base])
    return packed, {name: dense[name] for name in WEIGHTS if name in dense}


def factors(layer, rank=16, names=WEIGHTS, dtype=None, suffix=""):
    """Random, and such that the adapter changes a weight by about as much as the weight's own size."""
    found, rows = {}, layer.get("x", layer.get("rows"))
    for name in names:
        if name in layer:
            experts, outputs, inputs = layer[name].shape
            for key, shape in (("a", (experts, rank, inputs)), ("b", (experts, outputs, rank))):
                factor = torch.randn(shape) * shape[2] ** -0.5
                found[f"{name}.{key}{suffix}"] = factor.to(rows.device, dtype or rows.dtype)
    return found


def _with_weights(function, combine):
    def run(**layer):
        for name in WEIGHTS:
            for suffix, scale in SCALES.items():
                if f"{name}.a{suffix}" in layer:
                    a, b = layer.pop(f"{name}.a{suffix}"), layer.pop(f"{name}.b{suffix}")
                    layer[name] = combine(layer[name], a, b, scale)
        return function(**layer)

    return run


def adapted(function=moe_experts):
    return _with_weights(function, LoRAWeight)


def merged(function=formula):
    return _with_weights(function, lambda base, a, b, scale: base + scale * b @ a)


def frozen_base(layer):
    return [name for name in layer if name not in WEIGHTS]


def expected_adapted(dense, grad, trained, function=formula):
    wide = {name: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in dense.items()}
    return step(wide, grad.double(), function=merged(function), trained=trained)


def tolerance(dtype):
    """The thin rows are one more rounding in each product, as an expanded weight is."""
    return PACKED_TOLERANCE[dtype]


def check_adapted(layer, dense=None, trained=None, functions=(moe_experts, formula), slack=1):
    """The result, with autograd and without, and the gradients: by default all but the bases'.

    `dense` has the values of `layer`'s packed weights.
    """
    rows, ours = layer.get("x", layer.get("rows")), adapted(functions[0])
    grad, trained, bound = torch.randn_like(rows), trained or frozen_base(layer), slack * tolerance(rows.dtype)
    expected = expected_adapted({**layer, **(dense or {})}, grad, trained, functions[1])
    dirty_memory(rows.device)
    results = step(layer, grad, function=ours, trained=trained)
    compare(results, expected, bound, whole_experts=True)
    assert all(results[name].dtype == layer[name].dtype for name in results if name != "out")
    dirty_memory(rows.device)
    with torch.no_grad():
        compare({"out": ours(**layer)}, {"out": expected["out"]}, bound)
    return results
