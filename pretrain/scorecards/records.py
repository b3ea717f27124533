"""The scores of one model's trials on one task, and the weights of those trials.

The folder's name is a digest of all that decides the scores, so those of other data, settings or weights are never
found. Models and tasks that would compute the same share it.
"""

import math
from collections.abc import Container
from pathlib import Path

from pretrain.checkpoints.locating import CHECKPOINTS
from pretrain.checkpoints.run_marker import RunMarker
from pretrain.errors import UserError, refuse_newer
from pretrain.metrics.json_values import with_nulls
from pretrain.storage.atomic import discard, remove_unfinished, write_json, writing
from pretrain.storage.run_layout import MODEL
from pretrain.storage.text import read_json

FORMAT = 1
SCORES = "scores.json"

Metrics = dict[str, float]

_REMOVE_IT = "Remove its folder, and those trials run again."


class Records:
    """Only the main rank reads and writes them."""

    def __init__(self, folder: Path, model: str = "", task: str = "") -> None:
        self.folder, self.model, self.task = folder, model, task
        self.scores: dict[str, Metrics | None] = {}
        """By the name of a trial. None if it has diverged."""
        if (file := folder / SCORES).exists():
            stored = read_json(file, _REMOVE_IT)
            try:
                refuse_newer(file, stored["format"], FORMAT)
                self.model, self.task = model or stored["model"], task or stored["task"]
                self.scores = {name: _with_nans(own) for name, own in stored["scores"].items()}
            except (LookupError, TypeError, AttributeError):
                raise UserError(f"{file} is damaged.", _REMOVE_IT) from None

    def add(self, name: str, metrics: Metrics | None) -> None:
        """A trial that is repeated for its weights keeps its scores, on which a choice has been based."""
        self.scores[name] = metrics and (self.scores.get(name) or metrics)
        scores = with_nulls(self.scores)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / SCORES, {"format": FORMAT, "model": self.model, "task": self.task, "scores": scores})

    def has_weights(self, name: str) -> bool:
        return self._has_finished(name) and (self.folder / name / MODEL).is_dir()

    def make_way(self, name: str) -> None:
        """For training: a finished run whose weights are gone has to start again."""
        if self._has_finished(name) and not self.has_weights(name):
            self.remove(name)

    def prune(self, wanted: Container[str], busy: Container[Path]) -> None:
        """A run whose scores are recorded keeps its logs, and only a `wanted` one keeps its model."""
        remove_unfinished(self.folder)
        for name in (name for name in self.scores if self.folder / name not in busy):
            if self._has_finished(name):
                remove_unfinished(self.folder / name)
                self.remove(f"{name}/{CHECKPOINTS}")
            if name not in wanted:
                self.remove(f"{name}/{MODEL}" if self._has_finished(name) else name)

    def remove(self, name: str) -> None:
        if (path := self.folder / name).exists():
            with writing(path):
                discard(path)

    def _has_finished(self, name: str) -> bool:
        marker = RunMarker.of(self.folder / name)
        return bool(marker and marker.finished)


def _with_nans(metrics: dict | None) -> Metrics | None:
    return metrics and {name: math.nan if v is None else v for name, v in metrics.items()}
