"""Reading the folders that a report is about: runs, fine-tunings and scorecards."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pretrain.errors import UserError
from pretrain.report.finetunings import FineTuning, read_finetuning
from pretrain.report.runs import Run, read_run, short_names
from pretrain.report.scorecards import Scorecard, read_scorecard
from pretrain.runs.files import METRICS
from pretrain.storage.remote import is_url
from pretrain.storage.run_layout import FINETUNING, SCORECARD


@dataclass(frozen=True)
class Report:
    runs: list[Run] = field(default_factory=list)
    finetunings: list[FineTuning] = field(default_factory=list)
    scorecards: list[Scorecard] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Other files and folders, which `runs/*` may well match."""


def read_report(names: Sequence[str]) -> Report:
    folders = list(dict.fromkeys(one if is_url(one) else str(Path(one).expanduser().resolve()) for one in names))
    report = Report()
    for folder, name in zip(folders, short_names(folders), strict=True):
        if _exists(folder, SCORECARD):
            report.scorecards.append(read_scorecard(Path(folder), name))
        elif _exists(folder, FINETUNING):
            report.finetunings.append(read_finetuning(Path(folder), name))
        elif run := read_run(folder, name):
            report.runs.append(run)
        else:
            report.left_out.append(folder)
    for folder in report.left_out:
        if report.left_out == folders or not _exists(folder):
            inner = [] if is_url(folder) else sorted(Path(folder).glob(f"*/{METRICS}"))
            raise UserError(
                f"{folder} is not a run's folder: it has no {METRICS} with metrics.",
                f"Name the runs in it, such as {inner[0].parent}."
                if inner
                else "Name the `output` of an experiment, a fine-tuning or a scorecard.",
            )
    return report


def _exists(*parts: str) -> bool:
    return os.path.exists("/".join(parts))  # noqa: PTH110  it accepts any string
