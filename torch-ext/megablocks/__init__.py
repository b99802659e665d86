"""Mixture-of-Experts kernels for PyTorch."""

import torch as torch  # the hub edition has this attribute, and its tests look for it

from . import _layers as _layers
from . import (
    backend,
    benchmark_util,
    blocksparse,
    checkpointing,
    functional,
    gpt_oss,
    grouped_gemm,
    grouped_gemm_util,
    integrations,
    layers,
    ops,
    routing,
    stk,
)
from ._primitives import (
    argsort,
    cumsum,
    exclusive_cumsum,
    histogram,
    inclusive_cumsum,
    indices,
    replicate_backward,
    replicate_forward,
    sort,
)
from ._version import __version__
from .grouped_gemm import backend as gg_backend
from .grouped_gemm import ops as gg_ops
from .layers.arguments import Arguments
from .layers.dmoe import ParallelDroplessMLP, dMoE
from .layers.glu import SparseGLU
from .layers.mlp import MLP, SparseMLP
from .layers.moe import MoE, ParallelMLP, get_load_balancing_loss

__all__ = [
    "MLP",
    "Arguments",
    "MoE",
    "ParallelDroplessMLP",
    "ParallelMLP",
    "SparseGLU",
    "SparseMLP",
    "__version__",
    "argsort",
    "backend",
    "benchmark_util",
    "blocksparse",
    "checkpointing",
    "cumsum",
    "dMoE",
    "exclusive_cumsum",
    "functional",
    "get_load_balancing_loss",
    "gg_backend",
    "gg_ops",
    "gpt_oss",
    "grouped_gemm",
    "grouped_gemm_util",
    "histogram",
    "inclusive_cumsum",
    "indices",
    "integrations",
    "layers",
    "ops",
    "replicate_backward",
    "replicate_forward",
    "routing",
    "sort",
    "stk",
]
