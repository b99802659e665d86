"""Small, ragged training steps and inference calls for compute-sanitizer. They take a few seconds:

    compute-sanitizer --tool memcheck --error-exitcode 1 python scripts/memcheck.py

Each tensor gets an allocation of its own: inside the caching allocator's blocks, a stray access would pass.
"""

from __future__ import annotations

import os

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from megablocks.functional import MXFP4Weight, moe_experts

EXPERTS, TOP_K = 5, 3


def step(tokens: int, hidden: int, features: int, gate: str | None, transposed: bool, biased: bool) -> None:
    """Data is made and checked on the CPU, so that the sanitizer instruments few kernels but ours."""

    def leaf(*shape: int) -> torch.Tensor:
        return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16().cuda().requires_grad_()

    def weight(rows: int, columns: int) -> torch.Tensor:
        return leaf(EXPERTS, columns, rows).mT if transposed else leaf(EXPERTS, rows, columns)

    columns = features if gate in (None, "separate") else 2 * features
    tensors = {
        "x": leaf(tokens, hidden),
        "expert_weights": leaf(tokens, TOP_K),
        "w_up": weight(columns, hidden),
        "w_down": weight(hidden, features),
    }
    if gate == "separate":
        tensors["w_gate"], gate = weight(columns, hidden), None
    elif biased:
        tensors.update(up_bias=leaf(EXPERTS, columns), down_bias=leaf(EXPERTS, hidden))
    # Expert 1 stays empty. With biases some slots are skipped; without, the last group ends with the buffers.
    choices = torch.tensor([0, 2, 2, 2, 3, 4, *([-1, EXPERTS] if biased else [])])
    expert_ids = choices[torch.randint(len(choices), (tokens, TOP_K))].cuda()
    out = moe_experts(**tensors, expert_ids=expert_ids, gate=gate)
    grads = torch.autograd.grad(out, list(tensors.values()), leaf(tokens, hidden).detach())
    with torch.no_grad():
        inferred = moe_experts(**tensors, expert_ids=expert_ids, gate=gate)
    assert all(result.cpu().isfinite().all() for result in (out, inferred, *grads))


def infer_mxfp4(tokens: int, hidden: int, features: int) -> None:
    def weight(rows: int, columns: int) -> MXFP4Weight:
        blocks = torch.randint(256, (EXPERTS, rows, columns // 32, 16), dtype=torch.uint8)
        return MXFP4Weight(blocks, torch.full(blocks.shape[:3], 120, dtype=torch.uint8)).to("cuda")

    x, expert_weights = torch.randn(tokens, hidden).bfloat16().cuda(), torch.rand(tokens, TOP_K).cuda()
    expert_ids = torch.randint(-1, EXPERTS, (tokens, TOP_K)).cuda()
    out = moe_experts(x, expert_ids, expert_weights, weight(2 * features, hidden), weight(hidden, features))
    assert out.cpu().isfinite().all()


def main() -> None:
    torch.manual_seed(0)
    for index, gate in enumerate(["concatenated", "interleaved", "separate", None]):
        for transposed in (False, True):
            sizes = (211, 200, 136) if transposed == (index < 2) else (3, 72, 328)
            step(*sizes, gate, transposed, biased=transposed == (index % 2 == 1))
            print(f"ran gate={gate}, transposed={transposed}, (T, H, F)={sizes}", flush=True)
    for tokens in (3, 211, 1001):
        infer_mxfp4(tokens, 192, 64)
        print(f"ran MXFP4, T={tokens}", flush=True)


if __name__ == "__main__":
    main()
