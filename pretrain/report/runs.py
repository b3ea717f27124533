"""Reading what runs have written so far."""

import array
import bisect
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from pretrain.errors import UserError, redact
from pretrain.runs.files import CONFIG, ENGINE, MARKER, METRICS, STARTS, parse_settings, parse_starts
from pretrain.storage.mirror import RemoteFolder
from pretrain.storage.remote import is_url

Axis = Literal["steps", "tokens", "seconds"]


@dataclass(frozen=True)
class Series:
    steps: np.ndarray
    values: np.ndarray
    """NaN where the figure was not finite."""


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    location: str
    finished: bool
    settings: dict[str, Any]
    starts: list[dict[str, Any]]
    series: dict[str, Series]
    """By their keys in metrics.jsonl. `seconds` is the time spent training, without the pauses between starts."""

    def last(self, key: str) -> float | None:
        value = float(self.series[key].values[-1]) if key in self.series else math.nan
        return None if math.isnan(value) else value

    def last_step_of(self, key: str) -> int | None:
        return int(self.series[key].steps[-1]) if key in self.series else None

    def total(self, key: str) -> float:
        """Of a figure that each line gives as the mean for a step since the line before."""
        if key not in self.series:
            return 0.0
        means, first_step = self.series[key], self.starts[0]["step"] if self.starts else 0
        return float(np.nansum(means.values * np.diff(means.steps, prepend=first_step).clip(min=1)))

    def finite(self, key: str) -> np.ndarray:
        values = self.series[key].values if key in self.series else np.empty(0)
        return values[~np.isnan(values)]

    def along(self, axis: Axis, steps: np.ndarray) -> np.ndarray:
        """Where the run stood at these steps. An evaluation's line does not say."""
        if axis == "steps":
            return steps
        known = self.series.get(axis, Series(np.empty(0), np.empty(0)))
        return np.interp(steps, np.append(0, known.steps), np.append(0, known.values))


def read_runs(locations: Sequence[str]) -> tuple[list[Run], list[str]]:
    """Also gives the files and folders that are no runs, which `runs/*` may well match."""
    places = list(dict.fromkeys(one if is_url(one) else str(Path(one).expanduser().resolve()) for one in locations))
    found = {place: _read(place, name) for place, name in zip(places, _short_names(places), strict=True)}
    runs, others = list(filter(None, found.values())), [place for place, run in found.items() if not run]
    for place in others:
        if not runs or not os.path.exists(place):  # noqa: PTH110  it takes any text
            inner = [] if is_url(place) else sorted(Path(place).glob(f"*/{METRICS}"))
            raise UserError(
                f"{place} is not a run's folder: it has no {METRICS} with figures.",
                f"Name the runs in it, such as {inner[0].parent}." if inner else "Name the `output` of an experiment.",
            )
    return runs, others


def _short_names(places: Sequence[str]) -> list[str]:
    """As few of each path's last parts as tell it from the others."""
    paths = [redact(place).rstrip("/").split("/") for place in places]

    def shortest(own: list[str]) -> str:
        apart = (n for n in range(1, len(own)) if sum(other[-n:] == own[-n:] for other in paths) == 1)
        return "/".join(own[-next(apart, len(own)) :])

    return list(map(shortest, paths))


def _read(place: str, name: str) -> Run | None:
    def whole(file: str) -> bytes:
        with _open(place, file) as opened:
            return opened.read()

    def entry(file: str, key: str) -> Any:
        with suppress(ValueError, LookupError, TypeError):
            return json.loads(whole(file))[key]
        return None

    starts = parse_starts(stored, f"{place}/{STARTS}")["starts"] if (stored := whole(STARTS)) else []
    with _open(place, METRICS) as lines:
        series = _series(_with_seconds(_parsed(lines), sorted(start["time"] for start in starts)))
    if not series and entry(MARKER, "program") != "pretrain":
        return None
    settings = parse_settings(whole(CONFIG), f"{place}/{CONFIG}")
    if engine := entry(ENGINE, "_summary"):  # one JSON's name can stand for different contents
        settings["engine"] = str(engine)
    finished = bool(entry(MARKER, "finished"))
    return Run(name=name, location=redact(place), finished=finished, settings=settings, starts=starts, series=series)


def _open(place: str, file: str) -> BinaryIO:
    """A missing file is an empty one."""
    if is_url(place):
        return io.BytesIO(RemoteFolder(place).read(file) or b"")
    try:
        return Path(place, file).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return io.BytesIO()
    except OSError as error:
        raise UserError(f"Cannot read {place}/{file}: {error.strerror}.", "Check its permissions.") from None


def _parsed(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for text in lines:
        with suppress(ValueError):  # a kill tears the last line, and a running job may be half through one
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


def _series(lines: Iterable[dict[str, Any]]) -> dict[str, Series]:
    pairs: dict[str, array.array] = defaultdict(lambda: array.array("d"))
    for line in lines:
        step = line["step"]
        for key, value in line.items():
            if value is None or isinstance(value, int | float):
                pairs[key].extend((step, value if value is not None and math.isfinite(value) else math.nan))
    return {key: Series(*np.frombuffer(flat).reshape(-1, 2).T) for key, flat in pairs.items()}
