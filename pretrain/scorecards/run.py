"""A whole scorecard in order: check the models and the files, run the missing trials, and write the results."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.errors import UserError, echo, naming_errors, refuse_newer
from pretrain.report.page import write_page
from pretrain.report.reading import read_report
from pretrain.report.scorecards import SCORECARD_FORMAT
from pretrain.scorecards.board import Board
from pretrain.scorecards.kinds.base import Split, Step
from pretrain.scorecards.models import checkpoints_of, open_model
from pretrain.scorecards.records import Metrics
from pretrain.scorecards.suite import Suite
from pretrain.storage.atomic import remove_unfinished, write_json
from pretrain.storage.run_layout import SCORECARD
from pretrain.storage.text import read_json
from pretrain.trials.driver import driving, joined
from pretrain.trials.folder import local_folder, locked
from pretrain.trials.trial import Outcome, Trial

REPORT = "report.html"

_TRIALS = "trials"
_SCRATCH = "scratch"


@dataclass(frozen=True)
class Request:
    models: Sequence[str]
    suite: Suite
    split: Split
    checkpoints: bool
    """Whether a run stands for each of its checkpoints."""
    baseline: bool
    """Whether each model's shape is also scored with random weights."""


def scorecard(request: Request, output: str | None, workers: int | None) -> dict[str, Any]:
    """What scorecard.json has. Under a launcher, every rank calls this. `workers` is as for `driving`."""
    path, suite = local_folder(output, "runs/scorecard"), request.suite
    experiments = [suite.experiment, *(task.experiment for task in suite.tasks)]
    with (
        driving(experiments, workers, isolates=True) as driver,
        locked(path, driver.ranks, SCORECARD, "a scorecard"),
        closing(_Folder(path.absolute(), request)) as folder,
    ):
        with joined(suite.experiment):
            checks = driver.on_main_rank(folder.open)
        required, others = ([one for one in checks if one.fails_alone == alone] for alone in (False, True))
        # The first one has all cores to itself, for the data that the others then find in the cache.
        driver.each(_check, required[:1])
        driver.each(_check, required[1:])
        outcomes = driver.each(_work, others, keeps_going=True)
        driver.on_main_rank(lambda: folder.note_checks(others, outcomes))

        def note(step: Trial, outcome: Outcome[Metrics]) -> None:
            driver.on_main_rank(lambda: folder.note(step, outcome))

        driver.on_main_rank(lambda: folder.board.prune())
        driver.as_they_come(_work, lambda: driver.on_main_rank(lambda: folder.board.next_step()), True, note)
        return driver.on_main_rank(folder.conclude)


def states_in(card: dict[str, Any]) -> set[str]:
    results = [result for tasks in card["models"].values() for result in tasks.values()]
    return {one["state"] for result in results for one in (result, result["random"]) if one}


def _work(step: Trial) -> Metrics | None:
    assert isinstance(step, Step)
    return step.work(step)


def _check(step: Trial) -> Metrics | None:
    with naming_errors(step.name):
        return _work(step)


class _Folder:
    """Only the main rank opens it."""

    board: Board

    def __init__(self, path: Path, request: Request) -> None:
        self._path, self._request, self._scratch = path, request, path / _SCRATCH
        self._steps: dict[str, int] = {}
        self._is_ours = False

    def open(self) -> list[Step]:
        """Gives the checks that are left to do."""
        request, file = self._request, self._path / SCORECARD
        if file.exists():
            if not isinstance(version := read_json(file, "Choose another folder.").get("format"), int):
                raise UserError(f"output: {file} is not a scorecard of pretrain.", "Choose another folder.")
            refuse_newer(file, version, SCORECARD_FORMAT)
        else:
            self._write({"tasks": {}, "models": {}})  # it marks the folder as ours
        self._is_ours = True
        remove_unfinished(self._path)
        self.close()  # a killed command could not
        for task in request.suite.tasks:
            with naming_errors(f"Task {task.name}"):
                task.prepare(request.split)
        steps = checkpoints_of(request.models) if request.checkpoints else dict.fromkeys(request.models)
        self._steps = {name: step for name, step in steps.items() if step is not None}
        models = [open_model(name, request.suite.experiment, self._scratch, request.baseline) for name in steps]
        self.board = Board(models, request.suite.tasks, request.split, self._path / _TRIALS, self._scratch)
        return self.board.checks()

    def note_checks(self, checks: Sequence[Step], outcomes: Sequence[Outcome[Metrics]]) -> None:
        for check, outcome in zip(checks, outcomes, strict=True):
            if outcome.error:
                self.board.note_error(check, outcome.error)
        self._write(self.board.results())

    def note(self, step: Trial, outcome: Outcome[Metrics]) -> None:
        assert isinstance(step, Step)
        self.board.note(step, outcome)
        self._write(self.board.results())
        if outcome.value is not None:
            echo(f"Finished {step.name}. {self.board.progress()}")

    def conclude(self) -> dict[str, Any]:
        card = self._write(self.board.results())
        write_page(read_report([str(self._path)]), self._path / REPORT)
        return card

    def close(self) -> None:
        if self._is_ours:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _write(self, results: dict[str, Any]) -> dict[str, Any]:
        card = {"format": SCORECARD_FORMAT, "split": self._request.split} | results | {"steps": self._steps}
        write_json(self._path / SCORECARD, card)
        return card
