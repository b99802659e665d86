"""The adapters' benchmarks on small shapes. On the CPU, their timers and memory counters are stand-ins."""

import argparse

import pytest
import torch

from benchmarks import adapters
from benchmarks._workload import Shape, Workload
from tests.benchmarks.test_contenders import small_and_untimed  # noqa: F401


def test_each_layer_is_the_same_step(device):
    work = Workload(Shape(133, 128, 128, 4, 2))
    results = adapters.measure(adapters.build_entries(work, argparse.Namespace(weights=["int4"], rank=8)), rounds=1)
    assert len(results) == 5
    assert all(0 < result["gradient_error"] < 2e-2 and not result["wrong"] for result in results.values()), results


@pytest.mark.transformers
@pytest.mark.parametrize("name", ["qwen3-30b", "gpt-oss-20b"])
def test_whole_models_train(device, name, monkeypatch, capsys):
    """The benchmark exits with an error if the loss does not fall, or if the contenders disagree."""
    pytest.importorskip("peft")
    from benchmarks import finetuning

    sizes = {"hidden_size": 256, "vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"num_local_experts": 8, "intermediate_size": 64, "moe_intermediate_size": 64, "initializer_range": 0.06}
    monkeypatch.setitem(finetuning.MODELS, name, finetuning.MODELS[name] | sizes)
    if device.type == "cpu":
        monkeypatch.setattr(finetuning._timing, "wall_time", lambda call: call() or 1.0)
        for counter in ("reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
            monkeypatch.setattr(torch.cuda, counter, lambda: 0)
    finetuning.run(name, argparse.Namespace(layers=2, tokens=32, rank=4, modules=[], rounds=1, profile=False))
    assert "fuse_adapters" in capsys.readouterr().out
