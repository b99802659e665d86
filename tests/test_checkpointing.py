"""A selective-checkpointing policy that saves `ops_to_save()` multiplies no matrices twice."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from megablocks import gg_ops, stk
from megablocks.checkpointing import ops_to_save
from megablocks.functional import grouped_experts, moe_experts


def chosen(x, up, down, **options):
    ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 2
    return moe_experts(x, ids, x[:, :2].sigmoid(), up, down, **options)


def sparse(x, up, down):
    topology = stk.Matrix(
        (128, 128),
        x.new_empty(1, 128, 128),
        *(torch.tensor(v, dtype=t, device=x.device) for v, t in [([0], torch.int16)] * 2 + [([0, 1], torch.int32)]),
    )
    return stk.ops.dsd(stk.ops.sdd(x, up[0].T, topology), up[1])


FUNCTIONS = {
    "moe_experts": chosen,
    "unfused": functools.partial(chosen, activation=torch.tanh),
    "grouped_experts": lambda x, up, down: grouped_experts(x, torch.tensor([100, 28]), up, down),
    "gmm": lambda x, up, down: gg_ops.gmm(gg_ops.gmm(x, up, torch.tensor([9, 119]), True), up, torch.tensor([128, 0])),
    "stk": sparse,
}


def step(function, inputs, saved, compile=False):
    """The gradients, and the floating-point operations of the backward pass."""

    def block(x, up, down):
        return function(x.sin(), up, down).sin()

    def run(*inputs):
        if saved is None:
            return block(*inputs)
        policy = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(block, *inputs, use_reentrant=False, context_fn=policy)

    if compile:
        loss = torch.compile(run, backend="aot_eager_decomp_partition", fullgraph=True)(*inputs).sum()
    else:
        loss = run(*inputs).sum()
    with FlopCounterMode(display=False) as counter:
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return gradients, counter.get_total_flops()


@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in FUNCTIONS), ("moe_experts", True)])
def test_backward_repeats_no_product(device, name, compile):
    inputs = [(torch.randn(size) / 4).to(device).requires_grad_() for size in [(128, 32), (2, 128, 32), (2, 32, 64)]]
    expected, work = step(FUNCTIONS[name], inputs, None)
    actual, work_saved = step(FUNCTIONS[name], inputs, ops_to_save(), compile)
    torch.testing.assert_close(actual, expected)
    assert 0 < work == work_saved < step(FUNCTIONS[name], inputs, [])[1]
