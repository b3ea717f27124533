"""Runs many experiments in one start of a launcher. Its argument is a JSON list of jobs."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pretrain
from tests.support.faults import spoiled
from tests.support.workspace import StopAfter

if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[-1]).read_text()):
        experiment = pretrain.load_experiment(flags=job["flags"])
        with spoiled(**job["spoil"]) if "spoil" in job else nullcontext():
            pretrain.train(experiment, [StopAfter(job["stop_after"])] if "stop_after" in job else [])
