import pytest

pytest.importorskip("transformers")

from benchmarks import transformers_layers
from tests.small_models import assert_same_results, logits_and_gradients, random_tokens, small_model

pytestmark = pytest.mark.transformers


def test_its_attention_equals_that_of_gpt_oss():
    model, tokens = small_model("gpt_oss"), random_tokens("cpu", 40)
    for layer, window in zip(model.model.layers, (8, None)):
        assert (layer.self_attn.sliding_window is None) == (window is None)
        layer.self_attn.sliding_window = window
        layer.self_attn.sinks.data.normal_()
    model.config.sliding_window = 8
    expected = logits_and_gradients(model, tokens)
    model.config._attn_implementation = "sink_as_key"
    assert_same_results(logits_and_gradients(model, tokens), expected, 1e-4)


@pytest.mark.large
@pytest.mark.parametrize("name", ["qwen3-30b", "gpt-oss-20b", "gpt-oss-block"])
def test_contenders_agree_at_real_widths(name, capsys):
    """The benchmark exits with an error when they do not."""
    transformers_layers.main([name, "--layers=1", "--sequences=2", "--length=256", "--rounds=1", "--calls=1"])
    assert "peak GiB" in capsys.readouterr().out
