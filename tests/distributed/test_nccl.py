"""The parallel path on the GPU, in a group of one rank."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from megablocks import MoE, dMoE
from megablocks.backend import composed
from tests.checks import assert_rows_close
from tests.layers.reference import assert_matches_reference, build, reference_step, step

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def group_of_one(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    with mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda:0"))
        yield
        dist.destroy_process_group()


@pytest.mark.parametrize(("exchange", "waits"), [("all_to_all", 1), ("all_gather", 0)])
@pytest.mark.parametrize(("cls", "mlp_type"), [(dMoE, "glu"), (MoE, "mlp")])
def test_waits_on_the_host(cls, mlp_type, exchange, waits):
    fields = dict(hidden_size=128, ffn_hidden_size=256, mlp_type=mlp_type, moe_capacity_factor=0)
    fields.update(expert_parallel_exchange=exchange)
    layer = build(cls, "cuda", torch.bfloat16, moe_expert_model_parallelism=True, **fields)
    x = torch.randn(300, 128, device="cuda").bfloat16()
    assert_matches_reference(layer, x, tolerance=4e-2)
    assert_matches_reference(layer, x[:0])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(layer, x, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits


@pytest.mark.hopper
def test_runs_the_hopper_kernels():
    fields = dict(hidden_size=128, ffn_hidden_size=256, mlp_type="glu", moe_expert_model_parallelism=True)
    layer, x = build(dMoE, "cuda", torch.bfloat16, **fields), torch.randn(300, 128, device="cuda").bfloat16()
    with mock.patch.multiple(composed, forward=None, down_backward=None, up_backward=None):  # so all is native
        assert_matches_reference(layer, x, tolerance=4e-2)


@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
def test_experts_under_the_first_fsdp():
    """llm-foundry's way. It makes the weights views of one flat parameter, and needs a GPU."""
    layer = build(dMoE, "cuda", torch.bfloat16, hidden_size=128, ffn_hidden_size=256, mlp_type="glu")
    x, grad = torch.randn(2, 300, 128, device="cuda").bfloat16()
    expected = reference_step(layer, x, grad)
    layer.experts = FullyShardedDataParallel(layer.experts, use_orig_params=True)
    layer(x).backward(grad)
    for weight, (name, wanted) in zip(layer.parameters(), list(expected.items())[2:]):
        assert_rows_close(weight.grad.view(wanted.shape), wanted, 4e-2, name)
