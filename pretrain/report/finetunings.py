"""What a report says about fine-tunings: each seed's metrics, with their mean and standard deviation."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.errors import redact
from pretrain.metrics import formatting
from pretrain.metrics.json_values import with_nulls
from pretrain.report import summaries
from pretrain.report.runs import Run, read_run
from pretrain.storage.run_layout import FINETUNING
from pretrain.storage.text import read_text

_SEED = re.compile(r"seed-(\d+)")


@dataclass(frozen=True)
class FineTuning:
    name: str
    location: str
    seeds: dict[int, Run]

    @property
    def keys(self) -> list[str]:
        return summaries.evaluation_keys(list(self.seeds.values()))

    @property
    def settings(self) -> dict[str, Any]:
        return next((run.settings for run in self.seeds.values()), {})

    def results(self) -> dict[int, dict[str, float]]:
        """For each finished seed, the metrics of the step that it exported, which need not be its last."""
        return {
            seed: {_name(key): run.at(key, run.exported_step) for key in self.keys}
            for seed, run in self.seeds.items()
            if run.exported_step is not None
        }

    def statistics(self) -> dict[str, dict[str, float]]:
        """The `mean` and the `std` of the results, as far as there are enough of them."""
        results = list(self.results().values())
        columns = {name: [metrics[name] for metrics in results] for name in map(_name, self.keys)}
        return {
            "mean": {name: float(np.mean(values)) for name, values in columns.items() if values},
            "std": {name: float(np.std(values, ddof=1)) for name, values in columns.items() if values[1:]},
        }


def read_finetuning(folder: Path, name: str) -> FineTuning:
    start = {}
    with suppress(ValueError, LookupError, TypeError):  # a seed's own settings may name only a copy of the model
        start["model.name"] = redact(json.loads(json.loads(read_text(folder / FINETUNING))["settings"]["model.name"]))
    matches = filter(None, (_SEED.fullmatch(path.name) for path in folder.glob("seed-*")))
    runs = {int(match[1]): read_run(str(folder / match[0]), f"seed {match[1]}") for match in matches}
    seeds = {seed: replace(run, settings=run.settings | start) for seed in sorted(runs) if (run := runs[seed])}
    return FineTuning(name, str(folder), seeds)


def seed_table(tuning: FineTuning) -> list[list[str]]:
    """A heading, a row for each seed, and then those of the mean and the standard deviation."""
    names, results, statistics = list(map(_name, tuning.keys)), tuning.results(), tuning.statistics()
    rows = [["seed", "state", "step", *names]]
    for seed, run in tuning.seeds.items():
        step = int(run.exported_step or run.last("step") or 0)
        row = [run.name, "finished" if run.finished else "unfinished", f"{step:,}"]
        rows.append(row + [_number(results.get(seed, {}).get(name)) for name in names])
    if len(results) > 1:
        rows += [[kind, "", "", *(_number(values[name]) for name in names)] for kind, values in statistics.items()]
    return rows


def overview(tunings: Sequence[FineTuning]) -> list[list[str]]:
    """A heading, and a row for each fine-tuning."""
    names = dict.fromkeys(_name(key) for tuning in tunings for key in tuning.keys)
    rows = [["fine-tuning", "objective", "finished seeds", *names]]
    for tuning in tunings:
        means, spreads = tuning.statistics().values()
        row = [tuning.name, summaries.shown(tuning.settings.get("objective.name"))]
        row.append(f"{len(tuning.results())} of {len(tuning.seeds)}")
        for name in names:
            spread = spreads.get(name, math.nan)
            row.append(_number(means.get(name)) + f" ± {spread:.4f}" * math.isfinite(spread))
        rows.append(row)
    return rows


def differences(tunings: Sequence[FineTuning]) -> dict[str, list[Any]]:
    """Between their first seeds. Empty until each has one."""
    firsts = [run for tuning in tunings for run in list(tuning.seeds.values())[:1]]
    return summaries.differences(firsts) if len(firsts) == len(tunings) else {}


def as_json(tuning: FineTuning) -> dict[str, Any]:
    return {
        "name": tuning.name,
        "output": tuning.location,
        "objective": tuning.settings.get("objective.name"),
        "seeds": with_nulls(tuning.results()),
        "unfinished_seeds": [seed for seed, run in tuning.seeds.items() if not run.finished],
    } | with_nulls(tuning.statistics())


def as_text(tuning: FineTuning) -> str:
    (_, *heading), *rows = seed_table(tuning)
    return formatting.table([[tuning.name, *heading], *rows], text_columns=2)


def _name(key: str) -> str:
    return key.removeprefix("eval_")


def _number(value: float | None) -> str:
    return formatting.UNKNOWN if value is None else f"{value:.4f}" if math.isfinite(value) else "not finite"
