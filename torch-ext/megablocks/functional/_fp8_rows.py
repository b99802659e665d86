"""The operators that turn tokens into the messages of backend/reference/fp8_rows.py, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from .._custom_op import custom_op
from .._ops import add_op_namespace_prefix
from ..backend import dispatch
from ..backend.reference.fp8_rows import message_bytes


@custom_op(add_op_namespace_prefix("pack_rows"), mutates_args=())
def pack_rows(x: Tensor) -> Tensor:
    return dispatch.implementation("fp8_rows", x.device).pack_rows(x)


@custom_op(add_op_namespace_prefix("unpack_rows"), mutates_args=())
def unpack_rows(messages: Tensor, hidden: int, dtype: torch.dtype) -> Tensor:
    return dispatch.implementation("fp8_rows", messages.device).unpack_rows(messages.contiguous(), hidden, dtype)


pack_rows.register_fake(lambda x: x.new_empty(x.shape[0], message_bytes(x.shape[1]), dtype=torch.uint8))
unpack_rows.register_fake(lambda messages, hidden, dtype: messages.new_empty(messages.shape[0], hidden, dtype=dtype))
