"""Runs that are killed, signalled, starved of disk or moved to other ranks."""

import os
import random
import resource
import signal
import sys
import time

import pytest
import torch
from safetensors import safe_open

from tests.support.processes import Job, run, steps_logged
from tests.support.workspace import SHAPE, StopAfter, engine_json, snapshot

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(("ranks", "stage", "kills"), [(1, 0, 12), (2, 2, 6)])
def test_a_run_killed_at_random_moments_ends_bit_for_bit_the_same(workspace, ranks, stage, kills):
    settings = {"model__overrides": SHAPE, "steps": 5 * kills + 10, "eval_every": 7, "checkpoint__every": 2}
    settings["deepspeed"] = engine_json(stage, gradient_accumulation_steps=2)
    assert Job(workspace.folder, workspace.flags("uninterrupted", **settings), ranks).statuses() == [0] * ranks
    output, rng, interrupted_saves = workspace.folder / "killed", random.Random(0), 0

    def drafts():
        return set((output / "checkpoints").glob(".step-*.partial"))

    for kill in range(kills):
        old_drafts, job = drafts(), Job(workspace.folder, workspace.flags("killed", **settings), ranks)
        if kill % 4 == 0:
            time.sleep(rng.uniform(0, 0.3))  # while it starts or resumes
        else:
            job.wait_for(lambda kill=kill: steps_logged(output) > 5 * kill)
            if kill % 2:
                job.wait_for(lambda old=old_drafts: drafts() - old)
            else:
                time.sleep(rng.uniform(0, 0.02))
        assert job.kill()[0] == -signal.SIGKILL, job.output
        interrupted_saves += bool(drafts() - old_drafts)
    last = Job(workspace.folder, workspace.flags("killed", **settings), ranks)
    assert last.statuses() == [0] * ranks, last.output
    assert interrupted_saves
    assert "Resuming" in last.output
    assert "damaged" not in (output / "train.log").read_text()
    assert workspace.checkpoints("killed") == workspace.checkpoints("uninterrupted")
    for key in ("step", "loss", "eval_loss"):
        assert workspace.series("killed", key) == workspace.series("uninterrupted", key)
    torch.testing.assert_close(workspace.weights("killed"), workspace.weights("uninterrupted"), rtol=0, atol=0)


def test_a_run_moves_between_rank_counts_and_zero_stages(workspace):
    settings = {"schedule__name": "constant"}
    workspace.train("uninterrupted", **settings, steps=15)
    for leg, (ranks, stage) in enumerate([(2, 3), (1, 0), (2, 2), (3, 1), (3, 3)], start=1):
        job = Job(workspace.folder, workspace.flags(**settings, steps=3 * leg, deepspeed=engine_json(stage)), ranks)
        assert job.statuses() == [0] * ranks, job.output
    assert workspace.series() == pytest.approx(workspace.series("uninterrupted"), abs=1e-4)
    torch.testing.assert_close(workspace.weights(), workspace.weights("uninterrupted"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", range(4))
def test_each_rank_writes_its_shard_and_no_value_twice(workspace, stage):
    assert Job(workspace.folder, workspace.flags(steps=1, deepspeed=engine_json(stage)), 2).statuses() == [0, 0]
    sizes = []
    for file in (workspace.folder / "run/checkpoints/step-1").glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            sizes.append(sum(tensors.get_tensor(key).numel() for key in tensors.keys()))  # noqa: SIM118
    assert sum(sizes) == 3 * sum(tensor.numel() for tensor in workspace.weights().values())
    assert max(sizes) < 0.51 * sum(sizes)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_to_one_rank_makes_all_save_and_stop(workspace, number):
    settings = {"steps": 10**6, "deepspeed": engine_json(2), "schedule__name": "constant"}
    job = Job(workspace.folder, workspace.flags(**settings), ranks=2)
    job.wait_for(lambda: steps_logged(workspace.folder / "run") > 2)
    os.kill(job.processes[1].pid, number)
    assert job.statuses() == [75, 75], job.output
    step = workspace.series(key="step")[-1]
    assert workspace.checkpoints() == [f"step-{step}"]
    assert f"Stopped at step {step} by {number.name}" in job.output
    assert "Traceback" not in job.output
    assert workspace.train(**settings | {"steps": step + 1}).finished


def test_a_time_limit_saves_and_stops(workspace):
    job = Job(workspace.folder, workspace.flags(steps=10**6, time_limit="2 seconds"), ranks=2)
    assert job.statuses() == [75, 75], job.output
    assert "by the time limit" in job.output
    assert len(workspace.checkpoints()) == 1


def test_two_runs_cannot_write_one_folder_and_a_killed_one_leaves_no_lock(workspace):
    first = Job(workspace.folder, workspace.flags(steps=10**6))
    first.wait_for(lambda: steps_logged(workspace.folder / "run"))
    second = Job(workspace.folder, workspace.flags(steps=10**6), ranks=2)
    assert second.statuses() == [2, 2]
    assert "another run is using" in second.output
    assert first.kill() == [-signal.SIGKILL]
    assert workspace.train().finished


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_that_fails_ends_the_run_and_leaves_the_last_checkpoint(workspace, ranks):
    output = workspace.train(callbacks=[StopAfter(2)], steps=20).output
    before = snapshot(output / "checkpoints")
    flags = workspace.flags(steps=20, checkpoint__every=2, checkpoint__keep=1)
    job = Job(workspace.folder, flags, ranks, limits={resource.RLIMIT_FSIZE: 30_000})
    assert job.statuses() == [1] * ranks, job.output
    assert f"Cannot write {output}/checkpoints/step-4" in job.output
    assert "Traceback" not in job.output
    assert snapshot(output / "checkpoints") == before


def test_a_disk_that_really_fills_up(workspace):
    disk = workspace.folder / "disk"
    disk.mkdir()
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    if run([*private, 'mount -t tmpfs none "$0"', disk]).returncode:
        pytest.skip("cannot mount a small file system here")
    script = 'mount -t tmpfs -o size=600k none "$0"; "$@"; status=$?; cp -r "$0/run" "$0/.."; exit $status'
    settings = {"checkpoint__every": 1, "checkpoint__keep": 99}
    done = run([*private, script, disk, sys.executable, "-m", "pretrain", *workspace.flags("disk/run", **settings)])
    assert done.returncode == 1
    assert "No space left on device" in done.stdout
    assert "Traceback" not in done.stdout
    assert "step-1" in workspace.checkpoints()
    workspace.train(**settings)
    workspace.train("uninterrupted")
    assert workspace.series() == workspace.series("uninterrupted")
