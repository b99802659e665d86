"""The layers that the training benchmarks compare. Each is built from a `Workload`, and ours from a package too."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megablocks

from . import _baseline
from ._workload import Workload, normal

Results = dict[str, Tensor]  # the output as "out", and each leaf's gradient under its name


@dataclasses.dataclass
class Contender:
    forward: Callable[[], Tensor]
    leaves: dict[str, Tensor]
    grad: Tensor
    translate: Callable[[Results], Results] = dict  # into the workload's names and layouts; never timed
    loss: Callable[[], Tensor] | None = None  # an auxiliary loss of the last forward
    finish: Callable[[Results], object] | None = None  # more work that belongs to the step

    def backward(self, out: Tensor) -> Results:
        outputs, grads = ([out], [self.grad]) if self.loss is None else ([out, self.loss()], [self.grad, None])
        gradients = torch.autograd.grad(outputs, list(self.leaves.values()), grads)
        results = dict(zip(self.leaves, gradients), out=out.detach())
        if self.finish is not None:
            self.finish(results)
        return results

    def step(self) -> Results:
        return self.backward(self.forward())


def dense_products(work: Workload) -> dict[str, Callable[[], Tensor]]:
    """The dense bound: the step's six matrix products alone, over perfectly even groups."""
    _, hidden, features, experts, _ = work.shape
    rows = round(work.shape.rows / experts)
    x, grad, activated, grad_preact = (normal(experts, rows, n) for n in (hidden, hidden, features, 2 * features))
    w_up, w_down = work.w_up.detach(), work.w_down.detach()
    operands = {
        "up": (x, w_up.mT),
        "down": (activated, w_down.mT),
        "grad preact": (grad, w_down),
        "grad w_down": (grad.mT, activated),
        "grad x": (grad_preact, w_up),
        "grad w_up": (grad_preact.mT, x),
    }
    return {name: functools.partial(torch.bmm, *pair) for name, pair in operands.items()}


def dense_mlp(work: Workload) -> Contender:
    """A SwiGLU MLP of three `nn.Linear`s, as wide as a token's K experts together."""
    hidden, width = work.shape.hidden, work.shape.top_k * work.shape.features
    sizes = ((hidden, width), (hidden, width), (width, hidden))
    gate, up, down = (nn.Linear(*size, bias=False, device=work.x.device, dtype=work.x.dtype) for size in sizes)
    leaves = {"x": work.x, "gate": gate.weight, "up": up.weight, "down": down.weight}
    return Contender(lambda: down(F.silu(gate(work.x)) * up(work.x)), leaves, work.grad)


def ours(work: Workload, package: ModuleType = megablocks) -> Contender:
    return _from_function(package.functional.moe_experts, work)


def ours_in_fp8(work: Workload, package: ModuleType, *, cast_once: bool) -> Contender:
    functional, weights = package.functional, [work.w_up, work.w_down]
    if cast_once:
        weights = [functional.quantize_fp8(weight, trainable=True) for weight in weights]
    arguments = (work.x, work.expert_ids, work.expert_weights, *weights)
    return Contender(functools.partial(functional.moe_experts, *arguments, precision="fp8"), work.leaves, work.grad)


def ours_with_router(work: Workload, package: ModuleType) -> Contender:
    """The routing weights are float32, as SonicMoE's are."""

    def forward() -> Tensor:
        logits = F.linear(work.x, work.router)
        weights, ids = package.functional.route(logits, work.shape.top_k, normalize=True, dtype=torch.float32)
        return package.functional.moe_experts(work.x, ids, weights, work.w_up, work.w_down)

    return Contender(forward, {"x": work.x, "router": work.router, "w_up": work.w_up, "w_down": work.w_down}, work.grad)


def ours_accumulating(work: Workload, package: ModuleType, *, fused: bool) -> Contender:
    """Adds the weights' gradients into float32 buffers: through `AccumulatedWeight` if `fused`, or else by `add_`."""
    functional, steps = package.functional, 0
    buffers = {name: torch.zeros_like(work.leaves[name], dtype=torch.float32) for name in ("w_up", "w_down")}

    def forward() -> Tensor:
        weights = [functional.AccumulatedWeight(work.leaves[name], into) for name, into in buffers.items()]
        return functional.moe_experts(work.x, work.expert_ids, work.expert_weights, *weights)

    def finish(results: Results) -> None:
        nonlocal steps
        steps += 1
        for name in () if fused else buffers:
            buffers[name].add_(results.pop(name))

    def translate(results: Results) -> Results:
        return {**results, **{name: buffer / steps for name, buffer in buffers.items()}}

    leaves = {"x": work.x, "expert_weights": work.expert_weights}
    contender = Contender(forward, leaves, work.grad) if fused else ours(work, package)
    return dataclasses.replace(contender, translate=translate, finish=finish)


def dmoe_experts(work: Workload, package: ModuleType) -> Contender:
    experts = build_dmoe(work, package, loss_weight=0).experts
    scores = normal(work.shape.tokens, work.shape.experts)
    return Contender(
        lambda: experts(work.x, scores, work.expert_weights, work.expert_ids),
        {"x": work.x, "expert_weights": work.expert_weights, **dict(experts.named_parameters("experts"))},
        work.grad,
        functools.partial(_from_dmoe, work.shape.experts),
    )


def dmoe_experts_and_router_products(work: Workload, package: ModuleType) -> Contender:
    """What a whole dMoE could not go below."""
    x, router, grad_logits = work.x.detach(), work.router.detach(), normal(work.shape.tokens, work.shape.experts)
    return dataclasses.replace(
        dmoe_experts(work, package), finish=lambda _: (x @ router.T, grad_logits @ router, grad_logits.T @ x)
    )


def dmoe(work: Workload, package: ModuleType) -> Contender:
    """The whole layer, with its load-balancing loss. That is a mean, so its share of a gradient is below rounding."""
    layer, losses = build_dmoe(work, package, loss_weight=0.01), package.layers.moe

    def loss() -> Tensor:
        value = losses.batched_load_balancing_loss(layer.experts.args)
        losses.clear_load_balancing_loss()
        return value

    leaves = {"x": work.x, **dict(layer.named_parameters())}
    return Contender(lambda: layer(work.x), leaves, work.grad, functools.partial(_from_dmoe, work.shape.experts), loss)


def dmoe_attached(work: Workload) -> Contender:
    """`dmoe`, with the loss attached to the router's gradient."""
    layer = build_dmoe(work, megablocks, loss_weight=0.01, moe_attach_losses=True)
    return Contender(lambda: layer(work.x), {"x": work.x, **dict(layer.named_parameters())}, work.grad)


def dmoe_with_everything(work: Workload) -> Contender:
    """DeepSeek-V3's router in float32, all three losses and a mask. It routes otherwise than the workload does."""
    routing = {"moe_scoring": "sigmoid", "moe_routing_scale": 2.5, "moe_num_groups": 2, "moe_top_groups": 1}
    losses = {"moe_attach_losses": True, "moe_sequence_loss_weight": 1e-4, "moe_zloss_weight": 1e-3}
    layer = build_dmoe(work, megablocks, 0.01, moe_selection_bias=True, moe_router_in_fp32=True, **routing, **losses)
    sequences = math.gcd(work.shape.tokens, 4)
    x, grad = (each.detach().unflatten(0, (sequences, -1)).clone() for each in (work.x, work.grad))
    mask = torch.rand(x.shape[:2], device=x.device) < 0.9
    return Contender(lambda: layer(x, mask), {"x": x.requires_grad_(), **dict(layer.named_parameters())}, grad)


def build_dmoe(work: Workload, package: ModuleType, loss_weight: float, **fields: Any) -> Any:
    _, hidden, features, experts, top_k = work.shape
    arguments = package.Arguments(
        hidden_size=hidden,
        ffn_hidden_size=features,
        moe_num_experts=experts,
        moe_top_k=top_k,
        moe_normalize_expert_weights=1,
        moe_loss_weight=loss_weight,
        mlp_type="glu",
        activation_fn=F.silu,
        bias=False,
        fp16=False,
        bf16=True,
        device=work.x.device,
        **fields,
    )
    layer = package.dMoE(arguments)
    matrices = zip(["w1", "v1", "w2"], [*work.w_up.detach().chunk(2, 1), work.w_down.detach().mT])
    state = {f"experts.mlp.{name}": matrix.flatten(0, 1) for name, matrix in matrices}
    layer.load_state_dict({**layer.state_dict(), "router.layer.weight": work.router, **state})
    return layer


def _from_dmoe(experts: int, results: Results) -> Results:
    rest = {"router" if name == "router.layer.weight" else name: tensor for name, tensor in results.items()}
    w1, v1, w2 = (rest.pop(f"experts.mlp.{name}").unflatten(0, (experts, -1)) for name in ("w1", "v1", "w2"))
    return {**rest, "w_up": torch.cat([w1, v1], 1), "w_down": w2.mT}


class _Permute(torch.autograd.Function):
    """Indexing whose backward is a gather too. Autograd's own would add into zeros with atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


def _sort(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's slot, each slot's row, and where each expert's rows end."""
    sorted_ids, order = expert_ids.flatten().int().sort(stable=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    every = torch.arange(experts, dtype=torch.int32, device=order.device)
    return order, inverse, torch.searchsorted(sorted_ids, every, right=True, out_int32=True)


def _grouped_mm_layer(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    (tokens, top_k), (order, inverse, ends) = expert_ids.shape, _sort(expert_ids, w_up.shape[0])
    rows = _Permute.apply(x[:, None].expand(-1, top_k, -1).flatten(0, 1), order, inverse)
    preact, features = torch._grouped_mm(rows, w_up.mT, ends), w_down.shape[2]
    rows = torch._grouped_mm(F.silu(preact[:, :features]) * preact[:, features:], w_down.mT, ends)
    slots = _Permute.apply(rows, inverse, order).view(tokens, top_k, -1)
    return (slots * expert_weights[..., None]).sum(1).to(x.dtype)


def scaled_grouped_mm_layer(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, w_up: Any, w_down: Any) -> Tensor:
    """For inference, on `FP8Weight`s with a scale for each row. The activations have one for each row too."""
    (tokens, top_k), (order, inverse, ends) = expert_ids.shape, _sort(expert_ids, w_up.values.shape[0])

    def product(rows: Tensor, weight: Any) -> Tensor:
        scales = (rows.abs().amax(1).float() / 448).clamp(min=1e-30)
        codes = (rows / scales[:, None]).to(torch.float8_e4m3fn)
        return torch._scaled_grouped_mm(codes, weight.values.mT, scales, weight.scales[..., 0], ends, out_dtype=x.dtype)

    gate, up = product(x[order // top_k], w_up).chunk(2, 1)
    slots = product(F.silu(gate) * up, w_down)[inverse].view(tokens, top_k, -1)
    return (slots * expert_weights[..., None]).sum(1).to(x.dtype)


def compiled_grouped_mm(work: Workload, dynamic: bool = False) -> Contender:
    """A sort and torch._grouped_mm, with everything between them fused by torch.compile."""
    return _from_function(torch.compile(_grouped_mm_layer, fullgraph=True, dynamic=dynamic), work)


def ours_on_sorted_rows(work: Workload, package: ModuleType) -> Contender:
    return _on_sorted_rows(package.functional.grouped_experts, work)


def grouped_mm_on_sorted_rows(work: Workload) -> Contender:
    """Two torch._grouped_mm. The compiled activation between them also applies the rows' weights."""
    activate = torch.compile(_weighted_swiglu, fullgraph=True, dynamic=False)

    def experts(rows: Tensor, counts: Tensor, w_up: Tensor, w_down: Tensor, *, row_weights: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(activate(torch._grouped_mm(rows, w_up.mT, ends), row_weights), w_down.mT, ends)

    return _on_sorted_rows(experts, work)


def _weighted_swiglu(preact: Tensor, row_weights: Tensor) -> Tensor:
    gate, up = preact.chunk(2, 1)
    return (F.silu(gate) * up * row_weights[:, None]).to(preact.dtype)


def _on_sorted_rows(function: Callable[..., Tensor], work: Workload) -> Contender:
    """The step without its sort, gather and combine: those are done here, and undone in `translate`."""
    tokens, _, _, experts, top_k = work.shape
    ids = work.expert_ids.flatten()
    order, counts = ids.argsort(stable=True), ids.bincount(minlength=experts).int()
    rows = work.x.detach()[order // top_k].requires_grad_()
    row_weights = work.expert_weights.detach().flatten()[order].requires_grad_()

    def translate(results: Results) -> Results:
        inverse = order.argsort().view(tokens, top_k)
        sums = {name: results[name][inverse].sum(1, dtype=torch.float32) for name in ("out", "x")}
        return {**results, **sums, "expert_weights": results["expert_weights"][inverse]}

    forward = functools.partial(function, rows, counts, work.w_up, work.w_down, row_weights=row_weights)
    leaves = {**work.leaves, "x": rows, "expert_weights": row_weights}
    return Contender(forward, leaves, work.grad[order // top_k], translate)


def transformers_grouped_mm(work: Workload) -> Contender:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    _, hidden, features, experts, _ = work.shape
    sizes = {"hidden_size": hidden, "intermediate_size": features, "num_local_experts": experts}
    with torch.device("meta"):
        layer = MixtralExperts(MixtralConfig(**sizes, experts_implementation="grouped_mm"))
    layer.gate_up_proj, layer.down_proj = nn.Parameter(work.w_up), nn.Parameter(work.w_down)
    weights = work.expert_weights.detach().bfloat16().requires_grad_()  # as its models hand them over
    leaves = {"x": work.x, "expert_weights": weights, "w_up": layer.gate_up_proj, "w_down": layer.down_proj}
    return Contender(lambda: layer(work.x, work.expert_ids, weights), leaves, work.grad)


def sonicmoe(work: Workload) -> Contender:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    tokens, _, _, experts, top_k = work.shape
    slot_tokens = torch.arange(tokens, dtype=torch.int32, device=work.x.device).repeat_interleave(top_k)
    slot_experts, w_up = work.expert_ids.flatten().int(), _interleaved(work.w_up)

    def forward() -> Tensor:
        routing = (work.expert_weights.flatten(), slot_tokens, slot_experts)
        weights = (w_up.permute(1, 2, 0), None, work.w_down.permute(1, 2, 0), None)
        return moe_general_routing_inputs(work.x, *routing, *weights, experts, None, ActivationType.SWIGLU)[0]

    return Contender(forward, {**work.leaves, "w_up": w_up}, work.grad, _from_interleaved)


def sonicmoe_with_router(work: Workload) -> Contender:
    """Its fixed-K layer, which is faster than its general entry point."""
    from sonicmoe import moe_TC_softmax_topk_layer

    w_up = _interleaved(work.w_up)

    def forward() -> Tensor:
        weights = (w_up.permute(1, 2, 0), None, work.w_down.permute(1, 2, 0), None)
        return moe_TC_softmax_topk_layer(work.x, work.router, *weights, work.shape.top_k, None)[0]

    leaves = {"x": work.x, "router": work.router, "w_up": w_up, "w_down": work.w_down}
    return Contender(forward, leaves, work.grad, _from_interleaved)


def _interleaved(w_up: Tensor) -> Tensor:
    """SonicMoE's own order of the gate and up rows."""
    return torch.stack(w_up.detach().chunk(2, 1), 2).flatten(1, 2).requires_grad_()


def _from_interleaved(results: Results) -> Results:
    return {**results, "w_up": torch.cat([results["w_up"][:, ::2], results["w_up"][:, 1::2]], 1)}


def _from_function(function: Callable[..., Tensor], work: Workload) -> Contender:
    arguments = (work.x, work.expert_ids, work.expert_weights, work.w_up, work.w_down)
    return Contender(functools.partial(function, *arguments), work.leaves, work.grad)


OURS = {
    "ours": ours,
    "ours-fp8": functools.partial(ours_in_fp8, cast_once=False),
    "ours-fp8-once": functools.partial(ours_in_fp8, cast_once=True),
    "ours-layer": ours_with_router,
    "ours-sorted": ours_on_sorted_rows,
    "ours-accumulated": functools.partial(ours_accumulating, fused=True),
    "ours-added": functools.partial(ours_accumulating, fused=False),
    "dmoe": dmoe,
    "dmoe-experts": dmoe_experts,
    "dmoe-parts": dmoe_experts_and_router_products,
}
PEERS = {
    "grouped-mm": compiled_grouped_mm,
    "grouped-mm-sorted": grouped_mm_on_sorted_rows,
    "transformers": transformers_grouped_mm,
    "sonicmoe": sonicmoe,
    "sonicmoe-layer": sonicmoe_with_router,
}
IN_FP8 = ("ours-fp8", "ours-fp8-once")
OWN_ROUTER = {"ours-layer", "dmoe", "sonicmoe-layer"}


def build(name: str, work: Workload, baseline: ModuleType | None = None) -> dict[str, Contender]:
    """The contender under its name and, if it is one of ours, its twin on the `baseline` package."""
    if name in PEERS:
        return {name: PEERS[name](work)}
    return {name + suffix: OURS[name](work, package) for suffix, package in _baseline.packages(baseline).items()}
