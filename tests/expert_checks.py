"""What the experts' tests share: where a case runs, the activations' formulas, and a check that locates a fault."""

import itertools

import pytest
import torch

from benchmarks._formula import FORMULAS, activate  # noqa: F401
from tests.checks import TOLERANCE, row_errors

# A `kernel_device` each, for tests that pair them with cases of their own.
CPU, CUDA = ("cpu", []), ("cuda", [pytest.mark.gpu])
TRITON = ("triton", [pytest.mark.gpu] if torch.cuda.is_available() else [])


def on(places, cases):
    """Parametrises `kernel_device` and `case`: `places` pairs each of CPU, TRITON and CUDA with names of `cases`."""
    params = [
        pytest.param(place, cases[name], marks=marks, id=f"{place}-{name}")
        for (place, marks), names in places
        for name in names
    ]
    return pytest.mark.parametrize("kernel_device, case", params, indirect=["kernel_device"])


def column_major(weight):
    return weight.mT.contiguous().mT


def assert_located(actual, expected, name, tolerance=None, offsets=None):
    """Bounds each row's relative error. A failure lists the wrong groups, rows and columns, with samples."""
    assert actual.shape == expected.shape, f"{name}: shape {list(actual.shape)}, expected {list(expected.shape)}"
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    errors = row_errors(actual, expected)
    bad = ~(errors <= tolerance)
    if bad.any():
        actual, expected = (tensor.detach().double().cpu() for tensor in (actual, expected))
        summary = f"{name} {list(actual.shape)}: {int(bad.sum())} of {bad.numel()} rows off by over {tolerance}"
        summary += f", the worst finite by {errors.nan_to_num(0, 0).max():.3g}"
        pytest.fail("\n".join([summary, *_locate(actual, expected, bad.cpu(), tolerance, offsets)]), pytrace=False)


def assert_same_bits(actual, expected, name):
    if not torch.equal(actual, expected):
        assert_located(actual, expected, f"{name} (bit for bit)", tolerance=0)


def _locate(actual, expected, bad, tolerance, offsets):
    scale = expected.square().mean(-1, keepdim=True).sqrt()
    wrong = ~((actual - expected).abs() <= tolerance * torch.maximum(scale, expected.abs())) & bad[..., None]
    yield f"wrong elements: {int(wrong.sum())}, NaN: {int(actual.isnan().sum())}, 0: {int((actual[wrong] == 0).sum())}"
    if wrong.dim() == 3:
        groups = list(wrong)
    else:
        groups = [wrong] if offsets is None else [wrong[a:b] for a, b in itertools.pairwise(offsets.tolist())]
    faulty = torch.tensor([bool(group.any()) for group in groups])
    yield f"groups: {_runs(faulty)} of {len(groups)}"
    for index in faulty.nonzero().flatten()[:4].tolist():
        group = groups[index]
        yield f"  group {index} ({len(group)} rows): rows {_runs(group.any(1))}; columns {_runs(group.any(0))}"
    for place in map(tuple, wrong.nonzero()[:4].tolist()):
        yield f"  at {place}: {actual[place]:.5g}, expected {expected[place]:.5g}"


def _runs(flags, most=8):
    """The true places of a vector, as in "0-63, 130"."""
    edges = torch.diff(torch.nn.functional.pad(flags.int(), (1, 1))).nonzero().view(-1, 2).tolist()
    runs = [str(start) if end == start + 1 else f"{start}-{end - 1}" for start, end in edges]
    return ", ".join(runs[:most]) + (f", ... ({len(runs)} runs)" if len(runs) > most else "")
