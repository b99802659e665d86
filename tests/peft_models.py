"""Small transformers models with peft's adapters on their experts. B is random: zeros would hide a wrong layout."""

import contextlib
from unittest import mock

import pytest
import torch
from packaging.version import Version
from torch.nn.utils import parametrize

from megablocks import functional
from megablocks.integrations.transformers import _weights, quantize_experts
from tests.small_models import runs_our_experts

peft = pytest.importorskip("peft")

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
recent_peft = pytest.mark.skipif(
    Version(peft.__version__) < Version("0.22"),
    reason="peft 0.19 takes one adapter for parameters, and fails to load most families' beside transformers 5.17",
)


def lora_config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": [], "target_parameters": TARGETS, **options})


@torch.no_grad()
def randomize(model, adapter="default"):
    """The same values for the same names, and about the size of the weights."""
    generator = torch.Generator().manual_seed(sum(adapter.encode()))
    for name, parameter in sorted(model.named_parameters()):
        if "lora_" in name and f".{adapter}." in name:
            std = parameter.shape[1] ** -0.5 if "lora_A" in name else 0.25
            parameter.copy_(std * torch.randn(parameter.shape, generator=generator))
    return model


def with_adapters(model, **options):
    return randomize(peft.get_peft_model(model, lora_config(**options)))


@torch.no_grad()
def quantize_twins(model, twin, format):
    """Packs the experts of `model`, and gives those of its dense `twin` the same values."""
    quantize_experts(model, format)
    for packed, dense in zip(model.model.layers, twin.model.layers):
        for ours, theirs in zip(_weights.read_weights(packed.mlp.experts), _weights.read_weights(dense.mlp.experts)):
            theirs.copy_(getattr(functional, f"dequantize_{format}")(ours, torch.float32))


@contextlib.contextmanager
def never_merges():
    """Fails unless our experts run, and if peft merges an adapter into one of their weights."""
    register = parametrize.register_parametrization
    with mock.patch.object(parametrize, "register_parametrization", wraps=register) as spy, runs_our_experts():
        yield
    assert not [call.args[1] for call in spy.call_args_list if call.args[1].endswith("_proj")]
