"""`FlopCounterMode` counts each product as it counts the same one in `torch.matmul`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megablocks
from megablocks import blocksparse, gg_backend, gg_ops, gpt_oss
from tests.failure_modes.inputs import ALIGNED, BLOCK, HEADS, QKV, TOP_K, batch
from tests.failure_modes.operations import CALLS, named, parameters

TOKENS, (HIDDEN, FEATURES) = 21, ALIGNED
ROWS, BLOCKS = TOKENS * TOP_K, 6

# Multiply-adds of the forward pass, and how many times as many the backward pass has.
PRODUCTS = {
    "functional.moe_experts": (ROWS * HIDDEN * 3 * FEATURES, 2),
    "functional.moe_experts-callable": (ROWS * HIDDEN * 6 * FEATURES, 2),
    "functional.moe_experts-inference": (ROWS * HIDDEN * 3 * FEATURES, 0),
    "gg_ops.gmm": (ROWS * HIDDEN * FEATURES, 2),
    "gg_backend.gmm": (ROWS * HIDDEN * FEATURES, 0),
    **dict.fromkeys(["stk.ops.sdd", "stk.ops.dsd", "stk.ops.dds"], (BLOCKS * BLOCK**2 * HIDDEN, 2)),
    **dict.fromkeys(named("gpt_oss.f32_bf16w_matmul", "gpt_oss.f32_bf16w_dense"), (TOKENS * HIDDEN * QKV, 0)),
}


def flops(function, *args):
    with FlopCounterMode(display=False) as counter:
        out = function(*args)
    return counter.get_total_flops(), out


@pytest.mark.parametrize("name", PRODUCTS)
def test_forward_and_backward(name, device):
    tensors = [batch(TOKENS, torch.bfloat16)[parameter].to(device, copy=True) for parameter in parameters(name)]
    for parameter, tensor in zip(parameters(name), tensors):
        tensor.requires_grad_(tensor.is_floating_point() and "bias" not in parameter and parameter != "weights")
    multiply_adds, backward = PRODUCTS[name]
    count, out = flops(CALLS[name], *tensors)
    assert count == 2 * multiply_adds
    if backward:
        assert flops(out.backward, torch.ones_like(out))[0] == backward * count


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_form_of_gmm(mode):
    a, b, sizes = torch.randn(10, 3), torch.randn(2, 3, 7), torch.tensor([4, 6])
    with mode():
        assert flops(gg_ops.gmm, a, b.mT.contiguous(), sizes, True)[0] == 2 * 10 * 3 * 7
        assert flops(gg_backend.gmm, a, b, sizes, False, False, torch.empty(10, 7))[0] == 2 * 10 * 3 * 7


def test_a_block_sparse_product_counts_the_blocks_that_meet(device):
    layouts = [(torch.rand(2, *shape) < 0.6).to(device) for shape in ((3, 4), (4, 5), (3, 5))]
    x, y = (torch.randn(int(layout.sum()), 16, 16, device=device, requires_grad=True) for layout in layouts[:2])
    pairs = int((layouts[0][..., None] & layouts[1][:, None] & layouts[2][:, :, None]).sum())
    count, out = flops(blocksparse.matmul, x, layouts[0], y, layouts[1], layouts[2], 16)
    assert count == 2 * pairs * 16**3 > 0
    assert flops(out.backward, torch.ones_like(out))[0] == 2 * count


@pytest.mark.parametrize("window", [0, 2, 5, 100])
def test_attention_counts_the_positions_that_are_seen(window):
    tensors = batch(TOKENS, torch.float32)
    qkv, cache, out = tensors["qkv"], tensors["cache"], torch.empty(TOKENS, HEADS[0], HEADS[2])
    arguments = (qkv, 0, cache, 0, tensors["sinks"], 0, out, 0, window, cache.stride(0), TOKENS, 3, *HEADS)
    seen = sum(min(window, 3 + token + 1) for token in range(TOKENS))
    assert flops(gpt_oss.f32_sdpa, *arguments)[0] == 2 * 2 * seen * HEADS[0] * HEADS[2]


@pytest.mark.parametrize("order", ["megablocks, torch.utils.flop_counter", "torch.utils.flop_counter, megablocks"])
def test_the_first_call_counts_in_either_order_of_import(order):
    script = f"""
import {order}
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    megablocks.gg_ops.gmm(torch.ones(5, 3), torch.ones(1, 3, 7), torch.tensor([5]))
assert counter.get_total_flops() == 210
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(megablocks.__file__).parents[1], check=True)
