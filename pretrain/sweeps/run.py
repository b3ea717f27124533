"""A whole sweep in order: check all trials, train them, rank them, and write the report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pretrain.errors import Diverged, echo
from pretrain.report.page import write_page
from pretrain.report.reading import read_report
from pretrain.runs.files import METRICS
from pretrain.storage.run_layout import SWEEP
from pretrain.sweeps.by_pairs import PairComparison, check_same_pairs
from pretrain.sweeps.checking import check_trial, checked_settings
from pretrain.sweeps.comparing import Comparison, Validation
from pretrain.sweeps.folder import SweepFolder
from pretrain.sweeps.grid import Point
from pretrain.sweeps.ranking import Ranking, Row
from pretrain.training.state import Result
from pretrain.trials.driver import Driver, driving, train_trial
from pretrain.trials.folder import local_folder, locked
from pretrain.trials.trial import Outcome, Trial

_REPORT = "report.html"


def sweep(output: str | None, points: Sequence[Point], workers: int | None, by_pairs: bool = False) -> Ranking:
    """Run the trials, or resume them. Under a launcher, every rank calls this. `workers` is as for `driving`."""
    path = local_folder(output, "runs/sweep")
    with driving([point.experiment for point in points], workers, isolates=True) as driver:
        with driver.ranks.together():
            settings = checked_settings(points, driver.ranks)
            if by_pairs:
                check_same_pairs([point.experiment for point in points])
        with locked(path, driver.ranks, SWEEP, "a sweep"):
            folder = driver.on_main_rank(lambda: SweepFolder(path))
            names = driver.on_main_rank(
                lambda: folder.place([one.name for one in points], settings, points[0].settings)
            )
            folder = driver.ranks.broadcast(folder)
            trials = [
                Trial(name, replace(point.experiment, output=str(path / name)))
                for name, point in zip(names, points, strict=True)
            ]
            outcomes, present = _check(trials, folder, driver)
            untrained = [trial for trial in trials if trial.name not in outcomes]
            checked = [trial for trial in trials if trial.name in present]
            if untrained and not by_pairs and (note := _comparison(checked, folder, present).note):
                _say(f"Warning: {note}", driver)
            _train(untrained, outcomes, folder, driver)
            rows = {one.name: _row(one, point, outcomes[one.name]) for one, point in zip(trials, points, strict=True)}
            finished = [trial for trial in trials if rows[trial.name].eval_loss is not None]
            comparison = PairComparison(dict.fromkeys(rows, 1)) if by_pairs else _comparison(finished, folder, present)
            rows |= _scored(finished, rows, comparison, driver)
            report = driver.on_main_rank(lambda: _write_report(path, names))
    return Ranking.of(list(rows.values()), comparison.metric, comparison.note, report)


def _check(
    trials: Sequence[Trial], folder: SweepFolder, driver: Driver
) -> tuple[dict[str, Outcome[Result]], dict[str, Validation]]:
    """Gives the outcomes of those that need no training, and what the trials would be scored on now.

    One that has diverged would only do so again.
    """
    known: dict[str, Outcome[Result]] = {
        trial.name: Outcome(error=Diverged(cause))
        for trial in trials
        if (cause := folder.records[trial.name].divergence)
    }
    left = [trial for trial in trials if trial.name not in known]
    _say(f"Checking {len(left)} trial{'s' * (len(left) != 1)}", driver)
    # The first one has all cores to itself, for the data that the others then find in the cache.
    outcomes = driver.each(check_trial, left[:1]) + driver.each(check_trial, left[1:])
    if driver.is_stopped:
        raise KeyboardInterrupt
    present = {}
    for trial, checked in zip(left, filter(None, (outcome.value for outcome in outcomes)), strict=True):
        record, present[trial.name] = folder.records[trial.name], checked.validation
        if checked.result:
            known[trial.name] = Outcome(checked.result)
        if not (checked.result and record.validation):  # else its loss is of the text as it was then
            record.validation = checked.validation
    driver.on_main_rank(folder.save)
    return known, present


def _train(trials: Sequence[Trial], outcomes: dict[str, Outcome[Result]], folder: SweepFolder, driver: Driver) -> None:
    total = len(outcomes) + len(trials)

    def note(trial: Trial, outcome: Outcome[Result]) -> None:
        outcomes[trial.name] = outcome
        if isinstance(outcome.error, Diverged):
            folder.records[trial.name].divergence = outcome.error.problem
            driver.on_main_rank(folder.save)
        if outcome.value or outcome.error:
            _say(f"Trial {len(outcomes)} of {total} has ended: {trial.name}", driver)

    driver.each(train_trial, trials, keeps_going=True, on_outcome=note)
    outcomes |= {trial.name: Outcome() for trial in trials if trial.name not in outcomes}


def _row(trial: Trial, point: Point, outcome: Outcome[Result]) -> Row:
    row = Row(output=str(trial.experiment.output), settings=point.settings, state="unfinished")
    if result := outcome.value:
        return replace(row, state="finished", step=result.step, tokens=result.tokens, eval_loss=result.eval_loss)
    if error := outcome.error:
        return replace(row, state="diverged" if isinstance(error, Diverged) else "failed", error=error.problem)
    return row


def _comparison(trials: Sequence[Trial], folder: SweepFolder, present: Mapping[str, Validation]) -> Comparison:
    logged = {trial.name: found for trial in trials if (found := folder.records[trial.name].validation)}
    return Comparison.of(logged, {name: present[name] for name in logged})


def _scored(
    finished: Sequence[Trial], rows: Mapping[str, Row], comparison: Comparison | PairComparison, driver: Driver
) -> dict[str, Row]:
    if comparison.metric == "eval_loss":
        scores = [Outcome(rows[trial.name].eval_loss) for trial in finished]
    else:
        scores = driver.each(comparison.score, finished, keeps_going=True)
    scored, groups = {}, comparison.groups
    for trial, score in zip(finished, scores, strict=True):
        row = replace(rows[trial.name], score=score.value, group=groups[trial.name])
        if score.error:
            row = replace(row, state="failed", error=score.error.problem)
        elif score.value is None:
            row = replace(row, state="unscored")
        scored[trial.name] = row
    return scored


def _write_report(path: Path, names: Sequence[str]) -> str | None:
    if not (begun := [str(path / name) for name in names if (path / name / METRICS).exists()]):
        return None
    write_page(read_report(begun), path / _REPORT)
    return str(path / _REPORT)


def _say(text: str, driver: Driver) -> None:
    if driver.ranks.is_main:
        echo(text)
