"""Prints a published Mixture-of-Experts model's perplexity and speed, with our experts and with transformers' own.

python examples/perplexity.py    # downloads a model of 2.7 GB, and reads this project's licence
python examples/perplexity.py --model NAME --text FILE --dtype bfloat16
python examples/perplexity.py --dtype bfloat16 --experts megablocks --formats fp8 fp8-precision int4 mxfp4
"""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megablocks.integrations.transformers import quantize_experts, register, set_precision

IMPLEMENTATIONS = ["eager", "grouped_mm", "megablocks"]
FORMATS = ["fp8", "fp8-precision", "int4", "mxfp4"]  # the second has precision="fp8" too


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
    return math.exp(torch.stack(losses).mean().item())  # `item` waits for the device


def report(name: str, model: Any, windows: torch.Tensor) -> None:
    if windows.is_cuda:  # the first call may compile kernels
        perplexity(model, windows[:1])
    start = time.perf_counter()
    result = perplexity(model, windows)
    print(f"{name:<14}{result:>12.5f}{windows.numel() / (time.perf_counter() - start):>12.0f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--context", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=4, help="at most this many, from the start of the text")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--experts", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[], help="also quantised")
    args = parser.parse_args(argv)
    if not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    if min(args.windows, args.context - 1) < 1:
        parser.error("--windows must be at least 1, and --context at least 2")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < args.context:
        parser.error(f"--text: expected at least {args.context} tokens, got {len(tokens)}")
    windows = tokens.unfold(0, args.context, args.context)[: args.windows].to(args.device)

    def load(implementation: str) -> Any:
        options = {"dtype": args.dtype, "experts_implementation": implementation}
        return AutoModelForCausalLM.from_pretrained(args.model, **options).to(args.device)

    register()
    print(f"{args.model}: {len(windows)} x {args.context} tokens, {args.dtype} on {args.device}")
    print(f"{'experts':<14}{'perplexity':>12}{'tokens/s':>12}")
    for implementation in args.experts:
        report(implementation, load(implementation), windows)
    for name in args.formats:
        format, _, rounded = name.partition("-")
        model = quantize_experts(load("megablocks"), format)
        report(name, set_precision(model, "fp8" if rounded else None), windows)
        del model


if __name__ == "__main__":
    main()
