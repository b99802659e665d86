"""The balancing loss and its gradient, for any number of layers."""

import pytest
import torch

from megablocks.backend import dispatch
from tests.checks import assert_rows_close


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "layers, tokens, experts", [(1, 512, 16), (3, 1001, 7), (48, 300, 128), (1, 40000, 24), (129, 3, 8), (2, 0, 8)]
)
def test_loss_and_gradient(device, layers, tokens, experts, dtype):
    backend, factor = dispatch.implementation("balance", device), (tokens + 1) / (layers * experts)
    counts = [torch.randint(1, 100, (experts,), dtype=torch.int32, device=device) for _ in range(layers)]
    real = torch.rand(layers, tokens, 1, device=device) < torch.rand(layers, 1, 1, device=device) + 0.3
    scores = list(((0.1 + torch.rand(layers, tokens, experts, device=device)) * real).to(dtype))
    weights = factor * torch.stack(counts).double() / real.sum(1).clamp(min=1).square()
    expected = (torch.stack(scores).double().sum(1) * weights).sum()
    losses, factors = zip(*[backend.balancing_loss(counts, scores, factor, torch.float32) for _ in range(3)])
    assert_rows_close(losses[0][None], expected[None], 1e-5)
    assert losses[0] == losses[1] == losses[2]
    rows = backend.balancing_gradient(counts, factors[0], torch.tensor(100.0, device=device), dtype)
    assert_rows_close(rows, 100 * weights[:, None])


def test_operands_of_any_layout(device):
    backend = dispatch.implementation("balance", device)
    counts = [torch.randint(100, (16,), device=device)[::2], torch.ones(8, dtype=torch.int32, device=device)]
    scores = [torch.rand(8, 50, device=device).T, torch.rand(401, device=device)[1:].view(50, 8)]
    for pair in zip(counts, scores), zip(counts[::-1], scores):
        for count, layer in pair:
            loss, factors = backend.balancing_loss([count], [layer], 0.5 * 50**2, torch.float32)
            assert_rows_close(loss[None], 0.5 * (layer.double() * count).sum()[None])
            rows = backend.balancing_gradient([count], factors, torch.ones((), device=device), torch.float32)
            assert_rows_close(rows[0, 0], 0.5 * count.double())
