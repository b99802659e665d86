"""Small, ragged training steps and inference calls for compute-sanitizer. They take a few seconds:

    compute-sanitizer --tool memcheck --error-exitcode 1 python scripts/memcheck.py

Each tensor gets an allocation of its own: inside the caching allocator's blocks, a stray access would pass.
"""

from __future__ import annotations

import os

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megablocks import functional
from megablocks.functional import AccumulatedWeight, LoRAWeight, grouped_experts, moe_experts

EXPERTS, TOP_K = 5, 3


def leaf(*shape: int) -> Tensor:
    """Data is made and checked on the CPU, so that the sanitizer instruments few kernels but ours."""
    return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16().cuda().requires_grad_()


def column_major(*shape: int) -> Tensor:
    return leaf(shape[0], shape[2], shape[1]).detach().mT.requires_grad_()


def accumulated(*shape: int) -> AccumulatedWeight:
    return AccumulatedWeight(leaf(*shape), torch.zeros(shape).cuda())


def packed(format: str) -> Callable[..., Any]:
    return lambda *shape: getattr(functional, f"quantize_{format}")(torch.randn(shape) * shape[-1] ** -0.5).to("cuda")


def cast(*shape: int) -> Any:
    return functional.quantize_fp8(leaf(*shape), trainable=True)


def adapted(base: Callable[..., Any], rank: int) -> Callable[..., LoRAWeight]:
    return lambda e, rows, columns: LoRAWeight(base(e, rows, columns), leaf(e, rank, columns), leaf(e, rows, rank), 1.0)


def step(
    sizes: tuple[int, int, int],
    weight: Callable[..., Any] = leaf,
    gate: str | None = "concatenated",
    *,
    biased: bool = False,
    is_sorted: bool = False,
    **options: Any,
) -> None:
    tokens, hidden, features = sizes
    columns = features if gate in (None, "separate") else 2 * features
    weights = weight(EXPERTS, columns, hidden), weight(EXPERTS, hidden, features)
    if gate == "separate":
        options["w_gate"], gate = weight(EXPERTS, columns, hidden), None
    elif biased:
        options.update(up_bias=leaf(EXPERTS, columns), down_bias=leaf(EXPERTS, hidden))
    # Expert 1 stays empty. With biases some slots are skipped; without, the last group ends with the buffers.
    choices = torch.tensor([0, 2, 2, 2, 3, 4, *([-1, EXPERTS] if biased else [])])
    expert_ids, x = choices[torch.randint(len(choices), (tokens, TOP_K))], leaf(tokens, hidden)
    counts = (expert_ids[:, :1] == torch.arange(EXPERTS)).sum(0)
    routing = [counts.cuda()] if is_sorted else [expert_ids.cuda(), leaf(tokens, TOP_K)]
    experts: Any = grouped_experts if is_sorted else moe_experts
    out = experts(x, *routing, *weights, gate=gate, **options)
    out.backward(leaf(tokens, hidden).detach())
    with torch.no_grad():
        inferred = experts(x, *routing, *weights, gate=gate, **options)
    assert all(result.cpu().isfinite().all() for result in (out, inferred, x.grad))
    print(f"ran (T, H, F)={sizes}, {type(weights[0]).__name__}, gate={gate}, {list(options)}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    for index, gate in enumerate(["concatenated", "interleaved", "separate", None]):
        for transposed in (False, True):
            sizes = (211, 200, 136) if transposed == (index < 2) else (3, 72, 328)
            step(sizes, column_major if transposed else leaf, gate, biased=transposed == (index % 2 == 1))
        step((401, 208, 128), packed("fp8") if index % 2 else cast, gate, biased=index < 2, precision="fp8")
    step((211, 200, 136), accumulated, is_sorted=True, biased=True)
    step((211, 200, 136), adapted(leaf, 72), biased=True, max_rows=600)
    step((5001, 72, 40))  # its longest group is cut into pieces
    for format, gate in [("mxfp4", "concatenated"), ("int4", "separate"), ("fp8", "interleaved")]:
        step((3, 320, 64), packed(format), gate, biased=True)
        step((67, 192, 320), packed(format), gate, is_sorted=True)
        step((401, 192, 64), adapted(packed(format), 8))
        step((1301, 96, 32), packed(format), gate, biased=True)  # expanded


if __name__ == "__main__":
    main()
