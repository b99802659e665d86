"""The shapes and data of a training step, and its result in float32."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._formula import routed_experts


class Shape(NamedTuple):
    tokens: int
    hidden: int
    features: int
    experts: int
    top_k: int

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def flop(self) -> int:
        """Three products of [rows, H] with [H, F] forward, and twice that backward."""
        return 18 * self.rows * self.hidden * self.features


SHAPES = {
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "fine": Shape(24576, 1536, 256, 128, 8),
    "gpt-oss-20b": Shape(8192, 2880, 2880, 32, 4),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}
DEVICE = "cuda"
_PART = 2**15  # tokens at a time in float32, to bound its memory


def normal(*shape: int, fan_in: int = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=fan_in**-0.5)


class Workload:
    """A SwiGLU layer in bfloat16 whose results are near unit size.

    `routing` takes each token's top K of some logits, and their softmax as its weights:
      "uneven": randn(T, E) + 0.25 * randn(E), as in trained models.
      "skewed": a tenth of the experts gets half the slots, or every token where that is fewer.
      "even": every expert is as likely. "ranked": its chance falls as 1 / rank. "collapsed": all choose the same K.
      "router": x @ router.T, about as uneven, for layers that bring their own router.
    `transposed` stores the weights as [E, in, out].
    """

    def __init__(self, shape: Shape, routing: str = "uneven", transposed: bool = False) -> None:
        torch.manual_seed(0)
        tokens, hidden, features, experts, top_k = self.shape = shape

        def weight(rows: int, columns: int) -> Tensor:
            if transposed:
                return normal(experts, columns, rows, fan_in=columns).mT
            return normal(experts, rows, columns, fan_in=columns)

        self.x, self.grad = normal(tokens, hidden), normal(tokens, hidden)
        self.w_up, self.w_down = weight(2 * features, hidden), weight(hidden, features)
        self.router = normal(experts, hidden, fan_in=hidden) * (1 + 0.15 * normal(experts, 1))
        best = self._logits(routing).sort(descending=True, stable=True)
        self.expert_ids = best.indices[:, :top_k].contiguous()
        self.expert_weights = best.values[:, :top_k].float().softmax(1)
        self.leaves = {name: getattr(self, name) for name in ("x", "expert_weights", "w_up", "w_down")}
        for leaf in (*self.leaves.values(), self.router):
            leaf.requires_grad_()

    def _logits(self, routing: str) -> Tensor:
        tokens, _, _, experts, top_k = self.shape
        if routing == "router":
            self._replace_ties()
            return F.linear(self.x, self.router)
        logits = torch.randn(tokens, experts, device=DEVICE)
        if routing == "uneven":
            return logits + 0.25 * torch.randn(experts, device=DEVICE)
        ranks = torch.arange(1, experts + 1, device=DEVICE)
        log_chances = {"even": 0, "ranked": -ranks.log(), "collapsed": 100 * (ranks <= top_k)}
        if routing in log_chances:
            return log_chances[routing] - logits.exponential_().log()  # whose top K are a draw without replacement
        favoured = torch.randperm(experts, device=DEVICE) < max(1, round(experts / 10))
        bias = torch.tensor(4.0, device=DEVICE)
        for halving in range(8):  # bisect for the bias that gives them half
            share = favoured[(logits[:4096] + bias * favoured).topk(top_k).indices].float().mean()
            bias += torch.sign(0.5 - share) * 2.0 ** (1 - halving)
        return logits + bias * favoured

    def _replace_ties(self) -> None:
        """Routers break a near tie for the last place in their own ways, so such tokens become copies of others."""
        logits = F.pad(F.linear(self.x, self.router).float(), (0, 1), value=-torch.inf)
        last, next_best = logits.topk(self.shape.top_k + 1).values[:, -2:].T
        clear = last - next_best > 2**-6  # enough for their softmax to differ in bfloat16
        self.x[~clear] = self.x[clear][torch.randint(int(clear.sum()), (int((~clear).sum()),), device=DEVICE)]

    def expected(self, own_router: bool = False) -> dict[str, Tensor]:
        """In float32: the output as "out", and the gradient of each leaf under its name.

        With `own_router` the router's matrix is a leaf in place of the routing weights, and the input's gradient has
        its share. The logits keep their bfloat16 values, from which every contender starts too.
        """
        names = ("x", "router" if own_router else "expert_weights", "w_up", "w_down")
        leaves = {name: getattr(self, name).detach().float().requires_grad_() for name in names}
        outs = []
        for start in range(0, self.shape.tokens, _PART):
            part = slice(start, start + _PART)
            x, ids = leaves["x"][part], self.expert_ids[part]
            if own_router:
                logits = x @ leaves["router"].T
                rounded = logits + (F.linear(self.x[part], self.router) - logits).detach()
                weights = rounded.gather(1, ids).softmax(1)
            else:
                weights = leaves["expert_weights"][part]
            out = routed_experts(x, ids, weights, leaves["w_up"], leaves["w_down"], dtype=torch.float32)
            out.backward(self.grad[part].float())
            outs.append(out.detach())
        return {"out": torch.cat(outs), **{name: leaf.grad for name, leaf in leaves.items()}}


def compare(results: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """The relative error of each row of each tensor. One that either side lacks, or shapes differently, is an error."""
    shapes, wanted = ({name: list(tensor.shape) for name, tensor in side.items()} for side in (results, expected))
    if shapes != wanted:
        raise ValueError(f"results: expected {wanted}, got {shapes}")
    return {name: row_errors(results[name], tensor, name) for name, tensor in expected.items()}


def row_errors(actual: Tensor, expected: Tensor, name: str = "") -> Tensor:
    """A token's few routing gradients may all be near zero, so those are taken by columns."""
    dim = 0 if name == "expert_weights" else -1
    difference = (actual.detach() - expected).norm(dim=dim)
    errors = torch.where(difference == 0, 0, difference / expected.norm(dim=dim))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def worst_row(actual: Tensor, expected: Tensor, name: str = "") -> float:
    return row_errors(actual, expected, name).max().item()
