import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

from megablocks.functional import route
from megablocks.functional._gate_ops import gate, gate_backward
from tests.checks import assert_rows_close

SCORINGS = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: softplus(x).sqrt()}
ROUTERS = {
    "olmoe": {},
    "mixtral": {"normalize": True},
    "2-norm": {"normalize": 2},
    "half-norm": {"normalize": 0.5, "scale": -3.0},
    "max-norm": {"normalize": math.inf},
    "llama4": {"scoring": "sigmoid"},
    "deepseek-v2": {"num_groups": 4, "top_groups": 3, "group_top_k": 1, "scale": 16.0},
    "deepseek-v3": {"scoring": "sigmoid", "normalize": True, "num_groups": 4, "top_groups": 2, "bias": True},
    "deepseek-v4": {"scoring": "sqrtsoftplus", "normalize": True, "scale": 1.5, "bias": True},
}


def best(keys, count):
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def plain_route(logits, top_k, scoring="softmax", normalize=False, scale=1.0, selection_bias=None, **groups):
    scores = SCORINGS[scoring](logits)
    keys = scores.detach() if selection_bias is None else scores.detach() + selection_bias
    if groups:
        keys = keys.unflatten(-1, (groups["num_groups"], -1))
        worth = keys.topk(groups.get("group_top_k", 2)).values.sum(-1)
        kept = torch.zeros_like(worth, dtype=torch.bool).scatter(-1, best(worth, groups["top_groups"]), True)
        keys = keys.masked_fill(~kept[..., None], -math.inf).flatten(-2)
    ids = best(keys, top_k)
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / weights.norm(p=float(normalize), dim=-1, keepdim=True)
    return weights * scale, ids


def options_of(router, experts, device):
    options = dict(ROUTERS[router])
    if options.pop("bias", False):
        options["selection_bias"] = 0.3 * torch.randn(experts).to(device)
    return options


def check_against_plain(logits, top_k, options):
    logits.requires_grad_()
    exact = logits.detach().double().requires_grad_()
    weights, ids = route(logits, top_k, **options)
    expected, expected_ids = plain_route(exact, top_k, **options)
    assert ids.dtype == torch.int64 and weights.dtype == logits.dtype
    assert torch.equal(ids, expected_ids)
    assert_rows_close(weights, expected)
    grad = torch.randn(weights.shape).to(weights)
    weights.backward(grad)
    expected.backward(grad.double())
    assert_rows_close(logits.grad, exact.grad)


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(
    "experts, top_k, dtype",
    [
        (8, 3, torch.float32),
        (36, 4, torch.float64),
        (64, 8, torch.bfloat16),
        (128, 8, torch.float32),
        (256, 8, torch.bfloat16),
        (500, 40, torch.float32),
        (2052, 6, torch.float32),
    ],
)
def test_routers_in_use(device, router, experts, top_k, dtype):
    check_against_plain(torch.randn(3, 7, experts).to(device, dtype), top_k, options_of(router, experts, device))


@given(st.integers(1, 70), st.integers(1, 300), st.data())
def test_ids_are_a_stable_sort_of_any_logits(device, tokens, experts, data):
    top_k = data.draw(st.integers(1, experts))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]))
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 1.0000001, 30.0, 40.0, math.inf, -math.inf, math.nan, -math.nan])
    logits = values[torch.randint(len(values), (tokens, experts))].to(dtype)
    assert torch.equal(route(logits.to(device), top_k, scoring="sigmoid")[1].cpu(), best(logits, top_k))


def test_normalized_softmax_is_top_k_then_softmax(device):
    logits = 20 * torch.randn(33, 32, device=device)
    weights, ids = route(logits, 4, normalize=True)
    top = logits.topk(4)
    assert torch.equal(ids, top.indices)
    assert_rows_close(weights, top.values.softmax(1))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_row_has_valid_ids_and_spoils_no_other(device, router, value):
    logits, options = torch.randn(4, 8, device=device), options_of(router, 8, device)
    clean = route(logits, 4, **options)
    logits[1] = value
    weights, ids = route(logits, 4, **options)
    assert len(set(ids[1].tolist()) & set(range(8))) == 4
    assert torch.equal(weights[[0, 2, 3]], clean[0][[0, 2, 3]]) and torch.equal(ids[[0, 2, 3]], clean[1][[0, 2, 3]])


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus"])
def test_underflowed_scores_give_zeros(device, scoring):
    logits = torch.full((2, 8), -200.0, device=device, requires_grad=True)
    weights, _ = route(logits, 2, scoring=scoring, normalize=True)
    weights.sum().backward()
    assert not weights.any() and not logits.grad.any()


def test_strides_and_dtype(device):
    logits = torch.randn(24, 10, device=device).bfloat16().T.requires_grad_()
    bias = torch.randn(48, device=device).half()[::2]
    exact = logits.detach().double().requires_grad_()
    weights, ids = route(logits, 3, selection_bias=bias, dtype=torch.float32)
    expected, expected_ids = plain_route(exact, 3, selection_bias=bias)
    assert weights.dtype == torch.float32 and torch.equal(ids, expected_ids)
    assert_rows_close(weights, expected)
    weights.sum().backward()
    expected.sum().backward()
    assert_rows_close(logits.grad, exact.grad)


def test_no_tokens(device):
    logits = torch.empty(0, 8, device=device, requires_grad=True)
    weights, ids = route(logits, 2, num_groups=2, top_groups=1)
    weights.sum().backward()
    assert weights.shape == ids.shape == (0, 2) and logits.grad.shape == (0, 8)


@pytest.mark.parametrize("used", ["weights", "scores", "both"])
@pytest.mark.parametrize("experts, dtype", [(64, torch.bfloat16), (20, torch.float32), (1030, torch.float32)])
def test_full_scores(device, used, experts, dtype):
    logits = (0.1 * torch.randn(50, experts, device=device)).to(dtype).requires_grad_()
    exact = logits.detach().double().requires_grad_()
    weights, ids, scores, slots = route(logits, 4, normalize=1, full=True)
    assert torch.equal(ids, best(logits, 4)) and torch.equal(slots, ids.flatten().bincount(minlength=experts).int())
    expected_scores = exact.softmax(1)
    expected = torch.nn.functional.normalize(expected_scores.gather(1, ids), p=1)
    assert_rows_close(scores, expected_scores)
    assert_rows_close(weights, expected)
    counts, grad = torch.randn(experts, device=device).to(dtype), torch.randn_like(weights)
    for chosen, every in ((weights, scores), (expected, expected_scores)):
        losses = {"weights": (chosen * grad).sum(), "scores": (every.sum(0) * counts).sum()}
        (sum(losses.values()) if used == "both" else losses[used]).backward()
    assert_rows_close(logits.grad, exact.grad)


def test_compiles_whole(device):
    options = options_of("deepseek-v3", 16, device)
    compiled = torch.compile(lambda x: route(x, 2, **options), fullgraph=True, backend="aot_eager")
    for tokens in (16, 17):
        logits = torch.randn(tokens, 16, device=device, requires_grad=True)
        weights, expected = compiled(logits)[0], route(logits, 2, **options)[0]
        assert torch.equal(weights, expected)
        assert torch.equal(*(torch.autograd.grad(w[:, 0].sum(), logits)[0] for w in (weights, expected)))


def test_operators(device):
    logits, mask = torch.randn(6, 8, device=device, requires_grad=True), torch.arange(6, device=device) > 0
    settings, losses = (2, 1, 1, 1, 1, 1, 1.0, 2.0, torch.float32), (0.1, 0.2, 0.3)
    torch.library.opcheck(gate, (logits, None, None, *settings, False, False, 0, False, False, *losses))
    arguments = (logits, None, mask, *settings, True, True, 2, False, True, *losses)
    torch.library.opcheck(gate, arguments)
    weights, ids, scores, counts = (tensor.detach() for tensor in gate(*arguments))
    torch.library.opcheck(gate_backward, (weights, scores, logits.detach(), ids, counts, 1, 1.0, 2.0, False, *losses))


@pytest.mark.parametrize(
    "name, change",
    [
        ("logits", {"logits": torch.zeros(4, 8, dtype=torch.int64)}),
        ("logits", {"logits": torch.zeros(())}),
        ("top_k", {"top_k": 9}),
        ("top_k", {"top_k": 0}),
        ("top_k", {"top_k": 2.0}),
        ("top_k", {"top_k": 3, "num_groups": 4, "top_groups": 1}),
        ("scoring", {"scoring": "tanh"}),
        ("normalize", {"normalize": -1}),
        ("scale", {"scale": math.nan}),
        ("selection_bias", {"selection_bias": torch.zeros(7)}),
        ("selection_bias", {"selection_bias": torch.zeros(8, device="meta")}),
        ("num_groups", {"num_groups": 3}),
        ("top_groups", {"top_groups": 2}),
        ("group_top_k", {"group_top_k": 3}),
        ("dtype", {"dtype": torch.int32}),
        ("mask", {"mask": torch.ones(4)}),
        ("mask", {"mask": torch.ones(4, 1, dtype=torch.bool)}),
        ("full", {"full": "scores"}),
    ],
)
def test_bad_arguments(name, change):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        route(**{"logits": torch.zeros(4, 8), "top_k": 2, **change})
