"""`route`'s mask and counts, the losses and the selection bias."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from megablocks.backend.router import Counting, Losses
from megablocks.functional import (
    attach_loss,
    balancing_loss,
    route,
    sequence_balancing_loss,
    update_selection_bias,
    z_loss,
)
from megablocks.functional._gate_ops import run_gate
from megablocks.functional._route import checked_selection, checked_weighting
from tests.checks import assert_rows_close
from tests.functional import balancing_formulas as formulas
from tests.functional.test_route import ROUTERS, SCORINGS, options_of, plain_route


def padded_logits(sequences, length, experts, device):
    """With NaN at the padding, then in float64 without, and the mask."""
    logits, mask = torch.randn(sequences, length, experts).to(device), formulas.ragged_mask(sequences, length, device)
    return logits.where(mask[..., None], torch.nan).requires_grad_(), logits.double().requires_grad_(), mask


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("length, experts, dtype", [(5, 8, torch.bool), (1700, 72, torch.int64), (3, 1028, torch.int8)])
def test_route_with_a_mask(device, router, length, experts, dtype):
    (logits, exact, mask), options = padded_logits(3, length, experts, device), options_of(router, experts, device)
    weights, ids, scores, counts = route(logits, 3, mask=mask.T.to(dtype).contiguous().T, full=True, **options)
    assert (ids[~mask] == -1).all() and torch.equal(ids[mask], route(logits[mask], 3, **options)[1])
    assert counts.dtype == torch.int32 and torch.equal(counts, ids[mask].flatten().bincount(minlength=experts).int())
    expected, expected_ids = plain_route(exact, 3, **options)
    agree = ((ids == expected_ids).all(2) | ~mask)[..., None]  # float32 may settle a near tie the other way
    expected = expected * mask[..., None], SCORINGS[options.get("scoring", "softmax")](exact) * mask[..., None]
    grads = [torch.randn_like(weights) * agree, torch.randn_like(scores)]
    torch.autograd.backward([weights, scores], [grad.where(mask[..., None], torch.nan) for grad in grads])
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    assert agree.float().mean() > 0.99
    assert_rows_close(weights * agree, expected[0] * agree)
    assert_rows_close(scores, expected[1])
    assert_rows_close(logits.grad, exact.grad)


def expected_losses(exact, ids, mask, scoring):
    scores = SCORINGS[scoring](exact)
    batch = formulas.balance(scores[mask], ids[mask])
    return batch, formulas.sequence_balance(scores, ids, mask), formulas.z(exact[mask])


@given(st.integers(1, 4), st.integers(1, 9), st.integers(2, 40), st.sampled_from(list(SCORINGS)), st.data())
def test_the_losses_and_their_gradients(device, sequences, length, experts, scoring, data):
    torch.manual_seed(0)
    logits, exact, mask = padded_logits(sequences, length, experts, device)
    _, ids, scores, _ = route(logits, data.draw(st.integers(1, experts // 2)), scoring=scoring, mask=mask, full=True)
    scores = scores.where(mask[..., None], torch.nan)
    actual = balancing_loss(scores, ids), sequence_balancing_loss(scores, ids), z_loss(logits, mask=mask)
    for loss, expected in zip(actual, expected_losses(exact, ids, mask, scoring)):
        assert_rows_close(loss[None], expected[None])
        grads = [torch.autograd.grad(*pair, retain_graph=True)[0] for pair in ((loss, logits), (expected, exact))]
        torch.testing.assert_close(grads[0], grads[1].float(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("sequences, length, experts", [(3, 7, 6), (3, 1801, 40), (1200, 2, 3), (4, 9, 260)])
def test_the_gate_counts_by_sequence_and_adds_the_gradients(device, sequences, length, experts, scoring, interleaved):
    logits, exact, mask = padded_logits(sequences, length, experts, device)
    given, given_mask = (t.transpose(0, 1) if interleaved else t for t in (logits, mask))
    settings = checked_selection(experts, 2, False, 1, None, 2), checked_weighting(scoring, True, 1.0), torch.float32
    counted, losses = Counting(sequences, interleaved), Losses(0.7, 1.3, 0.01)
    weights, ids, _, counts = run_gate(given.flatten(0, 1), None, given_mask, *settings, False, counted, losses)
    ids = ids.view(length, sequences, 2).transpose(0, 1) if interleaved else ids.view(sequences, length, 2)
    by_sequence = (ids[..., None] == torch.arange(experts, device=device)).sum((1, 2))
    assert torch.equal(counts[1:].long(), by_sequence) and torch.equal(counts[0].long(), by_sequence.sum(0))
    weights.backward(torch.zeros_like(weights))
    on_cpu = expected_losses(exact.cpu(), ids.cpu(), mask.cpu(), scoring)
    sum(weight * loss for weight, loss in zip(losses, on_cpu)).backward()
    assert_rows_close(logits.grad, exact.grad, 1e-3)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_no_real_token_gives_zeros(device, shape):
    logits = torch.full((*shape, 4), torch.nan, device=device, requires_grad=True)
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    _, ids, scores, counts = route(logits, 2, mask=mask, full=True)
    total = balancing_loss(scores, ids) + sequence_balancing_loss(scores, ids) + z_loss(logits, mask=mask)
    total.backward()
    assert total == 0 and not logits.grad.any() and not counts.any()


def test_an_even_load_gives_one_and_float16_does_not_overflow(device):
    scores, ids = torch.ones(200_000, 2, device=device).half(), torch.arange(200_000, device=device)[:, None] % 2
    assert balancing_loss(scores, ids).item() == pytest.approx(1) == sequence_balancing_loss(scores, ids).item()


@pytest.mark.parametrize("way", ["eager", "reentrant", "compiled"])
def test_an_attached_loss(way):
    def block(x):
        return attach_loss(2 * x, x.square().sum()).mul_(3)

    runs = {"eager": block, "reentrant": lambda x: checkpoint(block, x, use_reentrant=True)}
    x = torch.randn(5, requires_grad=True)
    out = runs[way](x) if way in runs else torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    out.sum().backward()
    torch.testing.assert_close((out, x.grad), (6 * x, 6 + 2 * x))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=9), st.sampled_from([0, 2**30]))
def test_the_bias_moves_against_the_load(device, loads, offset):
    bias, counts = torch.randn(2, len(loads), device=device), torch.tensor([loads, loads[::-1]], device=device) + offset
    expected = torch.stack([formulas.next_bias(*pair, 0.001) for pair in zip(bias, counts)])
    update_selection_bias(bias, counts.int(), 0.001)
    torch.testing.assert_close(bias, expected, rtol=0, atol=1e-6)


SCORES, IDS = torch.rand(3, 4), torch.zeros(3, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    "name, call",
    [
        ("scores", lambda: balancing_loss(IDS, IDS)),
        ("scores", lambda: sequence_balancing_loss(SCORES[0], IDS[0])),
        ("expert_ids", lambda: balancing_loss(SCORES, IDS[:2])),
        ("expert_ids", lambda: balancing_loss(SCORES, SCORES)),
        ("group", lambda: balancing_loss(SCORES, IDS, group="world")),
        ("mask", lambda: z_loss(SCORES, mask=SCORES[:, 0])),
        ("loss", lambda: attach_loss(SCORES, SCORES)),
        ("tensor", lambda: attach_loss(IDS, SCORES.sum())),
        ("bias", lambda: update_selection_bias(torch.zeros(2).bfloat16(), IDS[0], 0.1)),
        ("counts", lambda: update_selection_bias(torch.zeros(3), IDS[0], 0.1)),
        ("rate", lambda: update_selection_bias(torch.zeros(2), IDS[0], torch.nan)),
    ],
)
def test_bad_arguments(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        call()
