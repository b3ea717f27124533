"""Every model's scoring on every task: which trial comes next, what its outcome changes, and the results so far."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.errors import Diverged, PretrainError, UserError, echo, naming_errors, redact
from pretrain.metrics.json_values import with_nulls
from pretrain.scorecards.kinds.base import Scoring, Split, Step, SuiteTask
from pretrain.scorecards.models import Model
from pretrain.scorecards.records import SCORES, Metrics, Records
from pretrain.storage.cache import digest
from pretrain.trials.trial import Outcome

_NO_RESULT: dict[str, Any] = {"mean": None, "std": None, "seeds": {}, "lr": None, "lr_search": {}, "lr_at_edge": False}
_NO_RESULT |= {"validation": None, "error": None}


class Board:
    """Only the main rank has one."""

    def __init__(
        self, models: Sequence[Model], tasks: Sequence[SuiteTask], split: Split, trials: Path, scratch: Path
    ) -> None:
        """`trials` is the folder of the records."""
        self._models, self._tasks, self._trials = models, tasks, trials
        self._records: dict[Path, Records] = {}
        self._scorings: dict[tuple[str, str], Scoring] = {}
        self._errors: dict[Scoring, PretrainError] = {}
        self._busy: dict[Path, Scoring] = {}
        for model in [one for named in models for one in (named, named.random) if one]:
            for task in tasks:
                with naming_errors(f"{task.name}, {model.name}"):
                    find_records = functools.partial(self._find_records, model.name, task.name)
                    self._scorings[model.name, task.name] = task.scoring(model, split, find_records, scratch)

    def checks(self) -> list[Step]:
        """For the scorings that have work left."""
        waiting = {(one.records.folder, task): one for (_, task), one in self._scorings.items() if self._steps(one)}
        return [check for scoring in waiting.values() for check in scoring.checks()]

    def prune(self) -> None:
        """Remove the weights that a killed command left, and those of earlier settings, data or weights."""
        for records in self._records.values():
            self._prune(records)
        for file in self._trials.glob(f"*/{SCORES}"):
            if file.parent not in self._records:
                records = Records(file.parent)
                if (records.model, records.task) in self._scorings:
                    records.prune(wanted=(), busy=())

    def next_step(self) -> Step | None:
        """Earlier scorings come first, so that few have weights on the disk at any time."""
        for scoring in self._scorings.values():
            for step in self._steps(scoring):
                if (output := _output(step)) not in self._busy:
                    try:
                        scoring.begin(step)
                    except UserError as error:
                        self._fail(scoring, error)
                        break
                    self._busy[output] = scoring
                    return step
        return None

    def note(self, step: Step, outcome: Outcome[Metrics]) -> None:
        scoring = self._busy.pop(_output(step))
        records = scoring.records
        if not scoring.has_same_inputs():
            if step.entry not in records.scores:
                records.remove(step.entry)
            problem = f"{scoring.title}: the data or the model has changed while the scorecard was running."
            raise UserError(problem, "Repeat the command, which scores them as they are now.")
        if outcome.value is not None or isinstance(outcome.error, Diverged):
            records.add(step.entry, outcome.value)
            self._prune(records)
        elif outcome.error:
            self.note_error(step, outcome.error)

    def note_error(self, step: Step, error: PretrainError) -> None:
        """It fails every scoring that waits for this step."""
        for scoring in self._scorings.values():
            if any((_output(own), own.entry) == (_output(step), step.entry) for own in self._steps(scoring)):
                self._errors[scoring] = error

    def progress(self) -> str:
        ended = sum(not self._steps(scoring) for scoring in self._scorings.values())
        return f"{ended} of {len(self._scorings)} scores are done"

    def results(self) -> dict[str, Any]:
        """The `tasks` and the `models` of scorecard.json."""
        models = {
            redact(model.name): {task.name: self._beside_random(model, task.name) for task in self._tasks}
            for model in self._models
        }
        tasks = {}
        for task in self._tasks:
            own = [scoring for (_, name), scoring in self._scorings.items() if name == task.name]
            tasks[task.name] = {"metric": max(own, key=lambda scoring: len(scoring.records.scores)).metric}
        return {"tasks": tasks, "models": with_nulls(models)}

    def _beside_random(self, model: Model, task: str) -> dict[str, Any]:
        own = self._result(self._scorings[model.name, task])
        random = model.random and self._result(self._scorings[model.random.name, task])
        is_known = random and own["mean"] is not None and random["mean"] is not None
        return own | {"random": random, "gain": own["mean"] - random["mean"] if random and is_known else None}

    def _result(self, scoring: Scoring) -> dict[str, Any]:
        result = _NO_RESULT | {"trials": f"{self._trials.name}/{scoring.records.folder.name}"}
        if self._steps(scoring):
            return {"state": "unfinished"} | result
        if error := self._errors.get(scoring):
            return {"state": "failed"} | result | {"error": " ".join(str(error).splitlines())}
        return {"state": "finished"} | result | scoring.result()

    def _steps(self, scoring: Scoring) -> list[Step]:
        if scoring in self._errors:
            return []
        try:
            return scoring.steps()
        except PretrainError as error:
            self._fail(scoring, error)
            return []

    def _fail(self, scoring: Scoring, error: PretrainError) -> None:
        self._errors[scoring] = error
        echo(f"Error in {scoring.title}: {error}", is_error=True)

    def _prune(self, records: Records) -> None:
        sharing = [scoring for scoring in self._scorings.values() if scoring.records is records]
        records.prune({name for scoring in sharing for name in scoring.wanted_runs()}, self._busy)

    def _find_records(self, model: str, task: str, description: Any) -> Records:
        if (folder := self._trials / digest(description)) not in self._records:
            self._records[folder] = Records(folder, redact(model), task)
        return self._records[folder]


def _output(step: Step) -> Path:
    return Path(str(step.experiment.output))
