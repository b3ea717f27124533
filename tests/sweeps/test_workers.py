"""The driver with real worker processes and real ranks."""

import json
from contextlib import nullcontext

import psutil
import pytest
import torch

from pretrain import Experiment, RunFailed, UserError
from pretrain.main import main
from pretrain.trials.driver import driving
from pretrain.trials.trial import Trial
from tests.support.processes import Job
from tests.sweeps import light_work


def trials_in(folder, *names):
    return [Trial(name, Experiment(output=str(folder))) for name in names]


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-a,-1,7")


def test_each_gpu_has_a_worker_that_takes_one_trial_after_another(tmp_path, two_gpus, capsys):
    with driving([Experiment()], None) as driver:
        places = [outcome.value for outcome in driver.each(light_work.meet, trials_in(tmp_path, *"abcde"))]
    assert [gpu for gpu, _ in places[:2]] == ["5", "GPU-a"]
    assert set(places) == set(places[:2])
    assert not any(psutil.pid_exists(pid) for _, pid in places)
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{name}] a line" for name in "abcde"]
    with pytest.raises(UserError, match="each needs a GPU of its own, and there are 2"), driving([Experiment()], 3):
        pass


def test_workers_take_the_trials_that_an_outcome_leads_to(tmp_path):
    waiting, later, ended = trials_in(tmp_path, "a"), trials_in(tmp_path, "b", "c"), {}

    def note(trial, outcome):
        ended[trial.name] = outcome.value
        waiting.extend(later * (trial.name == "a"))

    with driving([Experiment(device="cpu")], 2) as driver:
        driver.as_they_come(light_work.end_as_named, lambda: waiting.pop() if waiting else None, True, note)
    assert sorted(ended) == ["a", "b", "c"]
    assert ended["b"] != ended["c"]


def test_the_others_go_on_in_a_new_process_after_a_failure(tmp_path):
    trials = trials_in(tmp_path, "a", "diverged", "b", "killed", "c", "bug", "d")
    with driving([Experiment(device="cpu")], 1) as driver:
        a, diverged, b, killed, c, bug, d = driver.each(light_work.end_as_named, trials, keeps_going=True)
    assert a.value == b.value
    assert len({b.value, c.value, d.value} - {None}) == 3
    assert [one.error.problem for one in (diverged, bug)] == ["not finite", "KeyError: 1"]
    assert "killed was ended by signal 9" in killed.error.problem


@pytest.mark.parametrize("cause", ["SIGINT", "SIGTERM", "failed"])
def test_running_trials_save_and_no_other_starts(tmp_path, cause):
    ending = pytest.raises(RunFailed, match="full") if cause == "failed" else nullcontext()
    with driving([Experiment(device="cpu")], 2) as driver, ending:
        driver.each(light_work.save_when_asked, trials_in(tmp_path, "a", cause, "b"))
    assert driver.is_stopped
    saved = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert saved == {"a": "saved", cause: "" if cause == "failed" else "saved"}


@pytest.mark.integration
def test_a_sweep_goes_on_under_a_launcher_and_in_a_worker(workspace, capsys):
    words = ["sweep", *workspace.flags("sweep", eval_every=100, steps=2)]
    assert main([*words, "--vary=optimizer.lr=3e-3", "--time_limit=0.01s"]) == 75
    job = Job(workspace.folder, [*words, "--vary=optimizer.lr=1e30,1e-4"], ranks=2)
    assert job.statuses() == [0, 0], job.output
    assert job.output.count("The best run is") == 1

    capsys.readouterr()
    assert main([*words, "--vary=optimizer.lr=1e30,1e-4,3e-3", "--workers=1", "--json"]) == 0
    output = capsys.readouterr()
    assert "[optimizer.lr=0.003] Resuming from step 0" in output.err
    runs = json.loads(output.out)["runs"]
    assert [run["state"] for run in runs] == ["finished", "finished", "diverged"]
    assert runs[0]["eval_loss"] == pytest.approx(workspace.train(eval_every=100, steps=2).eval_loss, rel=1e-5)
