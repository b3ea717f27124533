"""Students of bert-base-uncased, beside the same student trained by masked LM alone, and beside compression.

    python -m benchmarks.distillation FOLDER [--steps 250]

It trains and scores what FOLDER lacks. Times are CPU time, so that they hold on a busy machine.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pretrain
from benchmarks.common import TOKENIZER as TEACHER
from benchmarks.common import books, describe_machine

SUITE = Path(__file__).with_name("student_suite.yaml")
COMMON = {
    "data.train": books().with_name("en_wiki"),
    "data.max_length": 64,
    "data.holdout": 0,
    "batch.sequences": 16,
    "checkpoint.every": 0,
    "log_every": 1,
}
# From random weights, a student needs far more steps than a CPU gives it. Both shapes have 21M weights in their layers.
STUDENT = {"model.name": TEACHER, "model.layers": [0, 5, 11]}
DISTILLED = STUDENT | {"objective.name": "distill", "teacher.name": TEACHER}
COMPRESSED = {"model.name": TEACHER, "compress.width": 384, "compress.strategy": "head"}
COMPRESSED |= {"optimizer.lr": 1e-4, "compress.lr": 3e-5}  # at 3e-4, BERT-base is lost within a few steps


class Clock(pretrain.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_log(self, *_: Any) -> None:
        self.ends.append(time.process_time())


def train(run: Path, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    """The steps and their seconds. The first step counts as an average one, since it includes compiling."""
    record = run.with_name(f"{run.name}.json")
    if not record.exists():
        clock, flags = Clock(), COMMON | settings | {"output": run, "steps": steps}
        pretrain.train(pretrain.load_experiment(flags=[f"--{key}={value}" for key, value in flags.items()]), [clock])
        seconds = steps * (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)
        record.write_text(json.dumps({"steps": steps, "seconds": seconds}))
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--compress_steps", type=int, default=64, help="Each takes as long as many of a student's.")
    options = parser.parse_args()
    folder, steps = options.folder, options.steps

    runs = {"mlm": train(folder / "mlm", steps, STUDENT)}
    for method in ("relations", "logits"):
        runs[method] = train(folder / method, steps, DISTILLED | {"objective.distillation": method})
    longest = max(run["seconds"] for run in runs.values())
    runs["mlm-equal-time"] = train(folder / "mlm-equal-time", round(steps * longest / runs["mlm"]["seconds"]), STUDENT)
    runs["compress"] = train(folder / "compress", options.compress_steps, COMPRESSED)

    card = pretrain.scorecard([folder / name for name in runs], SUITE, folder / "scorecard", baseline=False)
    print(describe_machine())
    print(f"| Run | Steps | Minutes | {' | '.join(card['tasks'])} |\n" + "| --- " * (3 + len(card["tasks"])) + "|")
    for (name, run), tasks in zip(runs.items(), card["models"].values(), strict=True):
        scores = " | ".join(f"{100 * task['mean']:.1f} ± {100 * task['std']:.1f}" for task in tasks.values())
        print(f"| {name} | {run['steps']:,} | {run['seconds'] / 60:.1f} | {scores} |")


if __name__ == "__main__":
    main()
