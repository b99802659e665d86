"""Programs and checkpoints of the released version keep working. record.py says where the data comes from."""

import json

import pytest
import torch

from tests.checks import assert_rows_close
from tests.released.record import FOLDER, LAYERS, make_layer, outputs, parameters, resolve

SIGNATURES = json.loads((FOLDER / "signatures.json").read_text())


def split(entries):
    """The positional parameters in order, and the set of the others."""
    end = next((index for index, entry in enumerate(entries) if entry.startswith("*")), len(entries))
    return entries[:end], set(entries[end:]) - {"*"}


def takes_every_call(now, released):
    """A parameter may be added after the others, with a default. One that needed its keyword may get a position."""
    (positional, by_keyword), (old_positional, old_by_keyword) = split(now), split(released)
    others = {*positional[len(old_positional) :], *by_keyword}
    optional = all("=" in entry or entry.startswith("*") for entry in others - old_by_keyword)
    return positional[: len(old_positional)] == old_positional and old_by_keyword <= others and optional


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2", True),
        ("a b=1", False),
        ("a b=2 * c=2", False),
        ("a b=1 * c=3", False),
        ("x b=1 * c=2", False),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_rule_for_signatures(now, compatible):
    assert takes_every_call(now.split(), ["a", "b=1", "*", "c=2"]) == compatible


@pytest.mark.parametrize("module", sorted({path.partition(":")[0] for path in SIGNATURES}))
def test_names_and_signatures(module):
    for path, released in SIGNATURES.items():
        if path.startswith(f"{module}:"):
            value = resolve(path)
            if released is not None:
                now = parameters(value)
                assert now is not None and takes_every_call(now, released), f"{path}: was {released}, is {now}"


@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_loads_whole_and_gives_its_outputs(name, device):
    recorded, layer = torch.load(FOLDER / f"{name}.pt", weights_only=True), make_layer(name)
    layer.load_state_dict(recorded["state_dict"], strict=True)
    state = layer.state_dict()
    for key, value in recorded["state_dict"].items():
        torch.testing.assert_close(state[key], value, rtol=0, atol=0)
    actual = outputs(layer.to(device), recorded["x"].to(device))
    assert [out.dtype for out in actual] == [out.dtype for out in recorded["outputs"]]
    for out, expected in zip(actual, recorded["outputs"]):
        assert_rows_close(out, expected, 3e-2 if out.dtype == torch.bfloat16 else None)
