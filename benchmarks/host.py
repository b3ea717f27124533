"""The host's side of a step: how long one rank takes to build its micro-batches, in a small job and in a large one.

    python -m benchmarks.host [--corpus FOLDER] [--release CHECKOUT_OF_492b465]

One process plays one rank. docs/performance.md says what that leaves out.
"""

import argparse
import functools
import json
import logging
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import pretrain
from benchmarks.common import TOKENIZER, books, describe_machine
from pretrain.build.batches import StepBatches, measure_host_seconds
from pretrain.build.data import learn_classes, load_data
from pretrain.build.inputs import resolve_inputs
from pretrain.build.intervals import Intervals
from pretrain.build.splitting import BatchSplitter
from pretrain.build.starting_point import find_start
from pretrain.build.steps import Steps
from pretrain.config.durations import Progress
from pretrain.distributed import ALONE
from pretrain.objectives import OBJECTIVES

SEQUENCES, LENGTH, RANKS, SOURCES = 256, 128, 256, 200
MICRO_TOKENS = SEQUENCES * LENGTH
MIXTURE, CUSTOM = f"mlm, {SOURCES} sources", "a custom objective"
_TABLE_ROWS = 5000
_COLD_SEQUENCES = 16

# Runs in the release's checkout, and times a few steps for each line that it is sent.
_RELEASE = """
import json, statistics, sys, time, torch, pretrain
from pretrain.durations import Progress
from pretrain.distributed import Ranks
from pretrain.training.batches import Division, StepBatches
from pretrain.training.inputs import Inputs
from pretrain.training.timetable import Timetable

made, clock = {}, getattr(time, sys.argv[1])
for line in sys.stdin:
    if line not in made:
        experiment = pretrain.load_experiment(flags=json.loads(line))
        inputs = Inputs(experiment, "bert-tiny")
        data, division = inputs.read_data(), Division(Ranks(0, 1, 1, torch.device("cpu")), inputs.objective, 2**15)
        timetable = Timetable.of(experiment, data.order)
        made[line] = StepBatches(data.train_examples, data.order, experiment.batch, timetable, division)
    done, seconds = Progress(), []
    for _ in range(4):
        began = clock()
        done = made[line]._make(done).after
        seconds.append(clock() - began)
    print("seconds", statistics.median(seconds[1:]), flush=True)
"""


class Custom(pretrain.Objective):
    def corrupt(self, text: Any, rng: np.random.Generator) -> pretrain.Example:
        input_ids, masked = self.mask(text, rng)
        return pretrain.Example(input_ids, {"mlm": masked})


def write_inputs(corpus: Path, folder: Path) -> None:
    """Documents of uneven length, so many that their offsets are read from the disk like those of a large corpus."""
    texts = (json.loads(line)["text"] for file in sorted(corpus.glob("*.jsonl")) for line in file.open())
    words, rng, documents, at = " ".join(texts).split(), random.Random(0), [], 0
    while at < len(words):
        documents.append(words[at : (at := at + rng.randint(20, 600))])
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": " ".join(one)}) + "\n" for one in documents))
    with (folder / "table.jsonl").open("w") as table:
        for number, one in enumerate(documents[:_TABLE_ROWS]):
            row = {"text": " ".join(one[:60]), "target": " ".join(one[-20:]), "label": "abc"[number % 3]}
            print(json.dumps(row | {"score": len(one) / 600, "tags": ["ab"[len(w) % 2] for w in one[:60]]}), file=table)
    with (folder / "questions.jsonl").open("w") as table:
        for one in documents[:_TABLE_ROWS]:
            row = {"question": " ".join(one[-10:]), "context": " ".join(one)}
            print(json.dumps(row | {"answers": {"text": one[:1], "answer_start": [0]}}), file=table)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(100)], special_tokens=True)
    tokenizer.save_pretrained(folder / "tokenizer")
    teacher = transformers.BertConfig(vocab_size=len(tokenizer), hidden_size=12, num_hidden_layers=1)
    transformers.BertForMaskedLM(teacher).save_pretrained(folder / "tokenizer")


class Case:
    def __init__(self, name: str, folder: Path, clock: Callable[[], float]) -> None:
        objective = {MIXTURE: "mlm", CUSTOM: "__main__.Custom"}.get(name, name)
        file = folder / ("table.jsonl" if name in OBJECTIVES and OBJECTIVES[name].needs.column else "text.jsonl")
        file = folder / "questions.jsonl" if name == "qa" else file
        self.flags = [f"--objective.name={objective}", f"--tokenizer.name={folder}/tokenizer", "--steps=1000000"]
        self.flags += [f"--data.max_length={LENGTH}", "--data.holdout=0", f"--output={folder}/unused"]
        self.flags += [f"--data.train={json.dumps([str(file)] * (SOURCES if name == MIXTURE else 1))}"]
        self.flags += [f"--data.weights={[1 + number % 7 for number in range(SOURCES)]}"] * (name == MIXTURE)
        self.flags += ["--data.label_column=score"] * (name == "regression")
        self.flags += ["--data.text_column=target", "--data.target_column=text"] * (name == "contrastive")
        self.flags += [f"--teacher.name={folder}/tokenizer"] * (name == "distill")
        self._folder, self._clock = folder, clock
        experiment = self.experiment(1)
        inputs = learn_classes(resolve_inputs(experiment, find_start(experiment)))
        self.objective, self.data = inputs.objective, load_data(experiment, inputs)
        self.places = self.data.order.take(np.arange(4 * SEQUENCES))
        self.tokens = SEQUENCES * self.data.train_examples.lengths(*self.places).mean()

    def experiment(self, ranks: int) -> pretrain.Experiment:
        flags = [*self.flags, f"--batch.sequences={SEQUENCES * ranks}", f"--data.cache={self._folder}/cache"]
        return pretrain.load_experiment(flags=flags)

    def seconds(self, ranks: int) -> float:
        experiment = self.experiment(ranks)
        return measure_host_seconds(experiment, self.data, self.objective, ranks, MICRO_TOKENS, True, 3, self._clock)

    def steps(self) -> Steps:
        experiment, splitter = self.experiment(1), BatchSplitter(ALONE, self.objective, MICRO_TOKENS)
        return Steps(self.data, experiment.batch, Intervals.of(experiment, self.data.order), splitter)


def in_turn(measurements: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    found = [{name: measure() for name, measure in measurements.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in found) for name in measurements}


def print_table(heading: str, rows: Iterable[Iterable[object]]) -> None:
    lines = [heading.split(" | "), ["---"] * (heading.count("|") + 1), *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def compare_ranks(cases: Mapping[str, Case], rounds: int) -> None:
    timers = {(name, n): functools.partial(case.seconds, n) for name, case in cases.items() for n in (1, RANKS)}
    found, rows = in_turn(timers, rounds), []
    for name, case in cases.items():
        one, many = found[name, 1], found[name, RANKS]
        rows.append([name, f"{1e3 * one:.1f}", f"{1e3 * many:.1f}", f"{many / one:.2f}", f"{case.tokens / one:,.0f}"])
    print_table(f"Objective | 1 rank, ms a step | {RANKS} ranks, ms a step | Ratio | Tokens/s at 1 rank", rows)


def collator_timer(case: Case, folder: Path, clock: Callable[[], float]) -> Callable[[], float]:
    """It gets the same texts as lists in memory, with their special tokens already marked, as run_mlm.py has them."""
    collate = transformers.DataCollatorForLanguageModeling(
        transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    )
    rows, is_special = [], case.objective.vocabulary.is_special
    for example in case.data.train_examples.take(*case.places):
        ids, (positions, labels) = example.input_ids.copy(), example.targets["mlm"]
        ids[positions] = labels
        rows.append({"input_ids": ids.tolist(), "special_tokens_mask": is_special[ids].astype(int).tolist()})

    def seconds(first: int) -> float:
        began = clock()
        collate(rows[first : first + SEQUENCES])
        return clock() - began

    return lambda: statistics.median(map(seconds, range(0, len(rows), SEQUENCES)))


def compare_builders(cases: Mapping[str, Case], folder: Path, options: argparse.Namespace) -> None:
    def release_seconds(name: str) -> float:
        assert release and release.stdin and release.stdout
        flags = [*cases[name].flags, f"--batch.sequences={SEQUENCES}", f"--data.cache={folder}/release-cache"]
        print(json.dumps(flags), file=release.stdin, flush=True)
        return float(next(line for line in release.stdout if line.startswith("seconds ")).split()[1])

    names, release = [name for name in ("mlm", "bert") if name in cases], None
    timers: dict[Any, Callable[[], float]] = {
        (name, "pretrain"): functools.partial(cases[name].seconds, 1) for name in names
    }
    timers["mlm", "DataCollatorForLanguageModeling"] = collator_timer(
        cases["mlm"], folder, getattr(time, options.clock)
    )
    if options.release:
        command, checkout = [sys.executable, "-c", _RELEASE, options.clock], options.release.absolute()
        variables, pipe = os.environ | {"PYTHONPATH": str(checkout)}, subprocess.PIPE
        release = subprocess.Popen(command, cwd=checkout, env=variables, stdin=pipe, stdout=pipe, text=True)
        timers |= {(name, "492b465"): functools.partial(release_seconds, name) for name in names}
    found = in_turn(timers, options.rounds)
    if release:
        release.communicate()
    rows = [
        [name, builder, f"{cases[name].tokens / seconds:,.0f}", f"{seconds / found[name, 'pretrain']:.1f}"]
        for (name, builder), seconds in found.items()
    ]
    print_table("Objective | Built by | Tokens/s on one core | pretrain is faster by", rows)


def train_in_python() -> None:
    """Like a loop that launches small kernels: all of its time is the interpreter's and the dispatcher's."""
    value = torch.zeros(1)
    for _ in range(30_000):
        value = value + value


def compare_neighbours(cases: Mapping[str, Case], rounds: int, clock: Callable[[], float]) -> None:
    """The time of a training step that is bound by Python, while the next batch is built beside it."""

    done = Progress()

    def timed(step: Callable[[], object]) -> float:
        times = [clock()]
        for _ in range(5):
            step()
            times.append(clock())
        return statistics.median(np.diff(times).tolist())

    def with_thread() -> None:
        thread = threading.Thread(target=steps.build, args=[first])
        thread.start()
        train_in_python()
        thread.join()

    def with_process() -> None:
        nonlocal done
        while not ((ready := batches.report(done))[1] and (batch := batches.take(ready[0]))):
            batches.raise_if_failed()
        done = batch.after
        train_in_python()

    rows = []
    for name, case in cases.items():
        steps, done = case.steps(), Progress()
        first = steps.round_after(done, case.data.train_examples.lengths(*case.places))
        with closing(StepBatches(steps, math.inf)) as batches:
            ways = train_in_python, with_thread, with_process
            alone, *beside = in_turn({way: functools.partial(timed, way) for way in ways}, rounds).values()
        rows.append([name, f"{1e3 * alone:.1f}", *(f"{seconds / alone - 1:+.1%}" for seconds in beside)])
    print_table("Objective | Step alone, ms | Beside a thread | Beside the process that pretrain uses", rows)


def cold_bytes(case: Case, cache: Path, rounds: int) -> float:
    """Few sequences at a time, so that they seldom share a page."""

    def bytes_read() -> int:
        return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])

    found = []
    for first in range(10**6, 10**6 + rounds * _COLD_SEQUENCES, _COLD_SEQUENCES):
        for path in filter(Path.is_file, cache.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = bytes_read()
        case.data.train_examples.take(*case.data.order.take(np.arange(first, first + _COLD_SEQUENCES)))
        found.append((bytes_read() - before) / _COLD_SEQUENCES)
    return statistics.median(found)


def main() -> None:
    names = list(dict.fromkeys(["mlm", "bert", MIXTURE, *OBJECTIVES, CUSTOM]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", type=Path, default=books(), help="a folder of JSON Lines files with a text field")
    parser.add_argument("--release", type=Path, help="a checkout of 492b465, to compare with")
    parser.add_argument("--folder", type=Path, help="keeps the tokenized text for another time. It must be on a disk")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the objectives, beside mlm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--clock",
        choices=["perf_counter", "process_time"],
        default="perf_counter",
        help="process_time suits a busy machine",
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).absolute()).mkdir(exist_ok=True)
        if not (folder / "tokenizer").exists():
            write_inputs(options.corpus, folder)
        cases = {
            name: Case(name, folder, getattr(time, options.clock)) for name in dict.fromkeys(["mlm", *options.only])
        }
        corpus = cases["mlm"].data.train
        print(f"{corpus.num_tokens:,} tokens in {corpus.num_documents:,} documents; {SEQUENCES} sequences a rank")
        compare_ranks(cases, options.rounds)
        compare_builders(cases, folder, options)
        chief = {name: cases[name] for name in ("mlm", "bert", CUSTOM) if name in cases}
        compare_neighbours(chief, options.rounds, getattr(time, options.clock))
        cold = {name: cold_bytes(case, folder / "cache", options.rounds) for name, case in chief.items()}
        print_table("Objective | kB read for a sequence, cold", [[name, f"{cold[name] / 1e3:.1f}"] for name in cold])


if __name__ == "__main__":
    main()
