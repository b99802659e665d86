"""The layers' dense products under `set_batch_invariant`. cuBLAS chooses its kernel by the number of tokens."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backend import settings
from ..grouped_gemm.ops import gmm


def dense_products() -> contextlib.AbstractContextManager[Any]:
    """Within it, a batch-invariant process runs `F.linear` as a grouped product of one group, whoever calls it."""
    return _OneGroup() if settings.batch_invariant else contextlib.nullcontext()


class _OneGroup(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if function is F.linear else function)(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.reshape(-1, input.shape[-1]).clone(memory_format=torch.contiguous_format)  # strides choose kernels too
    out = gmm(rows, weight[None], torch.full((1,), rows.shape[0], device=rows.device), trans_b=True)
    return (out if bias is None else out + bias.to(out.dtype)).view(*input.shape[:-1], weight.shape[0])
