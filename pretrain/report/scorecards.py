"""What a report says about scorecards: models by tasks, each beside its own shape with random weights."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.errors import UserError, redact, refuse_newer
from pretrain.metrics import formatting
from pretrain.report.runs import short_names
from pretrain.storage.run_layout import SCORECARD
from pretrain.storage.text import printable, read_json

SCORECARD_FORMAT = 1

_RANDOM = "random weights"


@dataclass(frozen=True)
class Cell:
    """One model's result on one task. Scores are in percent, and NaN where there is none."""

    state: str
    error: str
    mean: float
    std: float
    gain: float
    seeds: dict[str, float]
    lr: float | None
    lr_search: dict[float, float]
    lr_at_edge: bool

    @staticmethod
    def shown(score: float, sign: str = "") -> str:
        return f"{score:{sign}.1f}" if math.isfinite(score) else formatting.UNKNOWN

    @property
    def score_text(self) -> str:
        if self.state != "finished":
            return self.state
        return self.shown(self.mean) + f" ± {self.shown(self.std)}" * math.isfinite(self.std)

    @property
    def gain_text(self) -> str:
        return self.shown(self.gain, "+") if math.isfinite(self.gain) else ""


@dataclass(frozen=True)
class Model:
    name: str
    cells: dict[str, Cell]
    """By task."""
    random: dict[str, Cell]
    step: int | None
    """If it is one of a run's checkpoints."""

    @property
    def run(self) -> str:
        """Of a checkpoint, whose name ends in checkpoints/step-N."""
        return self.name.rsplit("/", 2)[0]


@dataclass(frozen=True)
class Row:
    name: str
    cells: dict[str, Cell]
    baseline_of: str | None = None
    """In a row of random weights, the first of the models that have this shape."""

    @property
    def full_name(self) -> str:
        return f"{self.baseline_of} with {_RANDOM}" if self.baseline_of else self.name


@dataclass(frozen=True)
class Scorecard:
    name: str
    location: str
    split: str
    metrics: dict[str, str]
    """By task."""
    models: list[Model]
    stored: Mapping[str, Any]

    def rows(self) -> Iterator[Row]:
        """Neighbours with the same baseline, such as a run's checkpoints, share one row of random weights."""
        paths = [one.name if one.step is None else f"{one.run}, step {one.step:,}" for one in self.models]
        named = zip(short_names(paths), self.models, strict=True)
        for _, group in itertools.groupby(named, key=lambda pair: repr(pair[1].random)):  # NaN would differ from NaN
            neighbours = list(group)
            yield from (Row(name, model.cells) for name, model in neighbours)
            if baseline := neighbours[0][1].random:
                yield Row(_RANDOM, baseline, baseline_of=neighbours[0][0])

    def is_best(self, task: str, cell: Cell) -> bool:
        """Among several models."""
        means = [model.cells[task].mean for model in self.models if math.isfinite(model.cells[task].mean)]
        return len(means) > 1 and cell.mean == max(means)

    def checkpoints(self) -> dict[str, list[Model]]:
        """By run, for those of which several were scored."""
        runs: dict[str, list[Model]] = {}
        for model in sorted((one for one in self.models if one.step is not None), key=lambda one: one.step or 0):
            runs.setdefault(model.run, []).append(model)
        return {run: models for run, models in runs.items() if len(models) > 1}

    def legend(self) -> str:
        text = f"Scores on the {self.split} data, in percent: the mean ± the standard deviation over the seeds."
        has_gains = any(cell.gain_text for model in self.models for cell in model.cells.values())
        return text + f" The gain over {_RANDOM} is in brackets." * has_gains

    def notes(self) -> Iterator[str]:
        for row in self.rows():
            for task, cell in row.cells.items():
                if cell.state == "failed":
                    yield f"{row.full_name} failed on {task}: {cell.error}"
            if edges := [f"{task} ({cell.lr:g})" for task, cell in row.cells.items() if cell.lr_at_edge and cell.lr]:
                yield f"{row.full_name}: the best learning rate is the lowest or highest tried on {', '.join(edges)}."


def read_scorecard(folder: Path, name: str) -> Scorecard:
    file, remedy = folder / SCORECARD, "Repeat the `pretrain scorecard` command that wrote it."
    stored = read_json(file, remedy)
    try:
        refuse_newer(file, stored["format"], SCORECARD_FORMAT)
        return _parse(stored, name, str(folder))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged.", remedy) from None


def scorecard_table(stored: Mapping[str, Any]) -> str:
    """The contents of scorecard.json, for a terminal."""
    return as_text(_parse(stored, "model", ""))


def as_json(card: Scorecard) -> dict[str, Any]:
    return {"name": card.name, "output": card.location, **card.stored}


def as_text(card: Scorecard) -> str:
    rows = [[card.name, *card.metrics], ["", *card.metrics.values()]]
    for row in card.rows():
        cells = (row.cells.get(task) for task in card.metrics)
        texts = [one.score_text + f" ({one.gain_text})" * bool(one.gain_text) if one else "" for one in cells]
        rows.append(["  " * bool(row.baseline_of) + row.name, *texts])
    return "\n".join([formatting.table(rows), "", *map(printable, [card.legend(), *card.notes()])])


def _parse(stored: Mapping[str, Any], name: str, location: str) -> Scorecard:
    metrics = {task: str(about["metric"]) for task, about in stored["tasks"].items()}
    models = []
    for model, results in stored["models"].items():
        cells = {task: _cell(results[task]) for task in metrics}
        random = {task: _cell(one) for task in metrics if (one := results[task].get("random"))}
        step = stored.get("steps", {}).get(model)
        models.append(Model(redact(model), cells, random, None if step is None else int(step)))
    return Scorecard(name, location, str(stored["split"]), metrics, models, stored)


def _cell(stored: Mapping[str, Any]) -> Cell:
    def score(value: float | None) -> float:
        return math.nan if value is None else float(value) * 100

    return Cell(
        state=str(stored["state"]),
        error=" ".join(str(stored.get("error") or "").split()),
        mean=score(stored["mean"]),
        std=score(stored["std"]),
        gain=score(stored.get("gain")),
        seeds={str(seed): score(value) for seed, value in stored["seeds"].items()},
        lr=None if stored["lr"] is None else float(stored["lr"]),
        lr_search=dict(sorted((float(lr), score(value)) for lr, value in stored["lr_search"].items())),
        lr_at_edge=bool(stored["lr_at_edge"]),
    )
