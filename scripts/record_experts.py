"""Saves eight experts of a published model with their real input, routing and output gradient, for the FP8 tests.

python -m scripts.record_experts experts.pt    # downloads a model of 2.7 GB, and writes 27 MB
MEGABLOCKS_RECORDED_EXPERTS=experts.pt pytest tests/functional/test_fp8_precision.py -k published
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megablocks.integrations.transformers import convert

MODEL, LAYER, EXPERTS, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 20, 8, 512


def record() -> dict[str, torch.Tensor]:
    """The keywords of `moe_experts`, which skips the ids of the other experts, and "grad"."""
    text = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    model = convert(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).requires_grad_(False))
    experts = model.model.layers[LAYER].block_sparse_moe.experts
    recorded = {"w_up": experts.gate_up_proj[:EXPERTS], "w_down": experts.down_proj[:EXPERTS]}

    def keep(_: Any, arguments: tuple[torch.Tensor, ...], out: torch.Tensor) -> None:
        recorded.update(zip(("x", "expert_ids", "expert_weights"), arguments))
        out.requires_grad_().register_hook(lambda grad: recorded.update(grad=grad))

    experts.register_forward_hook(keep)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: tensor.detach().clone() for name, tensor in recorded.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    torch.save(record(), output)
