"""Reading what runs have written so far."""

import array
import bisect
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from pretrain.checkpoints.run_marker import RunMarker
from pretrain.errors import UserError, redact
from pretrain.metrics.keys import SOURCE_LOSS
from pretrain.runs.files import CONFIG, ENGINE, MARKER, METRICS, STARTS, parse_settings, parse_starts
from pretrain.runs.listed_phases import ListedPhase, listed_phases
from pretrain.storage.remote import is_url
from pretrain.storage.remote_folder import RemoteFolder

Axis = Literal["steps", "tokens", "seconds"]

OF_SOURCE = "source "
"""With a source's path, the key of its validation loss. Its number may differ between phases and between runs."""


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray
    """NaN where the metric was not finite."""
    phases: np.ndarray
    """The index in `Run.phases` of each."""


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    location: str
    exported_step: int | None
    """The step whose weights `model/` has, once the run has finished."""
    settings: dict[str, Any]
    starts: list[dict[str, Any]]
    fingerprints: dict[str, str]
    """Of the vocabulary and the data, as far as the run recorded them."""
    series: dict[str, Series]
    """By their keys in metrics.jsonl. `seconds` is the time spent training, without the pauses between starts."""
    phases: list[ListedPhase]

    @property
    def finished(self) -> bool:
        return self.exported_step is not None

    @property
    def has_phases(self) -> bool:
        return self.phases[0].name is not None

    def during(self, phase: int) -> "Run":
        """With only the lines of one phase."""
        kept = {key: (one, rows) for key, one in self.series.items() if (rows := one.phases == phase).any()}
        series = {key: Series(one.steps[rows], one.values[rows], one.phases[rows]) for key, (one, rows) in kept.items()}
        return replace(self, series=series)

    def phase_starts(self) -> dict[int, int]:
        """For each phase that has logged a line, the steps before it."""
        lines = self.series.get("step")
        if not lines:
            return {}
        numbers, firsts = np.unique(lines.phases, return_index=True)
        return {int(n): int(lines.steps[first - 1]) if first else 0 for n, first in zip(numbers, firsts, strict=True)}

    def last(self, key: str) -> float | None:
        value = float(self.series[key].values[-1]) if key in self.series else math.nan
        return None if math.isnan(value) else value

    def at(self, key: str, step: int) -> float:
        values = self.series[key].values[self.series[key].steps == step] if key in self.series else np.empty(0)
        return float(values[-1]) if len(values) else math.nan

    def last_step_of(self, key: str) -> int | None:
        return int(self.series[key].steps[-1]) if key in self.series else None

    def total(self, key: str) -> float:
        """The sum over all steps of a metric that each line gives as the mean since the line before."""
        if key not in self.series:
            return 0.0
        means, first_step = self.series[key], self.starts[0]["step"] if self.starts else 0
        return float(np.nansum(means.values * np.diff(means.steps, prepend=first_step).clip(min=1)))

    def finite(self, key: str) -> np.ndarray:
        values = self.series[key].values if key in self.series else np.empty(0)
        return values[~np.isnan(values)]

    def along(self, axis: Axis, steps: np.ndarray) -> np.ndarray:
        """The run's position on the axis at these steps. It is interpolated, since an evaluation's line lacks it."""
        if axis == "steps":
            return steps
        known = self.series.get(axis, Series(*np.empty((3, 0))))
        return np.interp(steps, np.append(0, known.steps), np.append(0, known.values))


def short_names(folders: Sequence[str]) -> list[str]:
    """The shortest ending of each path that distinguishes it from the others."""
    paths = [redact(folder).rstrip("/").split("/") for folder in folders]

    def shortest(parts: list[str]) -> str:
        unique = (n for n in range(1, len(parts)) if sum(other[-n:] == parts[-n:] for other in paths) == 1)
        return "/".join(parts[-next(unique, len(parts)) :])

    return list(map(shortest, paths))


def read_run(folder: str, name: str) -> Run | None:
    """None if the folder is no run's."""

    def content(file: str) -> bytes:
        with _open(folder, file) as opened:
            return opened.read()

    starts = parse_starts(stored, f"{folder}/{STARTS}")["starts"] if (stored := content(STARTS)) else []
    config = content(CONFIG)
    phases = listed_phases(config, f"{folder}/{CONFIG}")
    with _open(folder, METRICS) as lines:
        series = _series(_with_seconds(_parsed(lines), sorted(start["time"] for start in starts)), phases)
    marker = RunMarker.parse(content(MARKER), folder)
    if not series and not marker:
        return None
    settings = parse_settings(config, f"{folder}/{CONFIG}")
    settings["phases"] = ", ".join(str(phase.name) for phase in phases if phase.name) or None
    settings |= {f"phases.{phase.name}.{key}": value for phase in phases for key, value in phase.settings.items()}
    with suppress(ValueError, LookupError, TypeError):  # one JSON's name can stand for different contents
        settings["engine"] = str(json.loads(content(ENGINE))["_summary"])
    return Run(
        name=name,
        location=redact(folder),
        exported_step=marker.exported_step if marker else None,
        settings=settings,
        starts=starts,
        fingerprints=_fingerprints(starts, marker),
        series=series,
        phases=phases,
    )


def _fingerprints(starts: list[dict[str, Any]], marker: RunMarker | None) -> dict[str, str]:
    if starts and "fingerprints" in starts[-1]:
        return starts[-1]["fingerprints"]
    keys = {"vocabulary": "tokenizer.fingerprint", "training_data": "data.fingerprint"}
    return {name: marker.finished.recorded(key) for name, key in keys.items()} if marker and marker.finished else {}


def _open(folder: str, file: str) -> BinaryIO:
    """A missing file is read as empty."""
    if is_url(folder):
        return io.BytesIO(RemoteFolder(folder).read(file) or b"")
    try:
        return Path(folder, file).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return io.BytesIO()
    except OSError as error:
        raise UserError(f"Cannot read {folder}/{file}: {error.strerror}.", "Check its permissions.") from None


def _parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for text in lines:
        with suppress(ValueError):  # the last line may be incomplete, after a kill or while the job runs
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def _with_seconds(lines: Iterable[dict[str, Any]], start_times: list[float]) -> Iterator[dict[str, Any]]:
    seconds, before = 0.0, -math.inf
    for line in lines:
        if "loss" in line and isinstance(now := line.get("time"), int | float):
            started = bisect.bisect(start_times, now)
            since = max(before, start_times[started - 1] if started else -math.inf)
            seconds += max(0.0, now - since) if since > -math.inf else 0.0
            line["seconds"], before = seconds, now
        yield line


def _series(lines: Iterable[dict[str, Any]], phases: Sequence[ListedPhase]) -> dict[str, Series]:
    points: dict[str, array.array] = defaultdict(lambda: array.array("d"))
    numbers = {str(phase.name): number for number, phase in enumerate(phases)}
    for line in lines:
        # A run that got phases after it had finished has none in its earlier lines.
        step, phase = line["step"], numbers.get(str(line.get("phase")), 0)
        by_name = _source_losses(line, phases[phase].sources) if "eval_loss" in line else {}
        for key, value in (line | by_name).items():
            if value is None or isinstance(value, int | float):
                points[key].extend((step, value if value is not None and math.isfinite(value) else math.nan, phase))
    return {key: Series(*np.frombuffer(flat).reshape(-1, 3).T) for key, flat in points.items()}


def _source_losses(line: dict[str, Any], sources: Sequence[str]) -> dict[str, Any]:
    keys = {int(match[1]): match[0] for match in map(SOURCE_LOSS.fullmatch, line) if match}
    return {OF_SOURCE + redact(source): line[keys[number]] for number, source in enumerate(sources) if number in keys}
