import functools
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from examples import train_lm

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TINY = (
    "--steps 40 --batch 8 --context 32 --layers 1 --hidden 64 --features 64 --experts 4 --top-k 2 --lr 1e-2 --sample 8"
)


def test_the_loss_falls(device, capsys):
    losses = train_lm.main([*TINY.split(), "--device", device.type])
    assert losses[0] > 5 and losses[-1] < 3.6
    assert "40/40" in capsys.readouterr().out


def test_the_bias_alone_evens_the_load(device, capsys):
    busiest = {}
    for balance in ("none", "bias"):
        options = ["--device", device.type, "--experts", "8", "--steps", "80", "--balance", balance]
        assert train_lm.main([*TINY.split(), *options])[-1] < 3.6
        busiest[balance] = sum(map(float, re.findall(r" (\d\.\d\d)x", capsys.readouterr().out)[-3:])) / 3
    assert busiest["bias"] < 1.6 and busiest["bias"] < 0.8 * busiest["none"]


def test_learns_a_named_file(tmp_path, capsys):
    (tmp_path / "text").write_text("abcd" * 100)
    assert train_lm.main([*TINY.split(), "--device", "cpu", "--text", str(tmp_path / "text")])[-1] < 0.1
    assert "abcd" * 6 in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--text=missing.txt", "--steps=0", "--hidden=50", "--expert-parallel"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        train_lm.main([option])
    assert f"error: {option.split('=')[0]}" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_gpus_default_model_learns():
    losses = train_lm.main(["--steps", "60", "--sample", "20"])
    assert losses[0] > 5 and losses[-1] < 3


@pytest.mark.hopper
def test_a_profile_shows_our_kernels():
    with torch.profiler.profile() as profile:
        train_lm.main([*TINY.split(), "--steps", "2", "--sample", "0"])
    kernels = [event.key for event in profile.key_averages() if event.device_type == torch.profiler.DeviceType.CUDA]
    for kind in ("grouped_gemm", "choose_experts", "combine_rows"):
        assert any("megablocks::" in name and kind in name for name in kernels), kernels


def test_trains_as_the_one_rank_of_a_group(device, monkeypatch):
    """With what torchrun would set, and without the time that its processes take to start."""
    settings = dict(
        TORCHELASTIC_RUN_ID="test", LOCAL_RANK="0", GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK
    )
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    alone = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    losses = train_lm.main([*TINY.split(), "--device", device.type, "--expert-parallel"])
    assert losses[0] > 5 and losses[-1] < 3.6


def test_trains_under_torchrun_with_expert_parallelism():
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = f"{TINY} --device cpu --expert-parallel"
    settings = dict(PYTHONPATH=os.pathsep.join(sys.path), GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *torchrun.split(), train_lm.__file__, *options.split()]
    result = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[0] > 5 and losses[-1] < 3.6
