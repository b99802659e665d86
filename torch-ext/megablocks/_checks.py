"""Argument checks. Each error names the argument, what was expected and what came."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)  # those that kernels read
# torch can do little more with these than convert them. Each has the dtype that stands in for it.
WIDE_UNSIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_ALL_INTEGERS = (*INTEGER_DTYPES, *WIDE_UNSIGNED)
_MASK_DTYPES = (torch.bool, *_ALL_INTEGERS)
_PLAIN = (Tensor, torch.nn.Parameter)


def check_tensor(
    name: str,
    value: object,
    *,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension that may have any size. With `dtypes`, it is a kernel's operand."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if dtypes is not None and type(value) not in _PLAIN:
        check_local(name, value)
    if shape is not None:
        check_shape(name, value.shape, shape)
    if dtypes is not None and value.dtype not in dtypes:
        raise ValueError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {value.device}")


def is_dtensor(value: object) -> bool:
    """Importing DTensor is slow. The class is asked, since under torch.compile an instance denies having the method."""
    return hasattr(type(value), "to_local")


def check_local(name: str, value: Tensor) -> None:
    if is_dtensor(value):
        raise TypeError(
            f"{name}: expected a local tensor, got a {type(value).__name__}. Pass its to_local() or its full_tensor()."
        )


def checked_mask(mask: Tensor, name: str, tokens: Tensor) -> Tensor:
    """A mask for `tokens` [..., N], as bool. Floats are refused: an additive mask is 0 at real tokens."""
    check_tensor("mask", mask, dtypes=_MASK_DTYPES, device=tokens.device)
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"mask: expected shape {list(tokens.shape[:-1])} for {name} {list(tokens.shape)}, got {list(mask.shape)}"
        )
    return mask if mask.dtype == torch.bool else mask.bool()


def checked_integers(
    name: str, value: Tensor, *, shape: Sequence[int | str] | None = None, device: torch.device | None = None
) -> Tensor:
    """Ids, positions or counts of any integer dtype, in one that kernels read."""
    check_tensor(name, value, shape=shape, dtypes=_ALL_INTEGERS, device=device)
    return readable(value)


def readable(values: Tensor) -> Tensor:
    """`values` itself, unless it is uint16, uint32 or uint64. Whatever int64 cannot hold becomes its largest number."""
    if values.dtype not in WIDE_UNSIGNED:
        return values
    signed = values.to(WIDE_UNSIGNED[values.dtype])
    return signed.masked_fill(signed < 0, 2**63 - 1) if values.dtype == torch.uint64 else signed


def check_int(name: str, value: int, low: int, high: int = 2**63 - 1) -> None:
    """Both bounds are inclusive."""
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == 2**63 - 1 else f"{low} to {high}"
        raise ValueError(f"{name}: expected {bounds}, got {value}")


def check_shape(name: str, actual: Sequence[int], expected: Sequence[int | str]) -> None:
    if len(actual) == len(expected):
        for size, want in zip(actual, expected):  # a generator would cost a decoding step several microseconds
            if not (isinstance(want, str) or size == want):
                break
        else:
            return
    raise ValueError(f"{name}: expected shape [{', '.join(map(str, expected))}], got {list(actual)}")
