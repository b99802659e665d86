"""The layer under `precision="fp8"`, in float64 with the recipe's roundings. It shares no code with the package."""

import torch

from benchmarks._formula import activate
from megablocks.functional import ClampedSwiGLU

E4M3 = torch.float8_e4m3fn


def round_trip(matrix, height):
    """Through E4M3, with a scale for each `height` x 128."""
    matrix = matrix.detach().float()
    result = torch.empty_like(matrix, dtype=torch.float64)
    for column in range(0, matrix.shape[1], 128):
        strip = matrix[:, column : column + 128]
        largest = strip.abs().amax(1, keepdim=True)
        if height > 1:
            largest = torch.cat([rows.max().expand_as(rows) for rows in largest.split(height)])
        scale = torch.where(largest == 0, 1, largest / 448)
        result[:, column : column + 128] = (strip / scale).clamp(-448, 448).to(E4M3).double() * scale
    return result


class Product(torch.autograd.Function):
    """`factor * (rows @ weight.T)`. The weight's gradient takes unrounded operands, and `factor` comes after a cast."""

    @staticmethod
    def forward(ctx, rows, weight, rounded_weight, factor):
        ctx.save_for_backward(rows, rounded_weight, factor)
        return factor * (round_trip(rows, 1) @ rounded_weight.T)

    @staticmethod
    def backward(ctx, grad):
        rows, rounded_weight, factor = ctx.saved_tensors
        grad_rows = round_trip(grad, 1) @ rounded_weight
        return factor * grad_rows, (factor * grad).T @ rows, None, (grad_rows * rows).sum(1, keepdim=True)


class Stored(torch.autograd.Function):
    """A value that lies in memory in `dtype`, as its gradient does."""

    @staticmethod
    def forward(ctx, value, dtype):
        ctx.dtype = dtype
        return value.to(dtype).double()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).double(), None


def recipe(x, expert_ids, expert_weights, w_up, w_down, *, dtype=torch.bfloat16, cast=True, **options):
    """All tensors are float64. Without `cast` the weights are the values of FP8 ones already."""
    activation, gate = options.get("activation", "silu"), options.get("gate", "concatenated")
    if isinstance(activation, ClampedSwiGLU):
        activation = (activation.alpha, activation.limit, activation.offset)
    parts = [options["w_gate"], w_up] if "w_gate" in options else [w_up]
    out = torch.zeros_like(x)
    for expert in range(len(w_up)):

        def product(rows, parts, factor):
            matrices = [part[expert] for part in parts]  # noqa: B023
            rounded = [round_trip(each, 128) if cast else each.detach() for each in matrices]
            return Product.apply(rows, torch.cat(matrices), torch.cat(rounded), factor)

        tokens, choices = (expert_ids == expert).nonzero().T
        factor = expert_weights[tokens, choices, None]
        preact = product(x[tokens], parts, torch.ones_like(factor))
        if "up_bias" in options:
            bias = options["up_bias"][expert]
            preact = preact + torch.nn.functional.pad(bias, (preact.shape[1] - len(bias), 0))
        activated = activate(Stored.apply(preact, dtype), activation, gate)
        rows = product(activated + (activated.to(dtype) - activated).detach(), [w_down], factor)
        out = out.index_add(0, tokens, rows + factor * options["down_bias"][expert] if "down_bias" in options else rows)
    return out
