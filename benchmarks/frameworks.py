"""A training step of Megatron-Core's and of torchtitan's own MoE layer, on its default experts and on ours.

    python -m benchmarks.frameworks [--shapes olmoe qwen3-30b] [--clients megatron torchtitan]

A step is the whole layer's forward and backward, router and dispatcher included, on one rank in bfloat16. Megatron's
default is `TEGroupedMLP` where Transformer Engine is installed, and else `SequentialMLP`, which is the one timed here.
torchtitan compiles its activation and a part of its router, as its MoE models do by default.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megablocks.integrations import megatron

from . import _timing
from ._workload import SHAPES, Shape

TOLERANCE = 3e-2  # of a token's result or gradient, and of an expert's gradient: the defaults round more often


@contextlib.contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{folder}/store", 1)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@contextlib.contextmanager
def megatron_groups(device: torch.device, **sizes: int) -> Iterator[None]:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1's router reads it, but only Transformer Engine sets it
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **sizes)
    try:
        if device.type == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
    finally:
        parallel_state.destroy_model_parallel()


def megatron_layer(shape: Shape, device: torch.device, ours: bool, **options: Any) -> Any:
    """An `MoELayer` whose activations are near unit size. `options` are fields of `TransformerConfig`."""
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_layer import MoELayer

    fields = {
        "num_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": shape.hidden,
        "moe_ffn_hidden_size": shape.features,
        "num_moe_experts": shape.experts,
        "moe_router_topk": shape.top_k,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "add_bias_linear": False,
        "params_dtype": torch.bfloat16,
        "use_cpu_initialization": device.type == "cpu",
        "init_method": functools.partial(nn.init.normal_, std=shape.hidden**-0.5),
        "output_layer_init_method": functools.partial(nn.init.normal_, std=shape.features**-0.5),
    } | options
    config = TransformerConfig(bf16=fields["params_dtype"] == torch.bfloat16, **fields)
    spec = get_moe_module_spec(use_te=False, num_experts=shape.experts, moe_grouped_gemm=False)
    submodules = spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules
    if ours:
        submodules.experts = megatron.Experts
    return MoELayer(config, submodules, layer_number=1).to(device)


def megatron_tensors(layer: Any, attribute: str = "data") -> dict[str, Tensor]:
    """That attribute of each parameter, under the names and in the shapes that a layer with our experts has."""
    tensors = {name: getattr(each, attribute) for name, each in layer.named_parameters() if "local_experts" not in name}
    experts = getattr(layer.experts, "local_experts", [])
    for name, _ in experts[0].named_parameters() if experts else ():
        linear, kind = name.split(".")
        join = torch.stack if kind == "weight" else torch.cat
        tensors[f"experts.{kind}{linear[-1]}"] = join(
            [getattr(each.get_parameter(name), attribute) for each in experts]
        )
    return tensors


def torchtitan_config(shape: Shape, **experts: Any) -> Any:
    """Of an `MoE`. `experts` are fields of its `RoutedExperts.Config`."""
    from torchtitan.models.common import Softmax, config_utils

    sizes = {"dim": shape.hidden, "num_experts": shape.experts, "top_k": shape.top_k}
    router = config_utils.make_router_config(**sizes, gate_param_init={}, score_func=Softmax.Config(), route_norm=True)
    routed = config_utils.make_routed_experts_config(**sizes, hidden_dim=shape.features, param_init={}, enable_ep=False)
    for name, value in experts.items():
        setattr(routed, name, value)
    return config_utils.make_moe_config(
        num_experts=shape.experts, router=router, routed_experts=routed, enable_sp=False
    )


def torchtitan_layer(config: Any, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    with device:
        layer = config.build()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1)
        parameter.data = parameter.data.to(dtype)
    return layer


def step(layer: nn.Module, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    layer.zero_grad()
    x = x.detach().requires_grad_()
    out = layer(x)
    out = out[0] if isinstance(out, tuple) else out
    out.backward(grad)
    return {"out": out.detach(), "x": x.grad}


def largest_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Relative, over all tensors' first dimension. NaN if there is one."""
    assert actual.keys() == expected.keys(), f"{list(actual)} beside {list(expected)}"
    errors = []
    for name, wanted in expected.items():
        found, wanted = (
            each.reshape(len(each) if each.dim() > 1 else 1, -1).float() for each in (actual[name], wanted)
        )
        errors.append(((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)).max())
    return torch.stack(errors).max().item()


@contextlib.contextmanager
def _megatron(shape: Shape, device: torch.device) -> Iterator[tuple[Any, ...]]:
    with megatron_groups(device):
        default, ours = (megatron_layer(shape, device, ours) for ours in (False, True))
        ours.load_state_dict(megatron_tensors(default))
        yield default, ours, (shape.tokens, 1, shape.hidden), functools.partial(megatron_tensors, attribute="grad")


@contextlib.contextmanager
def _torchtitan(shape: Shape, device: torch.device) -> Iterator[tuple[Any, ...]]:
    from torchtitan.distributed.local_compile import apply_local_compile

    from megablocks.integrations.torchtitan import convert

    def gradients(layer: nn.Module) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in layer.named_parameters()}

    default = torchtitan_layer(torchtitan_config(shape), device)
    apply_local_compile(["fused_binary_activation", "fp32_to_bf16_split"])
    try:
        yield default, convert(copy.deepcopy(default)), (shape.tokens, shape.hidden), gradients
    finally:
        apply_local_compile([])


CLIENTS = {"megatron": _megatron, "torchtitan": _torchtitan}


def measure(client: str, shape: Shape, device: torch.device) -> list[float]:
    """Milliseconds a step by default and on our experts, their ratio, and the largest error."""
    torch.manual_seed(0)
    with CLIENTS[client](shape, device) as (default, ours, size, gradients):
        x, grad = torch.randn(2, *size, device=device, dtype=torch.bfloat16)
        error = largest_error(*[step(layer, x, grad) | gradients(layer) for layer in (ours, default)])
        steps = {"default": lambda: step(default, x, grad), "ours": lambda: step(ours, x, grad)}
        times = _timing.take_turns(steps, rounds=4, calls=3)
    return [1e3 * times["default"], 1e3 * times["ours"], times["default"] / times["ours"], error]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["olmoe", "qwen3-30b"])
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    arguments, device, failed = parser.parse_args(), torch.device("cuda"), False
    _timing.print_environment()
    with one_rank(device):
        for client in arguments.clients:
            try:
                rows = [[name, *measure(client, SHAPES[name], device)] for name in arguments.shapes]
            except Exception:  # the other client still gets its turn
                traceback.print_exc()
                failed = True
                continue
            _timing.print_table(["Shape", "Default, ms", "Ours, ms", "Speed-up", "Largest error"], rows, title=client)
            if not all(row[-1] <= TOLERANCE for row in rows):
                print(f"{client}: our results differ from the default's by more than {TOLERANCE}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
