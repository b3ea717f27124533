"""What a report says about runs, for the terminal, for JSON and for the page."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrain.config.experiment import DEFAULT_LENGTH
from pretrain.metrics import formatting
from pretrain.metrics.keys import EMBEDDING_METRICS, PAIRS_ACCURACY, SOURCE_LOSS
from pretrain.report.runs import OF_SOURCE, Run, short_names
from pretrain.runs.files import PHASES

_LONGEST_IN_TERMINAL = 48
_DEFINE_THE_LOSS = ("objective.name", "objective.eval_mask_rate", "data.max_length")


def summary(run: Run) -> dict[str, Any]:
    # The losses of earlier phases may be those of another objective, length or text.
    evaluated = run.during(int(run.series["eval_loss"].phases[-1])) if "eval_loss" in run.series else run
    losses, tokens = evaluated.finite("eval_loss"), run.last("tokens")
    return {
        "name": run.name,
        "output": run.location,
        "finished": run.finished,
        "step": int(run.last("step") or 0),
        "tokens": None if tokens is None else int(tokens),
        "seconds": run.last("seconds"),
        "loss": run.last("loss"),
        "eval_loss": run.last("eval_loss"),
        "eval_step": run.last_step_of("eval_loss"),
        "best_eval_loss": float(losses.min()) if len(losses) else None,
        "tokens_per_second": _throughput(run),
    } | {key: run.last(key) for key in evaluation_keys([run])}


def _throughput(run: Run) -> float | None:
    throughputs = run.finite("tokens_per_second")
    return float(np.median(throughputs)) if len(throughputs) else None


def phase_summaries(run: Run) -> list[dict[str, Any]]:
    """With the steps, the tokens and the time that each phase has taken so far. Empty for a run without phases."""
    starts, found = run.phase_starts(), []
    for number, phase in enumerate(run.phases if run.has_phases else ()):
        own, first = run.during(number), starts.get(number, 0)
        ends = np.array([first, own.last("step") or 0])
        steps, tokens, seconds = (np.diff(run.along(axis, ends)).item() for axis in ("steps", "tokens", "seconds"))
        found.append(
            {
                "name": phase.name,
                "first_step": first + 1 if steps else None,
                "steps": round(steps),
                "tokens": round(tokens),
                "seconds": seconds,
                "tokens_per_second": _throughput(own),
                "loss": own.last("loss"),
                "eval_loss": own.last("eval_loss"),
                "source_losses": source_losses(own),
            }
        )
    return found


def source_losses(run: Run) -> dict[str, float | None]:
    """The last validation loss of each source of a mixture, by its path."""
    return {key.removeprefix(OF_SOURCE): run.last(key) for key in run.series if key.startswith(OF_SOURCE)}


def source_names(runs: Sequence[Run]) -> dict[str, str]:
    """For the key of each source's series, the ending of its path that tells it from the others."""
    paths = list(dict.fromkeys(path for run in runs for path in source_losses(run)))
    return {OF_SOURCE + path: name for path, name in zip(paths, short_names(paths), strict=True)}


def unnamed_keys(runs: Sequence[Run]) -> list[str]:
    """The evaluation keys, but for the losses that are shown under the names of their sources."""
    shown_here = {key for run in runs for key in run.series if not (SOURCE_LOSS.fullmatch(key) and _is_mixed(run))}
    return [key for key in evaluation_keys(runs) if key in shown_here]


def _is_mixed(run: Run) -> bool:
    return any(len(phase.sources) > 1 for phase in run.phases)


def evaluation_keys(runs: Sequence[Run]) -> list[str]:
    """The losses first."""
    beginnings = ("eval_", "probe_", PAIRS_ACCURACY, *EMBEDDING_METRICS)
    keys = dict.fromkeys(key for run in runs for key in run.series if key.startswith(beginnings))
    return sorted((key for key in keys if not key.endswith("_seconds")), key=lambda key: not key.endswith("_loss"))


def time_fractions(run: Run) -> dict[str, float]:
    spent = {part: run.total(f"{part}_seconds") for part in PHASES}
    return {part: seconds / sum(spent.values()) for part, seconds in spent.items() if seconds > 0}


def settings_by_key(runs: Sequence[Run]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output")
    return {key: [run.settings.get(key) for run in runs] for key in keys}


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    settings = {key: values for key, values in settings_by_key(runs).items() if len(set(map(shown, values))) > 1}
    return {f"{name}_fingerprint": values for name, values in _other_fingerprints(runs).items()} | settings


def _other_fingerprints(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    names = dict.fromkeys(name for run in runs for name in run.fingerprints)
    rows = {name: [run.fingerprints.get(name) for run in runs] for name in names}
    return {name: values for name, values in rows.items() if len(set(values) - {None}) > 1}


def caution(runs: Sequence[Run]) -> str:
    """What the losses depend on besides the model, if that differs."""
    names = [name.replace("_", " ") for name in _other_fingerprints(runs)]
    names += [key for key in _DEFINE_THE_LOSS if len({_last_setting(run, key) for run in runs}) > 1]
    return f"These runs differ in their {', '.join(names)}, so their losses do not all compare." if names else ""


def _last_setting(run: Run, key: str) -> Any:
    """In the phase that the run has reached. A run with phases stores its settings without their defaults."""
    value = run.phases[max(run.phase_starts(), default=0)].settings.get(key, run.settings.get(key))
    return DEFAULT_LENGTH if value is None and key == "data.max_length" and run.has_phases else value


def shown(setting: Any) -> str:
    if isinstance(setting, float) and setting.is_integer():
        setting = int(setting)
    return formatting.UNKNOWN if setting is None else setting if isinstance(setting, str) else json.dumps(setting)


def overview(runs: Sequence[Run]) -> list[list[str]]:
    """A heading, and a row for each run."""
    keys = ["loss", *(key for key in unnamed_keys(runs) if key.endswith("_loss") or key == PAIRS_ACCURACY)]
    rows = [["run", "state", "step", "tokens", "time", "tokens/s", *keys]]
    for run, totals in zip(runs, map(summary, runs), strict=True):
        state = "finished" if run.finished else "unfinished"
        row = [run.name, state, f"{totals['step']:,}", formatting.count(totals["tokens"])]
        row += [formatting.duration(totals["seconds"]), formatting.count(totals["tokens_per_second"])]
        rows.append(row + [_last_value(run, key) for key in keys])
    return rows


def phase_table(runs: Sequence[Run]) -> list[list[str]]:
    """A heading, and a row for each phase of the runs that have any."""
    rows = [["run", "phase", "steps", "tokens", "time", "tokens/s", "loss", "eval_loss"]]
    for run in runs:
        for number, totals in enumerate(phase_summaries(run)):
            row, first = [run.name, str(totals["name"])], totals["first_step"]
            if not first:
                rows.append(row + [formatting.UNKNOWN] * (len(rows[0]) - len(row)))
                continue
            row += [f"{first:,} to {first + totals['steps'] - 1:,}", formatting.count(totals["tokens"])]
            row += [formatting.duration(totals["seconds"]), formatting.count(totals["tokens_per_second"])]
            rows.append(row + [_last_value(run.during(number), key) for key in ("loss", "eval_loss")])
    return rows


def source_table(runs: Sequence[Run]) -> list[list[str]]:
    """A heading, and a row for each source of a mixture."""
    rows = [[name, *(_last_value(run, key) for run in runs)] for key, name in source_names(runs).items()]
    return [["eval_loss by source", *(run.name for run in runs)], *rows]


def _last_value(run: Run, key: str) -> str:
    value, step = run.last(key), run.last_step_of(key)
    if step is None:
        return formatting.UNKNOWN
    is_stale = key != "loss" and step < (run.last("step") or 0)
    return ("not finite" if value is None else f"{value:.4f}") + f" at step {step:,}" * is_stale


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    def details(run: Run) -> dict[str, Any]:
        parts = {"phases": phase_summaries(run), "source_losses": source_losses(run)}
        return parts | {"time_shares": time_fractions(run), "starts": run.starts}

    return {
        "runs": [summary(run) | details(run) for run in runs],
        "differences": {key: list(map(plain, values)) for key, values in differences(runs).items()},
    }


def as_text(runs: Sequence[Run]) -> str:
    def cut(text: str) -> str:
        return text if len(text) <= _LONGEST_IN_TERMINAL else f"{text[:20]}...{text[23 - _LONGEST_IN_TERMINAL :]}"

    text = formatting.table(overview(runs), text_columns=2)
    text += f"\n\n{note}" if (note := caution(runs)) else ""
    for rows, text_columns in ((phase_table(runs), 2), (source_table(runs), 1)):
        text += "\n\n" + formatting.table(rows, text_columns) if rows[1:] else ""
    if rows := [[key, *(cut(shown(value)) for value in values)] for key, values in differences(runs).items()]:
        heading = ["setting", *(run.name for run in runs)]
        text += "\n\n" + formatting.table([heading, *rows], text_columns=len(heading))
    return text
