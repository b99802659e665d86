"""Whole layers, many times over. Some races show only in one call of a hundred, and only when every SM is busy."""

import pytest
import torch

from megablocks import functional
from tests.functional.experts_layer import make_layer, step
from tests.functional.packed_layer import FORMATS, first_tokens

pytestmark = [pytest.mark.hopper, pytest.mark.large]


def differing_calls(call, repeats):
    first = call()
    differs = [torch.stack([(a != b).any() for a, b in zip(call(), first)]).any() for _ in range(repeats)]
    return int(sum(differs))


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_training_steps(precision):
    layer = make_layer("cuda", 16384, 2048, 1024, experts=32, top_k=8, biased=True)
    grad, layer["precision"] = torch.randn_like(layer["x"]), precision
    assert differing_calls(lambda: step(layer, grad).values(), 40) == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_stage_of_packed_weights_is_read_before_it_is_refilled(format):
    layer, quantize = make_layer("cuda", 512, 4096, 14336, experts=8), getattr(functional, f"quantize_{format}")
    layer.update({name: quantize(layer[name]) for name in ("w_up", "w_down")})
    assert differing_calls(lambda: [functional.moe_experts(**first_tokens(layer, 128))], 1000) == 0
    assert differing_calls(lambda: step(layer).values(), 200) == 0
