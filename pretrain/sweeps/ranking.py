"""A sweep's results in order, for the terminal and for JSON."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from pretrain.errors import redact
from pretrain.metrics import formatting
from pretrain.metrics.keys import PAIRS_ACCURACY
from pretrain.sweeps.grid import shown

State = Literal["finished", "diverged", "failed", "unfinished", "unscored"]


@dataclass(frozen=True, kw_only=True)
class Row:
    output: str
    settings: dict[str, Any]
    state: State
    error: str | None = None
    step: int | None = None
    tokens: int | None = None
    eval_loss: float | None = None
    score: float | None = None
    """The value of the metric that ranks the trials. The lowest loss is the best, or the highest accuracy."""
    group: int | None = None
    """From 1. Only scores within a group compare."""
    rank: int | None = None
    """From 1, within its group."""


@dataclass(frozen=True, kw_only=True)
class Mean:
    """Over the trials that differ only in their seed."""

    settings: dict[str, Any]
    group: int
    mean: float
    std: float | None
    seeds: int
    """Those that have a score."""


@dataclass(frozen=True, kw_only=True)
class Ranking:
    rows: list[Row]
    metric: str
    note: str
    report: str | None

    @classmethod
    def of(cls, rows: Sequence[Row], metric: str, note: str, report: str | None) -> "Ranking":
        scored = [row for row in rows if row.score is not None and math.isfinite(row.score)]
        ranked: list[Row] = []
        for row in sorted(scored, key=lambda row: (row.group, _sign(metric) * (row.score or 0))):
            ranked.append(replace(row, rank=1 + sum(other.group == row.group for other in ranked)))
        others = [replace(row, score=None, group=None) for row in rows if row not in scored]
        return cls(rows=ranked + others, metric=metric, note=note, report=report)

    @property
    def best(self) -> Row | None:
        firsts = [row for row in self.rows if row.rank == 1]
        return firsts[0] if len(firsts) == 1 else None

    @property
    def means(self) -> list[Mean]:
        """Settings with which a seed has no score come last, since their mean is of the luckier ones."""
        scores: dict[tuple[int, str], list[float]] = defaultdict(list)
        for row in self.rows:
            if row.group and row.score is not None and "seed" in row.settings:
                others = {key: value for key, value in row.settings.items() if key != "seed"}
                scores[row.group, json.dumps(others)].append(row.score)
        means = [
            Mean(
                settings=json.loads(settings),
                group=group,
                mean=statistics.fmean(values),
                std=statistics.stdev(values) if len(values) > 1 else None,
                seeds=len(values),
            )
            for (group, settings), values in scores.items()
        ]
        return sorted(means, key=lambda one: (one.group, -one.seeds, _sign(self.metric) * one.mean))

    def as_json(self) -> str:
        runs = {"runs": list(map(asdict, self.rows)), "best": self.best and asdict(self.best)}
        about = {"ranked_by": self.metric, "note": self.note or None, "report": self.report}
        return redact(json.dumps(runs | {"means": list(map(asdict, self.means))} | about))

    def as_text(self) -> str:
        parts = [self._table_of_trials(), self._table_of_means() if self.means else "", self.note]
        errors = [f"{row.output}: {row.error.splitlines()[0]}" for row in self.rows if row.error]
        is_open = any(row.state not in ("finished", "diverged") for row in self.rows)
        ending = ["The same command runs the trials that are not done."] * is_open
        ending += [f"The best run{' so far' * is_open} is {self.best.output}"] if self.best else []
        ending += [f"The report is {self.report}"] if self.report else []
        return "\n\n".join(filter(None, [*parts, "\n".join(errors), "\n".join(ending)]))

    def _table_of_trials(self) -> str:
        keys, is_scored_again = list(self.rows[0].settings), self.metric != "eval_loss"
        table = [[*self._group("group"), "rank", *keys, "state", "step", "tokens", "eval_loss"]]
        table[0] += [self.metric] * is_scored_again
        for row in self.rows:
            cells = [*self._group(_cell(row.group)), _cell(row.rank), *map(shown, row.settings.values()), row.state]
            cells += [_cell(row.step), formatting.count(row.tokens), _cell(row.eval_loss)]
            table.append(cells + [_cell(row.score)] * is_scored_again)
        return formatting.table(table, text_columns=table[0].index("state") + 1)

    def _table_of_means(self) -> str:
        heading = [*self._group("group"), *self.means[0].settings]
        table = [[*heading, "seeds", f"mean {self.metric}", "std"]]
        for one in self.means:
            cells = [*self._group(_cell(one.group)), *map(shown, one.settings.values())]
            table.append(cells + [_cell(value) for value in (one.seeds, one.mean, one.std)])
        return formatting.table(table, text_columns=len(heading))

    def _group(self, cell: str) -> list[str]:
        return [cell] * any((row.group or 0) > 1 for row in self.rows)


def _sign(metric: str) -> int:
    return -1 if metric == PAIRS_ACCURACY else 1


def _cell(value: float | None) -> str:
    return formatting.UNKNOWN if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
