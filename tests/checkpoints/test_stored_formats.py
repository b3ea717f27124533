"""What a release stored must open in every later one."""

import json
import shutil
from pathlib import Path

import pytest

import pretrain


def test_a_run_of_format_1_resumes_with_the_losses_it_would_have_had(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "copy"))
    assert pretrain.train(pretrain.load_experiment("experiment.yaml", flags=["--deepspeed=zero0_fp32"])).finished
    assert "Resuming from step 4" in capsys.readouterr().out
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    expected = json.loads(Path("losses.json").read_text())
    assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(expected, abs=1e-5)
