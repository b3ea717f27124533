"""How long a step waits for a checkpoint, and how long a run takes to resume, compared with a fresh start."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.common import TOKENIZER, books, describe_machine, in_fresh_process

SAVE_EVERY = 2


def measure(options: argparse.Namespace) -> dict[str, float]:
    """Train until one checkpoint is complete. The imports are not timed."""
    import pretrain

    train = pretrain.train  # imports everything
    results: dict[str, float] = {}

    class Clock(pretrain.Callback):
        save_began: float | None = None

        def on_log(self, metrics: Mapping[str, float]) -> None:
            if metrics["step"] % SAVE_EVERY == 0:
                self.save_began = time.perf_counter()

        def should_stop(self) -> bool:
            results.setdefault("start", time.perf_counter() - began)
            if self.save_began:
                results["pause"] = time.perf_counter() - self.save_began
            return self.save_began is not None

        def on_checkpoint(self, location: str) -> None:
            results["write"] = time.perf_counter() - (self.save_began or began)
            results["GiB"] = sum(file.stat().st_size for file in Path(location).iterdir()) / 2**30

    experiment = pretrain.Experiment(output=options.worker, steps=1000, log_every=1, eval_every=0)
    experiment.model.name, experiment.tokenizer.name = options.model, TOKENIZER
    experiment.data.train, experiment.batch.sequences = str(books()), 1
    experiment.checkpoint.every, experiment.checkpoint.keep = SAVE_EVERY, 1
    experiment.checkpoint.background = not options.foreground
    began = time.perf_counter()
    train(experiment, [Clock()])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-base")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--foreground", action="store_true", help="Make the step wait for the disk.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options)))
        return
    with tempfile.TemporaryDirectory() as output:
        arguments = [*sys.argv[1:], "--worker", output]
        fresh, *resumed = (in_fresh_process("benchmarks.checkpoints", arguments) for _ in range(1 + options.repeats))
    print(describe_machine())
    print(f"{options.model}, a checkpoint of {fresh['GiB']:.2f} GiB")
    print(f"{'fresh start to first step':<30}{fresh['start']:6.2f} s")
    for label, key in [("resume to first step", "start"), ("pause for a save", "pause"), ("save complete", "write")]:
        times = [run[key] for run in resumed]
        print(f"{label:<30}{statistics.median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
