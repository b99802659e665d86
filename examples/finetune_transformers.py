"""Fine-tunes a transformers Mixture-of-Experts model with LoRA adapters, saves them, loads them again and generates.

python examples/finetune_transformers.py --output DIR                  # Granite 3.1 1B-A400M, on Python's reference
python examples/finetune_transformers.py --output DIR --quantize int4  # the same over 4-bit experts
python examples/finetune_transformers.py --output DIR --model Qwen/Qwen3-30B-A3B --text FILE --checkpointing

It needs transformers, peft and accelerate. The saved adapter is peft's own, and also loads without megablocks.
"""

from __future__ import annotations

import argparse
import gc
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from megablocks.integrations.peft import fuse_adapters
from megablocks.integrations.transformers import keep_mxfp4, quantize_experts

HELD_OUT = 4  # windows at the end of the text, on which the loss is reported


class Report(NamedTuple):
    """The held-out loss at each stage, and what the reloaded model wrote."""

    before: float
    after: float
    reloaded: float
    text: str


def load(args: argparse.Namespace) -> Any:
    """The frozen model. `fuse_adapters` is all that we add to a usual script."""
    config = AutoConfig.from_pretrained(args.model)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        config = keep_mxfp4(config)
    dtype = getattr(torch, args.dtype)
    model = AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=dtype, device_map=args.device)
    if args.quantize:
        quantize_experts(model, args.quantize)
    return fuse_adapters(model)


@torch.no_grad()
def mean_loss(model: Any, windows: Tensor) -> float:
    model.eval()
    return sum(model(row, labels=row, use_cache=False).loss.item() for row in windows.split(1)) / len(windows)


def train(model: Any, tokens: Tensor, args: argparse.Namespace) -> None:
    if args.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, args.lr, weight_decay=0, fused=True)
    windows = tokens.unfold(0, args.context, 1)
    for _ in (progress := trange(args.steps, desc="Training", unit="step")):
        batch = windows[torch.randint(len(windows), (args.batch,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def parse_arguments(argv: list[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="a folder for the adapter")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="by default, Python's language reference")
    add("--prompt", help="by default, the start of the held-out text")
    add("--quantize", choices=["fp8", "int4", "mxfp4"], help="the experts, once they are loaded")
    add("--checkpointing", action="store_true", help="recompute each layer in the backward pass")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the frozen weights")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--lr", type=float, default=5e-4, help="default: %(default)s")
    counts = {"rank": 16, "steps": 100, "batch": 4, "context": 256, "new-tokens": 48}
    for option, default in counts.items():
        add(f"--{option}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args(argv)
    for option in counts:
        value, least = getattr(args, option.replace("-", "_")), 2 if option == "context" else 1
        if value < least:
            parser.error(f"--{option}: expected at least {least}, got {value}")
    if args.text is not None and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    if args.output.exists() and not args.output.is_dir():
        parser.error(f"--output: {args.output} is not a folder")
    return parser, args


def main(argv: list[str] | None = None) -> Report:
    parser, args = parse_arguments(argv)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=args.device)
    if len(tokens) < (needed := (HELD_OUT + 1) * args.context):
        parser.error(f"--text: expected at least {needed} tokens, got {len(tokens)}")
    tokens, held_out = tokens[: -HELD_OUT * args.context], tokens[-HELD_OUT * args.context :].view(HELD_OUT, -1)

    targets = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]  # up_proj, where there is no gate
    config = LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=[], target_parameters=targets)
    model = get_peft_model(load(args), config)
    model.print_trainable_parameters()
    print(f"Held-out loss before training: {(before := mean_loss(model, held_out)):.4f}", flush=True)
    train(model, tokens, args)
    print(f"Held-out loss after training: {(after := mean_loss(model, held_out)):.4f}", flush=True)
    model.save_pretrained(args.output)
    del model
    gc.collect()  # so that two models never lie in memory together

    model = PeftModel.from_pretrained(load(args), args.output, torch_device=args.device)
    print(f"Held-out loss, loaded from {args.output}: {(reloaded := mean_loss(model, held_out)):.4f}", flush=True)
    prompt = tokenizer(args.prompt or tokenizer.decode(held_out[0, :16]), return_tensors="pt").to(args.device)
    written = tokenizer.decode(model.generate(**prompt, max_new_tokens=args.new_tokens, do_sample=False)[0])
    print(written)
    return Report(before, after, reloaded, written)


if __name__ == "__main__":
    main()
