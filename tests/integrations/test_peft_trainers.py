"""transformers' `Trainer` and TRL's `SFTTrainer` train fused adapters as they do peft's own."""

import copy

import pytest
import torch

from megablocks.integrations.peft import fuse_adapters
from tests.checks import assert_rows_close
from tests.peft_models import lora_config, never_merges, peft, quantize_twins, recent_peft, with_adapters
from tests.small_models import VOCABULARY, random_tokens, small_model, transformers

pytest.importorskip("accelerate")
pytestmark = pytest.mark.transformers

each_base = pytest.mark.parametrize("name, format", [("qwen3_moe", None), ("gpt_oss", "mxfp4")])


def bases(name, format):
    dense = small_model(name, layers=1)
    ours = copy.deepcopy(dense)
    if format:
        quantize_twins(ours, dense, format)
    return fuse_adapters(ours), dense


def settings(path, device):
    """SGD, since Adam would magnify the rounding of gradients near zero."""
    return {
        **{"output_dir": path, "use_cpu": device.type == "cpu", "bf16": False, "report_to": [], "disable_tqdm": True},
        **{"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"optim": "sgd", "learning_rate": 0.3, "gradient_checkpointing": True, "dataloader_pin_memory": False},
    }


def adapters(model):
    return {name: value.cpu().clone() for name, value in peft.get_peft_model_state_dict(model).items()}


def assert_same_training(actual, expected, start):
    assert actual.keys() == expected.keys() and len(actual) == 4
    for name, value in expected.items():
        assert (value - start[name]).norm() > 1e-5 * value.norm()
        assert_rows_close((actual[name] - start[name]).flatten(), (value - start[name]).flatten(), 1e-2, name)


@each_base
@recent_peft
def test_trainer_trains_and_resumes(device, tmp_path, name, format):
    data = [{"input_ids": row, "labels": row} for _ in range(6) for row in random_tokens("cpu")]
    ours, plain = map(with_adapters, bases(name, format))
    resumed, start = copy.deepcopy(ours), adapters(plain)

    def train(model, folder, **options):
        arguments = transformers.TrainingArguments(**settings(tmp_path / folder, device))
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return adapters(model)

    expected = train(plain, "plain")
    with never_merges():
        assert_same_training(train(ours, "ours"), expected, start)
        checkpoint = str(tmp_path / "ours/checkpoint-2")
        assert_same_training(train(resumed, "resumed", resume_from_checkpoint=checkpoint), expected, start)


@each_base
def test_sft_trainer_adds_the_adapters_itself(device, tmp_path, name, format):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1")
    rows = [torch.randint(2, VOCABULARY, (length,)).tolist() for length in range(5, 17)]

    def trainer(model):
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(**settings(tmp_path, device)),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
            peft_config=lora_config(),
        )

    ours, plain = map(trainer, bases(name, format))
    start = adapters(plain.model)
    plain.train()
    with never_merges():
        ours.train()
    assert_same_training(adapters(ours.model), adapters(plain.model), start)
