"""Records what a release promises: its public signatures, and checkpoints with their outputs.

    PYTHONPATH=RELEASE/torch-ext python tests/released/record.py

The files in this folder are from commit 76ace92. They are evidence, so a failing test is no reason to record again.
"""

import functools
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import megablocks

FOLDER = Path(__file__).parent
RAW_OPERATORS = "exclusive_cumsum inclusive_cumsum histogram indices replicate_forward replicate_backward sort gmm"

SIZES = dict(hidden_size=8, ffn_hidden_size=4, moe_num_experts=3, moe_top_k=2)
SHARED = dict(shared_expert=True, shared_expert_hidden_size=6)
LAYERS = {
    "moe": ("MoE", {}),
    "moe_shared_without_bias": ("MoE", dict(moe_capacity_factor=0, bias=False, **SHARED)),
    "mlp_grouped": ("dMoE", dict(return_bias=False)),
    "mlp_sparse_shared": ("dMoE", dict(mlp_impl="sparse", **SHARED)),
    "glu_grouped_shared": ("dMoE", dict(mlp_type="glu", shared_expert_weighted_sum=True, **SHARED)),
    "glu_sparse_bfloat16": (
        "dMoE",
        dict(mlp_type="glu", mlp_impl="sparse", activation_fn=F.silu, bias=False, bf16=True),
    ),
    "prelu": ("dMoE", dict(activation_fn=nn.PReLU)),
    "prelu_shared": ("dMoE", dict(activation_fn=nn.PReLU, **SHARED)),
}


def make_layer(name):
    cls, fields = LAYERS[name]
    fields = {key: value() if inspect.isclass(value) else value for key, value in fields.items()}
    return getattr(megablocks, cls)(megablocks.Arguments(**SIZES, **fields, fp16=False, device="cpu")).eval()


def outputs(layer, x):
    with torch.no_grad():
        out = layer(x)
    return [each.detach().clone() for each in (out if isinstance(out, tuple) else [out])]


def parameters(value):
    """A function's or a constructor's, as they are written in Python, without annotations. None for anything else."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [argument.name for argument in value.default._schema.arguments]
    if not (inspect.isfunction(value) or inspect.isclass(value)) or not is_ours(value):
        return None
    if inspect.isclass(value) and issubclass(value, (torch.Tensor, torch.autograd.Function)):
        return None  # their constructors are torch's
    entries = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(entry.startswith("*") for entry in entries):
            entries.append("*")
        entries.append(re.sub(r" at 0x[0-9a-f]+", "", str(each.replace(annotation=each.empty))))
    return entries


def is_ours(value):
    return value.__module__.startswith("megablocks")


def resolve(path):
    """`module:name` or `module:name.member`."""
    module, _, names = path.partition(":")
    return functools.reduce(getattr, names.split("."), importlib.import_module(module))


def public_paths():
    """Each name in an `__all__`, and what our classes among them define."""
    found = (module.name for module in pkgutil.walk_packages(megablocks.__path__, "megablocks."))
    modules = [name for name in found if not re.search(r"\._|\.backend\.(triton|cuda|metal)|libmegablocks", name)]
    for module in ["megablocks", "gpt_oss_metal_kernels", *modules]:
        for name in getattr(importlib.import_module(module), "__all__", ()):
            yield f"{module}:{name}"
            value = resolve(f"{module}:{name}")
            if inspect.isclass(value):
                members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
                yield from (f"{module}:{name}.{member}" for member in members if not member.startswith("_"))
    yield from (f"megablocks._ops:ops.{name}" for name in RAW_OPERATORS.split())


def main():
    lines = [f"{json.dumps(path)}: {json.dumps(parameters(resolve(path)))}" for path in sorted(public_paths())]
    (FOLDER / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.manual_seed(0)
    for name in LAYERS:
        layer = make_layer(name)
        for weight in layer.parameters():
            nn.init.normal_(weight, std=0.5)
        x = torch.randn(2, 6, SIZES["hidden_size"]).to(layer.router.layer.weight.dtype)
        torch.save({"state_dict": layer.state_dict(), "x": x, "outputs": outputs(layer, x)}, FOLDER / f"{name}.pt")


if __name__ == "__main__":
    main()
