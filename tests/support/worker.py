"""Runs many experiments in one start of a launcher. Its argument is a JSON list of jobs."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pretrain
from tests.support.faults import spoiled
from tests.support.garbage import collect_rarely, freeze_live_objects
from tests.support.workspace import StopAfter


def train_all(jobs):
    collect_rarely()
    for job in jobs:
        experiment = pretrain.load_experiment(flags=job["flags"])
        with spoiled(**job["spoil"]) if "spoil" in job else nullcontext():
            pretrain.train(experiment, [StopAfter(job["stop_after"])] if "stop_after" in job else [])
        if job is jobs[0]:  # which has imported most of what the others need
            freeze_live_objects()


if __name__ == "__main__":
    train_all(json.loads(Path(sys.argv[-1]).read_text()))
