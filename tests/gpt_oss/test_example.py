"""The example against transformers' own gpt-oss, on every backend."""

import re

import pytest
import torch

from examples import gpt_oss_decode
from tests.checks import skip_interpreted
from tests.gpt_oss.oracle import assert_float32_close

pytestmark = pytest.mark.transformers

TOLERANCE = 5e-5


def test_prefill_and_cached_steps_match_transformers(place):
    skip_interpreted(place.device)
    model = gpt_oss_decode.random_model()
    assert model.config.rope_parameters["rope_type"] == "yarn"
    assert model.config.layer_types == ["sliding_attention", "full_attention"]
    pieces = torch.randint(200, (26,)).split([19, 1, 5, 1])  # the window is 16
    expected, cache = [], None
    for piece in pieces:
        result = model(piece[None], past_key_values=cache, use_cache=True)
        expected.append(result.logits[0])
        cache = result.past_key_values

    decoder = gpt_oss_decode.Decoder(model.to(place.device), 26)
    for piece, logits in zip(pieces, expected):
        assert_float32_close(decoder(piece.to(place.device)), logits, TOLERANCE)


@pytest.mark.parametrize("feature", ["sinks", "window", "yarn"])
def test_the_logits_depend_on(feature):
    """Or the match above would say nothing about it."""
    model, prompt = gpt_oss_decode.random_model(), torch.randint(200, (19,))
    decoder = gpt_oss_decode.Decoder(model, 19)
    layer = decoder.layers[0]
    without = {"sinks": layer.sinks - torch.inf, "window": 17, "yarn": (layer.yarn[0], 1.0, *layer.yarn[2:])}
    setattr(layer, feature, without[feature])
    with pytest.raises(AssertionError, match="rows are off"):
        assert_float32_close(decoder(prompt), model(prompt[None]).logits[0], 10 * TOLERANCE)


def test_main_reports_its_errors(device, capsys):
    gpt_oss_decode.main(["--device", device.type])
    errors = re.search(r"prefill (\S+), cached steps (\S+)", capsys.readouterr().out).groups()
    assert all(float(error) < TOLERANCE for error in errors)
