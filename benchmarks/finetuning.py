"""A step of fine-tuning a whole model with peft's adapters on its experts: forward, the loss, backward and AdamW.

The model has a published architecture and random bfloat16 weights, made on the GPU. Every layer is checkpointed, and
the adapters are in float32. A step is called eagerly. Peak memory is all that torch holds, the weights included.

    qwen3-30b     with `fuse_adapters`, and with peft's own forward over transformers' default experts. It needs 80 GB
    gpt-oss-20b   with `fuse_adapters` over MXFP4 experts

    python -m benchmarks.finetuning
    python -m benchmarks.finetuning qwen3-30b --layers 4 --profile
"""

from __future__ import annotations

import argparse
import gc
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from megablocks.integrations.peft import fuse_adapters
from megablocks.integrations.transformers import quantize_experts

from . import _timing, _workload
from .transformers_layers import MODELS, TOLERANCE, difference

OURS, PEFT = "megablocks", "grouped_mm"  # experts implementations. On any but ours, the wrappers are peft's


class Job(NamedTuple):
    layers: int
    tokens: int
    format: str | None


JOBS = {"qwen3-30b": Job(48, 4096, None), "gpt-oss-20b": Job(24, 2048, "mxfp4")}


def build(fields: dict[str, Any], job: Job, rank: int, modules: Sequence[str]) -> Any:
    config = AutoConfig.for_model(**fields, num_hidden_layers=job.layers, pad_token_id=None)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(modules), target_parameters=targets)
    torch.manual_seed(0)
    with torch.device(_workload.DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Tokens then stay unlike through the layers, and spread over the experts as in a trained model.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        if job.format is not None:
            quantize_experts(model, job.format)
        model = peft.get_peft_model(fuse_adapters(model), adapters)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, the contenders would agree whatever they did with it
            torch.nn.init.normal_(parameter, std=0.2 / rank**0.5)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


@torch.no_grad()
def last_logits(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, use_cache=False, logits_to_keep=64).logits


def run(name: str, args: argparse.Namespace) -> None:
    job = JOBS[name]._replace(layers=args.layers or JOBS[name].layers, tokens=args.tokens or JOBS[name].tokens)
    model = build(MODELS[name], job, args.rank, args.modules)
    tokens = torch.randint(model.config.vocab_size, (1, job.tokens), device=_workload.DEVICE)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, 1e-5, fused=True)
    names = [OURS] if job.format else [OURS, PEFT]
    losses, logits, peaks, samples = [], {}, {}, {each: [] for each in names}

    def step() -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    for each in names:
        model.set_experts_implementation(each)
        logits[each] = last_logits(model, tokens)
    with model.disable_adapter():
        unadapted = difference(last_logits(model, tokens), logits[names[-1]])
    for each in names:
        model.set_experts_implementation(each)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
        step()  # the first has no optimizer state beside its activations
        peaks[each] = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    for each in _timing.turns(names, args.rounds):
        model.set_experts_implementation(each)
        samples[each].append(_timing.wall_time(step))

    seconds = {each: statistics.median(times) for each, times in samples.items()}
    rows = [
        ["fuse_adapters" if each == OURS else f"peft over {each}", 1e3 * time, time / seconds[OURS], *peaks[each]]
        for each, time in seconds.items()
    ]
    title = f"{name}: {job.layers} layers, {job.tokens} tokens, {job.format or 'bfloat16'} experts, rank {args.rank}"
    title += f", {sum(map(torch.numel, adapters)) / 1e6:.0f}M trained parameters"
    _timing.print_table(["", "ms", "over ours", "peak GiB", "reserved GiB"], rows, title=title)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. The adapters move the logits by {unadapted:.1%}.")
    if args.profile:
        model.set_experts_implementation(OURS)
        print_longest_kernels(step)
    if not losses[-1] < losses[0]:
        raise SystemExit(f"{name}: the loss did not fall")
    if PEFT in names:
        print(f"Our logits differ from peft's by {(error := difference(logits[OURS], logits[PEFT])):.1%}.", flush=True)
        if not error <= min(TOLERANCE, unadapted / 2):
            raise SystemExit(f"{name}: the results disagree")


def print_longest_kernels(step: _timing.Call) -> None:
    times: dict[str, list[float]] = {}
    for event in _timing.launches(step, 1):
        times.setdefault(event.name[:120], []).append(event.time_range.elapsed_us() / 1e3)
    rows = sorted(([name, len(each), sum(each)] for name, each in times.items()), key=lambda row: -row[2])
    total = ["all", sum(row[1] for row in rows), sum(row[2] for row in rows)]
    _timing.print_table(["kernel", "calls", "ms"], [total, *rows[:25]])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", help="by default, all")
    add("--layers", type=int, help="by default, the whole model's")
    add("--tokens", type=int, help="of the one sequence; by default 4,096 and 2,048")
    add("--rank", type=int, default=16)
    add("--modules", nargs="+", default=[], help="more modules with adapters, such as q_proj")
    add("--rounds", type=int, default=5)
    add("--profile", action="store_true", help="also list the longest kernels of our step")
    args = parser.parse_args(argv)
    if not set(args.names) <= set(JOBS):
        parser.error(f"names: expected some of {list(JOBS)}, got {args.names}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    _timing.print_environment("transformers", "peft")
    for name in args.names or JOBS:
        run(name, args)
        gc.collect()  # or this model would lie beside the next one


if __name__ == "__main__":
    main()
