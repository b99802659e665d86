"""The recipes of docs/distributed.md, as that page has them, against the single-process layer."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from megablocks import Arguments, dMoE
from megablocks.layers import moe
from tests.distributed.test_wrappers import full
from tests.layers.reference import clear_losses
from tests.test_docs import ROOT, snippets

MAX_NORM = 1e-3


@functools.cache
def page(folder):
    namespace, before = {}, os.getcwd()
    os.chdir(folder)
    try:
        for source in snippets(ROOT / "docs/distributed.md"):
            exec(source, namespace)
    finally:
        os.chdir(before)
    return namespace


def whole_step(whole, optimizer, batches):
    for x in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = (whole(x) - x).square().mean()
        ((loss + moe.batched_load_balancing_loss(whole.args)) / len(batches)).backward()
        clear_losses()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def takes_a_step(recipe, scratch, folder, sizes):
    """The last of one step for each world size. It resumes from the one before, momentum included."""
    clear_losses()
    names = page(scratch)
    model = names[recipe](2) if recipe == "with_groups" else names[recipe]()
    torch.manual_seed(0)
    whole = dMoE(Arguments(**names["FIELDS"]))
    options = dict(lr=1.0, momentum=0.9, foreach=True)  # as on a GPU
    optimizer = torch.optim.SGD(names["parameter_groups"](model), **options)
    whole_optimizer = torch.optim.SGD(whole.parameters(), **options)
    initial = [weight.detach().clone() for weight in whole.parameters()]
    for size in sizes:
        batches = torch.randn(size, 16, 64)
        expected = whole_step(whole, whole_optimizer, batches)

    if len(sizes) > 1:
        names["resume"](model, optimizer, folder)
    norm = names["train_step"](model, optimizer, batches[dist.get_rank()], MAX_NORM)
    if len(sizes) == 1:
        names["save"](model, optimizer, folder)
    dist.all_gather(norms := [torch.empty(()) for _ in batches], norm)
    assert len({each.item() for each in norms}) == 1 and MAX_NORM < norm == pytest.approx(expected.item(), rel=1e-2)
    for weight, wanted, start in zip(model.parameters(), whole.parameters(), initial):
        assert (full(weight) - wanted).norm() < 2e-2 * (wanted - start).norm()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return {size: tmp_path_factory.mktemp("page") for size in (2, 4)}


@pytest.mark.parametrize(("recipe", "sizes"), [("with_ddp", (2, 4)), ("with_fsdp", (4, 2)), ("with_groups", (4, 2))])
def test_trains_saves_and_resumes_at_another_world_size(worlds, scratch, tmp_path, recipe, sizes):
    for done, size in enumerate(sizes, 1):
        worlds[size].run(takes_a_step, recipe, scratch[size], tmp_path, sizes[:done])
