"""`LoRAWeight` in `sharded_experts`, against the whole layer in float64."""

import functools

import pytest
import torch
import torch.distributed as dist

from megablocks.functional import sharded_experts
from tests.distributed.test_exchanges import each_exchange, mine, precision
from tests.distributed.world import rank_device
from tests.functional.adapted_layer import adapted, expected_adapted, factors, over
from tests.functional.experts_layer import compare, make_layer, step


def my_part(value):
    if isinstance(value, torch.Tensor):
        return mine(value)
    return value if isinstance(value, str) else type(value)(mine(value.values), mine(value.scales))


def equals_the_whole_layer(exchange, base, train_input):
    dtype, tolerance = precision()
    sizes = {"tokens": 48 * dist.get_world_size(), "hidden": 128, "features": 128, "experts": 4, "top_k": 3}
    layer, values = over(base, make_layer(rank_device(), **sizes, dtype=dtype, biased=True))
    adapters, grad = factors(layer, 11, dtype=torch.float32), torch.randn_like(layer["x"])
    trained = [*adapters, *(("x", "expert_weights") if train_input else ())]
    expected = expected_adapted({**layer, **adapters, **(values or {})}, grad, trained)

    local = {name: my_part(value) for name, value in (layer | adapters).items()}
    function = adapted(functools.partial(sharded_experts, exchange=exchange))
    results = step(local, mine(grad), function=function, trained=trained)
    compare(results, {name: mine(value) for name, value in expected.items()}, tolerance, whole_experts=True)


@each_exchange
@pytest.mark.parametrize("base, train_input", [("dense", True), ("dense", False), ("int4", True), ("mxfp4", False)])
def test_equals_the_whole_layer(any_pair, exchange, base, train_input):
    any_pair.run(equals_the_whole_layer, exchange, base, train_input)
