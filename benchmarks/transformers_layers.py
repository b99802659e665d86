"""Forward and backward in transformers, with our experts and with its own `grouped_mm`. All in bfloat16.

qwen3-30b, gpt-oss-20b   whole decoder layers at that model's widths, with no embedding or vocabulary head
gpt-oss-block            gpt-oss's experts and its whole MoE block, beside plain `moe_experts` of the same size

python -m benchmarks.transformers_layers
python -m benchmarks.transformers_layers qwen3-30b --profile
"""

from __future__ import annotations

import argparse
import functools
import gc
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

import megablocks
from megablocks.functional import moe_experts

from . import _timing
from ._workload import DEVICE, SHAPES, Workload, normal

# What differs from transformers' default configurations.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True, "attn_implementation": "sdpa"},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32, "attn_implementation": "sink_as_key"},
}
TOLERANCE = 0.1  # on the median row: where rounding turns a token to another expert, its row is far off


def sink_as_key(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, s_aux: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """gpt-oss's attention over SDPA. transformers' own choices need a download, a long compilation or tens of GB.

    The sink is a first position with a value of zero. One more dimension of the heads carries its logit.
    """
    width, groups, window = query.shape[3], module.num_key_value_groups, options["sliding_window"]
    query, key, value = (F.pad(tensor, (0, 8, 1, 0)) for tensor in (query, key, value))
    query[..., width], key[:, :, 0, width] = s_aux[:, None] / scaling, 1
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    visible = None
    if window is not None:
        visible = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril().triu(1 - window)
        visible[:, 0] = True
    out = F.scaled_dot_product_attention(query, key, value, visible, is_causal=window is None, scale=scaling)
    return out[:, :, 1:, :width].transpose(1, 2).contiguous(), None


AttentionInterface.register("sink_as_key", sink_as_key)


def step(forward: Callable[[], Tensor], grad: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    out = forward()
    torch.autograd.grad(out, leaves, grad)
    return out.detach()


def peak_bytes(call: Callable[[], object]) -> int:
    """With weights, activations and gradients."""
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def difference(actual: Tensor, expected: Tensor) -> float:
    """The median of the rows' relative differences."""
    return ((actual.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)).median().item()


def report(
    title: str, steps: Mapping[str, Callable[[], Tensor]], same: Sequence[str], args: argparse.Namespace
) -> None:
    """Times the steps. The first is the baseline, and those named in `same` must agree with one another."""
    expected = steps[same[0]]()
    differences = {name: difference(steps[name](), expected) for name in same[1:]}
    del expected
    peaks = {name: peak_bytes(call) for name, call in steps.items()}
    seconds = _timing.take_turns(steps, rounds=args.rounds, calls=args.calls)
    baseline = next(iter(seconds.values()))
    rows = [
        [name, 1e3 * time, f"{time / baseline:.3f}", peaks[name] / 2**30, differences.get(name)]
        for name, time in seconds.items()
    ]
    _timing.print_table(["", "ms", "over the first", "peak GiB", f"output against {same[0]}"], rows, title=title)
    for name in steps if args.profile else ():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            steps[name]()
            torch.cuda.synchronize()
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)[:20]
        rows = [[kernel.key[:120], kernel.count, kernel.device_time_total / 1e3] for kernel in kernels]
        _timing.print_table(["kernel", "calls", "ms"], rows, title=name)
    if not all(value <= TOLERANCE for value in differences.values()):
        raise SystemExit(f"{title}: the results disagree")


def decoder_layers(name: str, args: argparse.Namespace) -> None:
    fields = MODELS[name] | ({"attn_implementation": args.attention} if args.attention else {})
    config = AutoConfig.for_model(**fields, num_hidden_layers=args.layers, vocab_size=8, pad_token_id=None)
    with torch.device(DEVICE):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    x = normal(args.sequences, args.length, config.hidden_size).requires_grad_()
    grad, leaves = torch.randn_like(x), [x, *model.layers.parameters()]

    def forward(implementation: str) -> Tensor:
        model.set_experts_implementation(implementation)
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    steps = {
        implementation: functools.partial(step, functools.partial(forward, implementation), grad, leaves)
        for implementation in ("megablocks", "grouped_mm")
    }
    title = f"{name}: {args.layers} decoder layers, {args.sequences} sequences of {args.length} tokens"
    title += f", {fields['attn_implementation']} attention"
    report(title, steps, ["grouped_mm", "megablocks"], args)


def gpt_oss_block(args: argparse.Namespace) -> None:
    """All contenders get the same routing. The last two compute it themselves, and its gradient."""
    work = Workload(SHAPES["gpt-oss-20b"], routing="router")
    x, ids, weights = work.x, work.expert_ids, work.expert_weights
    with torch.device("meta"):
        block = GptOssMLP(AutoConfig.for_model(**MODELS["gpt-oss-20b"], experts_implementation="megablocks"))
    experts, router = block.experts, block.router
    router.weight, router.bias = nn.Parameter(work.router), nn.Parameter(work.router.new_zeros(work.shape.experts))
    for name, weight in (("gate_up_proj", work.w_up), ("down_proj", work.w_down)):
        setattr(experts, name, nn.Parameter(weight.mT.contiguous()))
        setattr(experts, f"{name}_bias", nn.Parameter(normal(*weight.shape[:2])))
    hub_forward = types.MethodType(megablocks.layers.MegaBlocksMoeMLP.forward, block)
    contenders = {
        "moe_experts": (
            lambda: moe_experts(x, ids, weights, work.w_up, work.w_down),
            [weights, work.w_up, work.w_down],
        ),
        "gpt-oss experts": (lambda: experts(x, ids, weights), [weights, *experts.parameters()]),
        "hub layer": (lambda: hub_forward(x)[0], list(block.parameters())),
        "transformers' block": (lambda: block(x[None])[0].squeeze(0), list(block.parameters())),
    }
    steps = {
        name: functools.partial(step, call, work.grad, [x, *leaves]) for name, (call, leaves) in contenders.items()
    }
    report(f"one gpt-oss-20b block, {len(x)} tokens", steps, list(steps)[1:], args)


def main(argv: Sequence[str] | None = None) -> None:
    benchmarks = {name: functools.partial(decoder_layers, name) for name in MODELS} | {"gpt-oss-block": gpt_oss_block}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="by default, all")
    for option, default in (("layers", 4), ("sequences", 8), ("length", 2048), ("rounds", 7), ("calls", 4)):
        parser.add_argument(f"--{option}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--attention", help="transformers' attn_implementation; by default, one over SDPA")
    parser.add_argument("--profile", action="store_true", help="also list each contender's longest kernels")
    args = parser.parse_args(argv)
    if not set(args.names) <= set(benchmarks):
        parser.error(f"names: expected some of {list(benchmarks)}, got {args.names}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    megablocks.integrations.transformers.register()
    _timing.print_environment("transformers")
    for name in args.names or benchmarks:
        benchmarks[name](args)
        gc.collect()  # or this model would count towards the next one's peak


if __name__ == "__main__":
    main()
