"""Hosts whose GPU is there but cannot be used, or would stay idle."""

import pytest
import torch

from pretrain import UserError
from pretrain.cluster import launching
from pretrain.cluster.attempt import JobLayout
from pretrain.distributed import gpus
from pretrain.main import main

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")


@pytest.fixture
def gpu_file(tmp_path, monkeypatch):
    """As in a container that was given the host's fourth GPU."""
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_gpu_that_torch_cannot_use_is_no_reason_to_take_the_cpu(workspace, gpu_file, capsys, command):
    assert main([command, *workspace.flags(device="auto")]) == 2
    assert "PyTorch sees no GPU that it can use" in capsys.readouterr().err
    assert not (workspace.folder / "run").exists()


def test_the_cpu_serves_when_it_is_asked_for_or_the_gpus_are_hidden(workspace, gpu_file, monkeypatch):
    assert workspace.train("asked", device="cpu", steps=1).finished
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert workspace.train("hidden", device="auto", steps=1).finished


def test_a_gpu_that_is_listed_but_runs_no_kernel_is_refused(monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", too_old)
    with pytest.raises(UserError, match="cuda:0 cannot run a kernel: CUDA error: no kernel image"):
        gpus.take_gpu(0, 1)


def test_where_rank_counts_nodes_train_starts_a_rank_on_each_gpu(workspace, monkeypatch):
    layouts = []
    for name, value in {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "first", "MASTER_PORT": "7"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(launching, "launch", lambda *_, layout: layouts.append(layout) or 0)
    assert main(workspace.flags(device="auto")) == 0
    assert layouts == [JobLayout([8, 8, 8], "first", 7, first_node=1)]
