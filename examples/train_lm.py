"""Trains a small byte-level Mixture-of-Experts language model, then prints a sample from it.

python examples/train_lm.py [--text FILE] [--balance loss|bias|none]
torchrun --nproc-per-node 2 examples/train_lm.py --expert-parallel
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from megablocks import Arguments, dMoE
from megablocks.layers import mpu, router

DEFAULTS = {
    "cpu": dict(steps=600, batch=16, context=64, layers=2, hidden=96, features=96, experts=8, top_k=2, lr=6e-3),
    "gpu": dict(steps=500, batch=64, context=256, layers=6, hidden=512, features=512, experts=32, top_k=4, lr=1e-3),
}
HEAD_SIZE = 32
VOCABULARY = 256
BIAS_RATE = 1e-2  # ten times DeepSeek-V3's, for a run this short


class Block(nn.Module):
    def __init__(self, args: Arguments) -> None:
        super().__init__()
        hidden = args.hidden_size
        self.attention_norm, self.moe_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.moe = dMoE(args)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, args: Arguments, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, args.hidden_size)
        self.positions = nn.Parameter(torch.randn(context, args.hidden_size) * 0.02)
        self.blocks = nn.Sequential(*(Block(args) for _ in range(args.num_layers)))
        self.head = nn.Sequential(nn.LayerNorm(args.hidden_size), nn.Linear(args.hidden_size, VOCABULARY))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(text) + self.positions[: text.shape[1]]))


def train(model: nn.Module, args: Arguments, text: Tensor, options: argparse.Namespace) -> list[float]:
    """Returns the losses that the progress bar showed."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(1 + rank)  # each rank draws its own batches
    windows = text.unfold(0, options.context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1) * (0.55 + 0.45 * math.cos(math.pi * step / options.steps))
    )
    last_router, chosen = [module for module in model.modules() if isinstance(module, router.LearnedRouter)][-1], {}
    last_router.register_forward_hook(lambda module, inputs, outputs: chosen.update(ids=outputs[2]))
    every = max(options.steps // (100 if sys.stdout.isatty() else 10), 1)
    losses, last_step, last_time = [], 0, time.perf_counter()
    for step in range(1, options.steps + 1):
        batch = windows[torch.randint(len(windows), (options.batch,), device=text.device)].long()
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()  # the routers add their balancing loss
        optimizer.step()
        if args.moe_selection_bias:
            router.update_selection_biases(model, BIAS_RATE, group=dist.group.WORLD)
        optimizer.zero_grad()
        schedule.step()
        if rank == 0 and (step % every == 0 or step in (1, options.steps)):
            losses.append(loss.item())
            now = time.perf_counter()
            speed = (step - last_step) * ranks * options.batch * options.context / (now - last_time)
            load = chosen["ids"].flatten().bincount(minlength=options.experts)
            show_progress(step, options.steps, losses[-1], speed, load.tolist())
            last_step, last_time = step, now
    return losses


def show_progress(step: int, steps: int, loss: float, speed: float, tokens_per_expert: list[int]) -> None:
    """The load is that of the last layer, one bar for each expert, and then the busiest one's over the mean."""
    bar = ("█" * (20 * step // steps)).ljust(20, "·")
    load = "".join("▁▂▃▄▅▆▇█"[7 * count // max(tokens_per_expert)] for count in tokens_per_expert)
    load += f" {max(tokens_per_expert) * len(tokens_per_expert) / sum(tokens_per_expert):.2f}x"
    line = f"{bar} {step:{len(str(steps))}}/{steps}  loss {loss:.3f}  {speed:9,.0f} tokens/s  expert load {load}"
    print(line, end="\r" if sys.stdout.isatty() and step < steps else "\n", flush=True)


@torch.no_grad()
def sample(model: LanguageModel, prompt: Tensor, length: int) -> str:
    model.eval()
    text = prompt[None].long()
    for _ in range(length):
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            logits = model(text[:, -len(model.positions) :])[:, -1]
        text = torch.cat([text, torch.multinomial((logits.float() / 0.6).softmax(1), 1)], 1)
    return bytes(text[0].tolist()).decode(errors="replace")


def data_parallel(model: nn.Module) -> nn.Module:
    """Averages the gradients of all parameters but the sharded experts', which differ from rank to rank."""
    sharded = [name for name, weight in model.named_parameters() if mpu.param_is_expert_model_parallel(weight)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sharded)
    return DistributedDataParallel(model)


def parse_options(argv: list[str] | None) -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to learn (default: Python's language reference)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--expert-parallel", action="store_true", help="under torchrun, spread experts over the ranks")
    usage = "what evens the load: softmax scores and a loss (default), DeepSeek-V3's sigmoid and bias, or nothing"
    parser.add_argument("--balance", choices=["loss", "bias", "none"], default="loss", help=usage)
    parser.add_argument("--sample", type=int, default=300, help="bytes to generate (default: 300)")
    for name, value in DEFAULTS["cpu"].items():
        usage = f"default: {value} on a CPU, {DEFAULTS['gpu'][name]} on a GPU"
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), help=usage)
    options = parser.parse_args(argv)

    for name, value in DEFAULTS["cpu" if options.device == "cpu" else "gpu"].items():
        if getattr(options, name) is None:
            setattr(options, name, value)
        elif not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if options.hidden % HEAD_SIZE:
        parser.error(f"--hidden must be a multiple of {HEAD_SIZE}")
    if options.expert_parallel and not dist.is_torchelastic_launched():
        parser.error("--expert-parallel needs torchrun")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= options.context:
        parser.error(f"--text must be longer than the context of {options.context} bytes")
    return options, text


def main(argv: list[str] | None = None) -> list[float]:
    options, raw_text = parse_options(argv)
    distributed = dist.is_torchelastic_launched()
    if distributed:
        if options.device == "cuda":
            torch.cuda.set_device(dist.get_node_local_rank())
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    leader = not distributed or dist.get_rank() == 0

    args = Arguments(
        hidden_size=options.hidden,
        ffn_hidden_size=options.features,
        num_layers=options.layers,
        moe_num_experts=options.experts,
        moe_top_k=options.top_k,
        moe_normalize_expert_weights=1,
        moe_scoring="softmax" if options.balance == "loss" else "sigmoid",
        moe_selection_bias=options.balance == "bias",
        moe_loss_weight=0.05 if options.balance == "loss" else 0,
        moe_attach_losses=True,
        moe_router_in_fp32=True,
        moe_expert_model_parallelism=options.expert_parallel,
        mlp_type="glu",
        activation_fn=F.silu,
        bias=False,
        fp16=False,  # float32 parameters; on a GPU, autocast computes in bfloat16
        device=options.device,
    )
    torch.manual_seed(0)
    model = LanguageModel(args, options.context).to(options.device)
    text = torch.frombuffer(bytearray(raw_text), dtype=torch.uint8).to(options.device)
    if leader:
        millions = sum(weight.numel() for weight in model.parameters()) / 1e6
        print(f"{millions:.1f}M parameters on {options.device}, top {options.top_k} of {options.experts} experts")

    losses = train(data_parallel(model) if distributed else model, args, text, options)
    written = sample(model, text[:16], options.sample)  # on every rank, since each holds some of the experts
    if leader:
        print(f"\n{written}")
    if distributed:
        dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    main()
