"""The report as one HTML page, without scripts, that loads nothing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from pretrain.errors import UserError
from pretrain.metrics import formatting
from pretrain.report import charts, finetunings, summaries
from pretrain.report.charts import Chart, chart, checkpoint_chart
from pretrain.report.finetunings import FineTuning
from pretrain.report.reading import Report
from pretrain.report.runs import Axis, Run, short_names
from pretrain.report.scorecards import Scorecard
from pretrain.runs.files import PHASES
from pretrain.storage.atomic import write_text, writing
from pretrain.storage.text import printable

_SIGNATURE = b'<meta name="generator" content="pretrain">'
_AXES: tuple[Axis, ...] = ("steps", "tokens", "seconds")


def write_page(report: Report, file: Path) -> None:
    with writing(file):
        if file.is_dir() or (file.exists() and _SIGNATURE not in (file.read_bytes() or _SIGNATURE)):
            raise UserError(f"{file} exists, and is not a report.", "Name another file with --output.")
        file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, _render(report))


def _render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pretrain.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["shown"] = summaries.shown
    environment.globals["frame"] = charts
    kinds = {"run": len(report.runs), "fine-tuning": len(report.finetunings), "scorecard": len(report.scorecards)}
    seeds = [tuning.seeds for tuning in report.finetunings]
    names = [one.name for group in (report.scorecards, report.finetunings, report.runs) for one in group]
    counts = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in kinds.items() if count]
    return environment.get_template("page.html").render(
        names=names,
        curves=max(map(len, [report.runs, *seeds, *(card.checkpoints() for card in report.scorecards)])),
        heading=names[0] if len(names) == 1 else ", ".join(counts),
        scorecards=[(card, short_names(list(card.checkpoints())), _score_charts(card)) for card in report.scorecards],
        tunings=[(one, finetunings.seed_table(one), _seed_charts(one)) for one in report.finetunings],
        tuning_overview=finetunings.overview(report.finetunings),
        tuning_differences=finetunings.differences(report.finetunings),
        **_about_runs(report.runs),
    )


def _score_charts(card: Scorecard) -> list[Chart]:
    runs = list(card.checkpoints().values())
    return list(filter(None, (checkpoint_chart(runs, task, f"{task}, {name}") for task, name in card.metrics.items())))


def _seed_charts(tuning: FineTuning) -> list[Chart]:
    """A metric that was evaluated only once is in the table, and has no curve."""
    seeds = list(tuning.seeds.values())
    repeated = [key for key in tuning.keys if any(len(run.finite(key)) > 1 for run in seeds)]
    return list(filter(None, (chart(seeds, key, key, "steps") for key in ("loss", "grad_norm", *repeated))))


def _about_runs(runs: Sequence[Run]) -> dict[str, Any]:
    differences = summaries.differences(runs)
    by_key = summaries.settings_by_key(runs).items()
    return {
        "runs": runs,
        "overview": summaries.overview(runs),
        "caution": summaries.caution(runs),
        "phase_table": summaries.phase_table(runs),
        "phases": [(number, phase) for number, run in enumerate(runs) if run.has_phases for phase in run.phases],
        "source_table": summaries.source_table(runs),
        "sections": {title: list(filter(None, drawn)) for title, drawn in _sections(runs).items()},
        "step_parts": PHASES,
        "time_fractions": [summaries.time_fractions(run) for run in runs],
        "differences": differences,
        "common": {key: values[0] for key, values in by_key if key not in differences and values[0] is not None},
        "starts": [(number, _start_row(start)) for number, run in enumerate(runs) for start in run.starts],
    }


def _sections(runs: Sequence[Run]) -> dict[str, list[Chart | None]]:
    others = [chart(runs, key, key, "steps") for key in summaries.unnamed_keys(runs) if key != "eval_loss"]
    sources = summaries.source_names(runs)
    return {
        "Training loss": [chart(runs, "loss", "loss", axis) for axis in _AXES],
        "Validation": [chart(runs, "eval_loss", "eval_loss", axis) for axis in _AXES] + others,
        "Validation loss of each source": [chart(runs, key, name, "steps") for key, name in sources.items()],
        "Optimizer and throughput": [
            chart(runs, "lr", "learning rate", "steps", from_zero=True),
            chart(runs, "grad_norm", "gradient norm", "steps"),
            chart(runs, "tokens_per_second", "throughput, tokens/s", "steps", from_zero=True),
        ],
    }


def _start_row(start: dict[str, Any]) -> list[str]:
    hardware = [
        f"{kind['ranks']} × {kind['device']}, {formatting.size(kind['memory_bytes'])}"
        for kind in start.get("hardware", ())
    ]
    commits = [
        f"{folder.replace('_', ' ')} {commit[:10]}{' with changes' * commit.endswith('-dirty')}"
        for folder, commit in start.get("git", {}).items()
        if commit
    ]
    return [
        f"{datetime.fromtimestamp(start['time'], UTC):%Y-%m-%d %H:%M} UTC",
        f"{start['step']:,}",
        "; ".join(hardware),
        ", ".join(f"{name} {version}" for name, version in start.get("versions", {}).items() if version),
        "; ".join(commits) or formatting.UNKNOWN,
    ]
