"""AMD's and Apple's GPUs, as far as a machine without one can tell."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import megablocks
from megablocks.backend.reference.group_offsets import group_offsets
from megablocks.functional import quantize_mxfp4


@pytest.mark.parametrize(("architecture", "precision"), [("gfx90a", "ieee"), ("gfx942", "tf32")])
def test_float32_products_compile_for_amd_where_tf32_is_allowed(tmp_path, architecture, precision):
    pytest.importorskip("triton")
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(megablocks.__file__).parents[1]),
        "TRITON_CACHE_DIR": str(tmp_path),
        "TRITON_INTERPRET": "0",
    }
    command = [sys.executable, Path(__file__).with_name("compile_for_amd.py"), architecture]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    assert compiled.keys() == {"matmul_kernel", "_sdd", "_sss"}
    assert all(used == precision and shared_bytes <= 65536 for used, shared_bytes in compiled.values()), compiled


class Calls(TorchDispatchMode):
    """Each operator's name, with the type of device of its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.seen.add((operator.overloadpacket.__name__, args[0].device.type))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("is_mps", "checked_on"), [(True, "cpu"), (False, "meta")])
def test_only_sizes_on_mps_are_checked_on_the_host(monkeypatch, is_mps, checked_on):
    """MPS has no `_assert_async` in torch 2.10. The meta device stands for the GPU."""
    monkeypatch.setattr(torch.Tensor, "is_mps", is_mps)
    with FakeTensorMode(), Calls() as calls:
        offsets = group_offsets(torch.empty(3, dtype=torch.int64, device="meta"), 8, None)
    assert offsets.device.type == "meta"
    assert {device for name, device in calls.seen if name == "_assert_async"} == {checked_on}


def test_scales_are_exact_at_every_exponent_without_frexp():
    """MPS has no `frexp`. The largest values lie on, just under and just over 6 times a power of two."""
    edges = (1.5 * 2.0 ** torch.arange(-140, 128, dtype=torch.float64)).float()
    largest = torch.cat([edges, edges.nextafter(edges * 0), edges.nextafter(edges * 2), edges / 1.5])
    with Calls() as calls:
        scales = quantize_mxfp4(largest[None, :, None].expand(1, -1, 32)).scales.flatten()
    fits = largest.double()[:, None] <= 6 * 2.0 ** torch.arange(-127, 128, dtype=torch.float64)
    assert scales.tolist() == fits.int().argmax(1).tolist()
    assert ("amax", "cpu") in calls.seen and ("frexp", "cpu") not in calls.seen
