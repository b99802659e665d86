"""Trains a byte-level Mixture-of-Experts language model in bfloat16 and in FP8, from the same seeds.

The text is the Python source of the installed torch, of which every fiftieth part is held out. The two runs of a seed
share their first weights and their batches. Parameters are float32, and all but the experts' products is bfloat16.

    python -m benchmarks.loss_curve --json loss.json
    python -m scripts.loss_chart loss.json --output docs/fp8-loss.svg
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megablocks.functional import moe_experts, quantize_fp8, route

from . import _timing, _workload

SIZES = dict(steps=3000, batch=64, context=256, layers=4, hidden=512, features=512, experts=8, top_k=2)
HEAD_SIZE, VOCABULARY, POINTS, HELD_OUT_BATCHES = 64, 256, 50, 32


class Block(nn.Module):
    def __init__(self, sizes: argparse.Namespace) -> None:
        super().__init__()
        hidden, features, experts, self.top_k = sizes.hidden, sizes.features, sizes.experts, sizes.top_k
        self.attention_norm, self.moe_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out, self.router = (nn.Linear(hidden, n, bias=False) for n in (3 * hidden, hidden, experts))
        self.w_up = nn.Parameter(0.02 * torch.randn(experts, 2 * features, hidden))
        self.w_down = nn.Parameter(0.02 * torch.randn(experts, hidden, features))

    def forward(self, x: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
        """Also returns the balancing loss."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        tokens = self.moe_norm(x).flatten(0, 1).bfloat16()
        logits = self.router(tokens).float()
        weights, ids = route(logits, self.top_k, normalize=True)
        matrices: list[Any] = [self.w_up.bfloat16(), self.w_down.bfloat16()]
        matrices = [quantize_fp8(each, trainable=True) for each in matrices] if fp8 else matrices
        y = moe_experts(tokens, ids, weights, *matrices, precision="fp8" if fp8 else None)
        shares = torch.zeros_like(logits).scatter_(1, ids, 1 / self.top_k).mean(0)
        return x + y.view_as(x), len(shares) * (shares * logits.softmax(1).mean(0)).sum()


class LanguageModel(nn.Module):
    def __init__(self, sizes: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, sizes.hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(sizes.context, sizes.hidden))
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.head = nn.Sequential(nn.LayerNorm(sizes.hidden), nn.Linear(sizes.hidden, VOCABULARY))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, windows: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
        """The loss of each next byte, and the mean balancing loss."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x, balance = self.embedding(windows[:, :-1].long()) + self.positions, []
            for block in self.blocks:
                x, each = block(x, fp8)
                balance.append(each)
            logits = self.head(x).flatten(0, 1).float()
        return F.cross_entropy(logits, windows[:, 1:].flatten().long(), reduction="none"), torch.stack(balance).mean()


def read_windows(path: Path, length: int) -> tuple[Tensor, Tensor]:
    """Those to train on and those held out, in a fixed random order. None overlap."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    text = bytearray().join(file.read_bytes() for file in files)
    if len(text) < 50 * length:
        raise SystemExit(f"--text: expected at least {50 * length} bytes, got {len(text)}")
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, length, length).to(_workload.DEVICE)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0)).to(windows.device)
    return windows[order[len(order) // 50 :]], windows[order[: len(order) // 50]]


def train(sizes: argparse.Namespace, training: Tensor, held_out: Tensor, seed: int, fp8: bool) -> dict[str, Any]:
    torch.manual_seed(seed)
    with training.device:
        model, order = LanguageModel(sizes), torch.randperm(len(training))
        batches = order[torch.arange(sizes.steps * sizes.batch) % len(order)].view(sizes.steps, sizes.batch)
    if fp8 and torch.equal(*(model(training[batches[0]], each)[0] for each in (False, True))):
        raise SystemExit("This GPU runs experts of this size in bfloat16 under precision='fp8'. Try larger sizes.")
    optimizer = torch.optim.AdamW(model.parameters(), sizes.lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    losses, start = [], time.perf_counter()
    for step, batch in enumerate(batches):
        warm, decay = min(20 * (step + 1) / sizes.steps, 1), 0.55 + 0.45 * math.cos(math.pi * step / sizes.steps)
        optimizer.param_groups[0]["lr"] = sizes.lr * warm * decay
        by_byte, balance = model(training[batch], fp8)
        loss = by_byte.mean()
        (loss + 0.01 * balance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    curve = [part.mean().item() for part in torch.stack(losses).tensor_split(min(POINTS, sizes.steps))]
    seconds = time.perf_counter() - start
    with torch.no_grad():
        parts = held_out[: HELD_OUT_BATCHES * sizes.batch].split(sizes.batch)
        final = torch.cat([model(part, fp8)[0] for part in parts]).mean().item()
    precision = "fp8" if fp8 else "bfloat16"
    return {"precision": precision, "seed": seed, "curve": curve, "held_out": final, "seconds": seconds}


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, value in SIZES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=value, help=f"default: {value}")
    parser.add_argument("--lr", type=float, default=1.5e-3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--text", type=Path, default=Path(torch.__file__).parent, help="a file, or a folder of .py files"
    )
    parser.add_argument("--json", help="write the results to this file")
    sizes = parser.parse_args(argv)
    if min(getattr(sizes, name) for name in (*SIZES, "seeds")) < 1 or sizes.hidden % HEAD_SIZE:
        parser.error(f"expected positive sizes, and for --hidden a multiple of {HEAD_SIZE}")
    if not sizes.text.exists():
        parser.error(f"--text: {sizes.text} does not exist")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    _timing.print_environment()
    windows = read_windows(sizes.text, sizes.context + 1)
    print(f"{sizes.steps * sizes.batch / len(windows[0]):.2f} passes over {windows[0].numel():,} bytes", flush=True)
    runs = [train(sizes, *windows, seed, fp8) for seed in range(sizes.seeds) for fp8 in (True, False)]
    rows = [
        [run["precision"], run["seed"], f"{run['curve'][-1]:.4f}", f"{run['held_out']:.4f}", run["seconds"]]
        for run in runs
    ]
    _timing.print_table(["", "seed", "last training loss", "held-out loss", "seconds"], rows)
    rounded, exact = ([run["held_out"] for run in runs[first::2]] for first in (0, 1))
    gap, spread = statistics.mean(rounded) / statistics.mean(exact) - 1, max(exact) / min(exact) - 1
    print(f"\nHeld-out loss, FP8 over bfloat16: {gap:+.2%}. Between bfloat16's seeds: {spread:.2%}")
    if sizes.json:
        _timing.write_json(sizes.json, {"sizes": {name: getattr(sizes, name) for name in SIZES}, "runs": runs})
    return runs


if __name__ == "__main__":
    main()
