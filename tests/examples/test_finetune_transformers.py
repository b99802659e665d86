import pytest

from tests.small_models import runs_our_experts  # skips without transformers

from examples import finetune_transformers  # isort: skip

pytestmark = pytest.mark.transformers


def test_tunes_saves_and_resumes(device, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox " * 20)
    options = ["--text", str(tmp_path / "text"), "--context", "16", "--lr", "3e-3", "--device", device.type]
    losses = finetune_transformers.main([*options, "--steps", "20", "--output", str(tmp_path / "model")])
    assert losses[0] > 5 and losses[-1] < 1.5
    with runs_our_experts():
        assert finetune_transformers.main([*options, "--steps", "1", "--model", str(tmp_path / "model")])[0] < 1.5


@pytest.mark.parametrize("option", ["--text=missing.txt", "--steps=0"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        finetune_transformers.main([option])
    assert f"error: {option.split('=')[0]}" in capsys.readouterr().err
