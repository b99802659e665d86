"""The layers with DeepSeek-V3's router, a mask, and losses that need no list."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from megablocks import MoE, dMoE
from megablocks.layers import moe, router
from tests.checks import assert_rows_close
from tests.functional import balancing_formulas as formulas
from tests.functional.test_route import plain_route
from tests.layers import reference
from tests.layers.reference import assert_steps_close, build, clear_losses, step

V3 = dict(moe_scoring="sigmoid", moe_routing_scale=2.5, moe_normalize_expert_weights=1, moe_selection_bias=True)
V3.update(moe_num_experts=8, moe_num_groups=4, moe_top_groups=2, moe_top_k=3, moe_router_in_fp32=True, mlp_type="glu")
ATTACHED = dict(moe_attach_losses=True, moe_loss_weight=6, moe_sequence_loss_weight=5, moe_zloss_weight=0.5)
ATTACHED.update(num_layers=2, moe_loss_scale=3)


def everything(device="cpu", dtype=torch.float32, **fields):
    layer = build(dMoE, device, dtype, **{**V3, **ATTACHED, **fields})
    layer.router.selection_bias.normal_(std=0.1)
    return layer


def padded(device, dtype=torch.float32, length=7, hidden=16):
    mask = formulas.ragged_mask(3, length, device)
    return *torch.randn(2, 3, length, hidden).to(device, dtype).where(mask[..., None], torch.nan), mask


def expected_step(layer, x, grad, mask):
    leaves = {name: t.detach().double().requires_grad_() for name, t in [("input", x), *layer.named_parameters()]}
    tokens, args = leaves["input"].where(mask[..., None], 0), layer.args
    logits = tokens @ leaves["router.layer.weight"].T
    weights, ids = plain_route(logits, 3, "sigmoid", True, 2.5, layer.router.selection_bias, num_groups=4, top_groups=2)
    rows = reference.experts(leaves, args, tokens[mask], ids[mask], weights[mask]) + leaves["experts.bias"]
    if args.shared_expert:
        rows = rows + reference.shared_expert(leaves, args, tokens[mask])
    losses = 6 / 2 * formulas.balance(logits.sigmoid()[mask], ids[mask]) + 0.5 * formulas.z(logits[mask])
    losses = losses + 5 * formulas.sequence_balance(logits.sigmoid(), ids, mask)
    grads = torch.autograd.grad((rows * grad[mask]).sum() + 3 * losses, list(leaves.values()))
    return dict(zip(["output", *leaves], [torch.zeros_like(tokens).index_put([mask], rows).detach(), *grads]))


@pytest.mark.parametrize("way", ["plain", "shared", "sequence first", "unfused", "hooked"])
@pytest.mark.parametrize("dtype, hidden, tolerance", [(torch.float32, 16, 1e-4), (torch.bfloat16, 128, 5e-2)])
def test_everything_at_once(device, dtype, hidden, tolerance, way):
    fields = dict(shared_expert=way == "shared", moe_sequence_first=way == "sequence first")
    layer = everything(device, dtype, hidden_size=hidden, ffn_hidden_size=2 * hidden, **fields)
    x, grad, mask = padded(device, dtype, 20, hidden)
    if way in ("unfused", "hooked"):
        (layer.experts.mlp if way == "unfused" else layer.router).register_forward_hook(lambda *_: None)

    def call(x):
        return layer(x.transpose(0, 1), mask.T).transpose(0, 1) if way == "sequence first" else layer(x, mask.long())

    assert_steps_close(step(layer, x, grad, call), expected_step(layer, x, grad, mask), tolerance)
    assert layer.router.counts.sum() == 3 * mask.sum()
    assert not moe.get_load_balancing_loss()
    assert moe.batched_load_balancing_loss(layer.args) == router.batched_router_zloss(layer.args) == 0


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("cls", [dMoE, MoE])
def test_padding_changes_nothing_and_the_lists_agree_with_attached_losses(device, cls, scoring):
    fields = dict(moe_scoring=scoring, moe_loss_weight=5, moe_zloss_weight=0.5, moe_capacity_factor=0, bias=False)
    layer, (x, grad, mask) = build(cls, device, **fields), padded(device)

    def run(x, grad, *mask):
        clear_losses()
        out = layer(x, *mask)
        loss = moe.batched_load_balancing_loss(layer.args) + router.batched_router_zloss(layer.args)
        ((out * grad).sum() + loss).backward()
        grads = {name: weight.grad for name, weight in layer.named_parameters()}
        layer.zero_grad()
        return loss, grads

    (loss, grads), (expected_loss, expected) = run(x, grad, mask), run(x[mask], grad[mask])
    assert_rows_close(loss, expected_loss)
    assert_steps_close(grads, expected)
    layer.args.moe_attach_losses = True
    assert_steps_close(run(x, grad, mask)[1], expected)


def test_padding_takes_no_capacity():
    layer, x = build(MoE, moe_capacity_factor=2, uniform_expert_assignment=True), torch.randn(8, 16)
    assert (layer.router(x, torch.arange(8) > 5)[2] >= 0).sum() == 4
    layer.args.uniform_expert_assignment, layer.args.moe_capacity_factor = False, 0
    expected = layer(x[6:])
    layer.args.moe_capacity_factor = 0.5  # two slots for each expert
    assert_rows_close(layer(x, torch.arange(8) > 5)[6:], expected)


@pytest.mark.parametrize("way", ["called", "hooked"])
def test_a_token_whose_ids_are_all_skipped_counts_in_no_loss(device, way):
    layer, x = build(dMoE, device, moe_loss_weight=1), torch.randn(40, 16, device=device)
    scores, weights, ids = layer.router(x)
    expected, skipped = formulas.balance(scores[24:].double(), ids[24:]), ids.clone()
    skipped[:12], skipped[12:24] = -1, 4
    if way == "called":
        layer.experts(x, scores, weights, skipped)
    else:
        layer.router.register_forward_hook(lambda *_: (scores, weights, skipped))
        layer(x)
    loss = moe.batched_load_balancing_loss(layer.args)
    assert_rows_close(loss[None], expected[None])
    assert_rows_close(*(torch.autograd.grad(each, scores, retain_graph=True)[0][:24] for each in (loss, expected)))


def test_a_patched_class_gets_the_released_call(monkeypatch):
    layer, x, forward = build(), torch.randn(5, 16), moe.ParallelMLP.forward
    expected = layer(x)
    monkeypatch.setattr(moe.ParallelMLP, "forward", lambda self, *operands: 2 * forward(self, *operands))
    assert torch.equal(layer(x), 2 * expected)


def test_a_router_may_have_more_outputs_than_there_are_experts():
    layer, x = build(bias=False, moe_top_k=1, moe_loss_weight=0), torch.randn(40, 16)
    layer.router.layer = nn.Linear(16, 8, bias=False)
    assert torch.equal(layer(x).any(1), layer.router.layer(x).argmax(1) < 4)


def test_the_router_refuses_a_second_derivative():
    layer, x = build(), torch.randn(5, 16, requires_grad=True)
    (grad,) = torch.autograd.grad(layer.router(x)[1].sum(), x, create_graph=True)
    assert_rows_close(grad, torch.autograd.grad(layer.router(x)[1].sum(), x)[0])
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("way", ["float()", "field", "autocast", "autocast, 16-bit weights", "hooked"])
def test_a_float32_router_chooses_as_float64_does(device, way):
    fields = dict(hidden_size=128, moe_num_experts=32, moe_top_k=4, bias=False, moe_router_in_fp32=way != "float()")
    layer = build(dMoE, device, torch.float32 if way == "autocast" else torch.bfloat16, **fields)
    x = torch.randn(512, 128).to(device, torch.float32 if "autocast" in way else torch.bfloat16).requires_grad_()
    if way in ("float()", "hooked"):
        reference.unit_scale(layer.router.float().layer.weight)
    if way == "hooked":
        layer.router.layer.register_forward_hook(lambda *_: None)
    seen, leaves = [], (x, layer.router.layer.weight)
    layer.router.register_forward_hook(lambda module, args, out: seen.extend(out))
    with torch.autocast(device.type, torch.bfloat16, enabled="autocast" in way):
        assert layer(x).dtype == torch.bfloat16
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected, grad = F.linear(*exact).softmax(1), torch.randn(512, 32, device=device)
    assert_rows_close(seen[0], expected, 1e-5)
    assert (seen[2] != expected.topk(4).indices).any(1).sum() <= 1
    for pair in zip(torch.autograd.grad(seen[0], leaves, grad), torch.autograd.grad(expected, exact, grad.double())):
        assert_rows_close(*pair, 1e-2 if leaves[1].dtype == torch.bfloat16 else None)


def test_the_bias_follows_the_counts_of_a_whole_step(device):
    model, batches = nn.Sequential(everything(device), everything(device)), torch.randn(2, 2, 9, 16, device=device)
    chosen = [[], []]
    for layer, ids in zip(model, chosen):
        layer.router.register_forward_hook(lambda module, args, out, ids=ids: ids.append(out[2].flatten()))
    for _ in range(2):
        for x in batches:
            model.train()(x)
        counts = [torch.cat(ids[-2:]).bincount(minlength=8) for ids in chosen]
        expected = [formulas.next_bias(layer.router.selection_bias, c, 0.01) for layer, c in zip(model, counts)]
        model.eval()(batches[0])
        router.update_selection_biases(model, 0.01)
        torch.testing.assert_close([layer.router.selection_bias for layer in model], expected, rtol=0, atol=1e-7)


def test_the_bias_stays_in_float32_and_only_layers_that_ask_have_one(device):
    layer = everything()
    bias = layer.router.selection_bias.clone()
    assert "router.selection_bias" not in build().state_dict() and "router.selection_bias" in layer.state_dict()
    for cast in (nn.Module.bfloat16, nn.Module.double, lambda module: module.to(device, torch.float16)):
        torch.testing.assert_close(cast(layer).router.selection_bias.cpu(), bias, rtol=0, atol=0)
    assert layer.router.counts.device == layer.router.selection_bias.device

    loaded, drawn = everything("meta"), everything("meta").to_empty(device=device)
    loaded.load_state_dict({key: value.half() for key, value in layer.state_dict().items()}, assign=True)
    drawn.router.reset_parameters()
    assert loaded.router.selection_bias.dtype == torch.float32 and not drawn.router.selection_bias.any()
    assert not loaded.router.counts.any() and not drawn.router.counts.any()


compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
recomputed = functools.partial(checkpoint, use_reentrant=False)


@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compiled", "compiled checkpoint"])
def test_recomputation_and_compilation_need_no_care(device, way):
    torch.compiler.reset()
    layer = everything(device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    call = {
        "checkpoint": lambda x, mask: recomputed(layer, x, mask),
        "reentrant": lambda x, mask: checkpoint(layer, x, mask, use_reentrant=True),
        "compiled": compiled(layer, backend=backend),
        "compiled checkpoint": compiled(lambda x, mask: recomputed(layer, x, mask)),
    }[way]
    for length in (7, 9, 12) if way == "compiled" else (7,):
        x, grad, mask = padded(device, length=length)
        with torch.compiler.set_stance("default" if length < 12 else "fail_on_recompile"):
            out = call(x := x.clone().requires_grad_(), mask)
        out.backward(grad)
        actual = dict(output=out, input=x.grad, **{name: weight.grad for name, weight in layer.named_parameters()})
        assert_steps_close(actual, expected_step(layer, x, grad, mask))
        assert layer.router.counts.sum() == 3 * mask.sum()
        router.update_selection_biases(layer)
        layer.zero_grad()


@pytest.mark.gpu
def test_never_waits_on_the_host_and_replays_with_a_new_mask():
    layer = everything("cuda", torch.bfloat16, hidden_size=128, ffn_hidden_size=128)
    x, grad, mask = padded("cuda", torch.bfloat16, 100, 128)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def run():
        return step(layer, x, grad, lambda x: layer(x, mask))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
            router.update_selection_biases(layer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    for _ in range(2):
        for static, new in zip((x, grad, mask), padded("cuda", torch.bfloat16, 100, 128)):
            static.copy_(new)
        graph.replay()
        assert layer.router.counts.sum() == 3 * mask.sum()
        assert_steps_close(replayed, run(), 0)
        router.update_selection_biases(layer)


@pytest.mark.parametrize(
    "fields",
    [
        dict(moe_scoring="tanh"),
        dict(moe_routing_scale=torch.inf),
        dict(moe_num_groups=3),
        dict(moe_top_groups=2),
        dict(moe_group_top_k=3),
        dict(moe_top_k=3, moe_num_groups=2, moe_top_groups=1),
        dict(moe_selection_bias=0.001),
        dict(moe_sequence_loss_weight=0.1),
        dict(moe_loss_scale=0.5),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_bad_fields(fields):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(fields))}.*: expected"):
        build(**fields)


def test_bad_calls():
    layer, (x, _, mask) = everything(), padded("cpu")
    for bad in (mask.float(), mask.T, mask.flatten(), mask.to("meta"), mask.tolist()):
        with pytest.raises((TypeError, ValueError), match=r"^mask: expected"):
            layer(x, bad)
    with pytest.raises(ValueError, match=r"moe_sequence_loss_weight expects shape \[B, S, H\]"):
        layer(x[0])
    with pytest.raises(ValueError, match="moe_selection_bias=True"):
        router.update_selection_biases(build())
    layer.bfloat16().router.layer.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"Call float\(\) on the router"):
        layer(x.bfloat16())
