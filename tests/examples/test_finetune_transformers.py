import pytest
import torch

from tests.peft_models import never_merges, peft  # skips without peft or transformers
from tests.small_models import small_model, transformers, write_mxfp4_checkpoint

from examples import finetune_transformers  # isort: skip

pytestmark = pytest.mark.transformers

WORDS = ["the", "quick", "brown", "fox", "jumps"]


def write_model_and_text(path, stored="dense"):
    from tokenizers import Tokenizer, models, pre_tokenizers

    if stored == "mxfp4":
        write_mxfp4_checkpoint(path, layers=1)
    else:
        small_model("mixtral", layers=1).save_pretrained(path)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    (path / "text").write_text(" ".join(WORDS * 20))
    return [f"--model={path}", f"--text={path / 'text'}", f"--output={path / 'adapter'}"]


@pytest.mark.parametrize(
    "stored, options",
    [("dense", ["--dtype=float32"]), ("dense", ["--quantize=int4", "--checkpointing"]), ("mxfp4", [])],
    ids=["dense", "int4", "mxfp4 checkpoint"],
)
def test_trains_saves_loads_and_generates(device, tmp_path, stored, options):
    sizes = ["--context=10", "--steps=12", "--lr=3e-2", "--new-tokens=4", "--prompt=the quick", f"--device={device}"]
    with never_merges():
        report = finetune_transformers.main([*write_model_and_text(tmp_path, stored), *sizes, *options])
    assert report.before > 3 and report.reloaded == report.after < 0.5
    assert report.text == "the quick brown fox jumps the"
    if "--dtype=float32" in options:
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
        plain = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device="cpu")
        loss = finetune_transformers.mean_loss(plain, torch.arange(10)[None] % 5)
        assert loss == pytest.approx(report.after, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("option", ["--text=missing.txt", "--steps=0", "--context=1", f"--output={__file__}"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        finetune_transformers.main(["--output=unused", option])
    assert f"error: {option.split('=')[0]}" in capsys.readouterr().err


def test_a_short_text_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune_transformers.main(write_model_and_text(tmp_path))
    assert "error: --text: expected at least 1280 tokens, got 100" in capsys.readouterr().err
