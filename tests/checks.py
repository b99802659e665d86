"""Assertions and helpers that the tests share."""

import pytest
import torch

from benchmarks import _timing
from megablocks.backend import dispatch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def dirty_memory(device):
    """Leaves NaN in the allocator's free blocks, small and large: fresh memory reads as zero and hides faults."""
    sizes = [2**26] + [2**18] * 16 if torch.device(device).type == "cuda" else [2**14, 2**12, 2**10, 2**8] * 4
    blocks = [torch.full((size,), float("nan"), dtype=torch.bfloat16, device=device) for size in sizes]
    del blocks


def row_errors(actual, expected):
    """The relative error of each row (last dimension). A row that should be zero must be exactly zero."""
    actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
    difference = (actual - expected).norm(dim=-1)
    return torch.where(difference == 0, 0, difference / expected.norm(dim=-1))


def assert_rows_close(actual, expected, tolerance=None, name="result"):
    """Bounds every row's relative error, by default with the tolerance of `actual`'s dtype. NaN fails."""
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    errors = row_errors(actual, expected).flatten()
    bad = ~(errors <= tolerance)
    assert not bad.any(), (
        f"{name}: {int(bad.sum())} of {len(errors)} rows are off by more than {tolerance}, "
        f"worst {errors.max():.3g}, first at {bad.nonzero().flatten()[:8].tolist()}"
    )


def launches(function):
    """The names of the kernels of a second call."""
    return [event.name for event in _timing.launches(function, 1)]


def skip_interpreted(device, when=True):
    """Skips a case that Triton's interpreter cannot run: bfloat16 arithmetic, or anything large."""
    if when and device.type == "cpu" and dispatch._forced == "triton":
        pytest.skip("not in Triton's interpreter")
