"""Compare runs, fine-tunings and scorecards: print tables, and write a self-contained HTML page."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from pretrain.commands.flags import PlainParser
from pretrain.storage.text import printable

_DEFAULT_PAGE = "report.html"


def parser() -> PlainParser:
    flags = PlainParser("pretrain report RUN... [--output FILE] [--json]", __doc__)
    folders = "A run's folder or URL, or the folder of a fine-tuning or a scorecard, finished or not."
    flags.add_argument("runs", nargs="+", metavar="RUN", help=folders)
    flags.add_argument("--output", metavar="FILE", help=f"The page. Default: {_DEFAULT_PAGE}, or none with --json.")
    return flags


def run(arguments: Sequence[str]) -> int:
    flags = parser().parse_intermixed_args(arguments)
    from pretrain.report import finetunings, scorecards, summaries
    from pretrain.report.page import write_page
    from pretrain.report.reading import read_report

    report = read_report(flags.runs)
    for other in report.left_out:
        print(f"Warning: {printable(other)} is not a run's folder, and is left out", file=sys.stderr)
    page = flags.output or (None if flags.json else _DEFAULT_PAGE)
    if page:
        write_page(report, Path(page).expanduser())
    if flags.json:
        others = {
            "finetunings": list(map(finetunings.as_json, report.finetunings)),
            "scorecards": list(map(scorecards.as_json, report.scorecards)),
        }
        print(json.dumps(summaries.as_json(report.runs) | others))
    else:
        tables = [*map(scorecards.as_text, report.scorecards), *map(finetunings.as_text, report.finetunings)]
        tables += [summaries.as_text(report.runs)] if report.runs else []
        print(*tables, f"The page is {printable(str(page))}", sep="\n\n")
    return 0
