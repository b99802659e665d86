"""Small layers at unit scale, and their mathematics written out in float64 from the state dict alone."""

import torch

from benchmarks._formula import routed_experts
from megablocks import Arguments, dMoE
from megablocks.layers import moe, router
from tests.checks import assert_rows_close


def unit_scale(weight):
    torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)


def arguments(device="cpu", dtype=torch.float32, **fields):
    defaults = dict(hidden_size=16, ffn_hidden_size=24, moe_num_experts=4, moe_top_k=2, return_bias=False)
    defaults.update(init_method=unit_scale, output_layer_init_method=unit_scale)
    return Arguments(**{**defaults, **fields}, device=device, fp16=dtype == torch.float16, bf16=dtype == torch.bfloat16)


def build(cls=dMoE, device="cpu", dtype=torch.float32, **fields):
    layer = cls(arguments(device, dtype, **fields))
    if layer.experts.bias is not None:
        torch.nn.init.normal_(layer.experts.bias, std=0.1)
    return layer


def clear_losses():
    moe.clear_load_balancing_loss()
    router.clear_router_zloss()


def experts(state, args, x, ids, weights):
    """`MoE` stores `w1` as [E, H, F]. The other matrices are [E, F, H], or that flattened. `w1` is activated."""
    w1, w2, v1 = (state.get(f"experts.mlp.{name}") for name in ("w1", "w2", "v1"))
    shape = (-1, args.ffn_hidden_size, args.hidden_size)
    w1 = w1.mT if w1.dim() == 3 else w1.view(shape)
    w_gate, w_up = (None, w1) if v1 is None else (w1, v1.view(shape))
    options = {"w_gate": w_gate, "activation": args.activation_fn, "gate": None, "dtype": x.dtype}
    return routed_experts(x, ids, weights, w_up, w2.view(shape).mT, **options)


def expert(state, args, e, x):
    return experts(state, args, x, torch.full((len(x), 1), e, device=x.device), x.new_ones(len(x), 1))


def drop_overflow(ids, count, capacity):
    """Skips each of `count` experts' slots after its first `capacity`."""
    ids = ids.clone()
    for e in range(count):
        ids[(ids == e).nonzero()[capacity:].unbind(1)] = -1
    return ids


def shared_expert(state, args, x):
    def linear(name, x):
        return x @ state[f"shared_expert.{name}.weight"].T + state.get(f"shared_expert.{name}.bias", 0)

    if args.mlp_type == "glu":
        return linear("down_proj", args.activation_fn(linear("gate_proj", x)) * linear("up_proj", x))
    return linear("down_proj", args.activation_fn(linear("up_proj", x)))


def layer_output(state, args, x, ids, capacity=0):
    """The output with its bias. `ids` are given, because rounding may settle a near tie either way."""
    tokens = x.reshape(-1, args.hidden_size)
    weights = (tokens @ state["router.layer.weight"].T).softmax(1).gather(1, ids.clamp(0, args.moe_num_experts - 1))
    if args.moe_normalize_expert_weights:
        weights = weights / weights.norm(p=float(args.moe_normalize_expert_weights), dim=1, keepdim=True)
    if capacity:
        ids = drop_overflow(ids, args.moe_num_experts, capacity)
    out = experts(state, args, tokens, ids, weights) + state.get("experts.bias", 0)
    if args.shared_expert:
        shared, k = shared_expert(state, args, tokens), args.moe_top_k
        out = (shared + k * out) / (k + 1) if args.shared_expert_weighted_sum else shared + out
    return out.view(x.shape)


def step(layer, x, grad, call=None):
    """The output with its bias, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    out = (layer if call is None else call)(x)
    out = out[0] + out[1] if isinstance(out, tuple) else out
    parameters = dict(layer.named_parameters())
    grads = torch.autograd.grad(out, [x, *parameters.values()], grad)
    return dict(zip(["output", "input", *parameters], [out.detach(), *grads]))


def reference_step(layer, x, grad, capacity=0):
    with torch.no_grad():
        ids = layer.router(x)[2].view(-1, layer.args.moe_top_k).long()
    leaves = {name: t.detach().double().requires_grad_() for name, t in [("input", x), *layer.named_parameters()]}
    out = layer_output(leaves, layer.args, leaves["input"], ids, capacity)
    return dict(zip(["output", *leaves], [out.detach(), *torch.autograd.grad(out, [*leaves.values()], grad.double())]))


def assert_steps_close(actual, expected, tolerance=None):
    assert len(actual) == len(expected)
    for (name, value), want in zip(actual.items(), expected.values()):
        assert_rows_close(value, want, tolerance, name)


def assert_matches_reference(layer, x, capacity=0, tolerance=None, call=None):
    grad = torch.randn_like(x)
    assert_steps_close(step(layer, x, grad, call), reference_step(layer, x, grad, capacity), tolerance)
