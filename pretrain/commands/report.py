"""Compare runs: print a table, and write one HTML page that needs nothing else."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentError, ArgumentParser

from pretrain.errors import UserError, brief
from pretrain.storage.text import printable

_DEFAULT_PAGE = "report.html"


def parser() -> ArgumentParser:
    flags = ArgumentParser(prog="pretrain report", description=__doc__, exit_on_error=False, allow_abbrev=False)
    flags.add_argument("runs", nargs="+", metavar="RUN", help="A run's folder or URL, finished or not.")
    flags.add_argument("--output", metavar="FILE", help=f"The page. Default: {_DEFAULT_PAGE}, or none with --json.")
    flags.add_argument("--json", action="store_true", help="Print one JSON object instead of the table.")
    return flags


def run(arguments: Sequence[str]) -> int:
    try:
        flags = parser().parse_args(list(arguments))
    except ArgumentError as error:
        raise UserError(brief(error), "Write `pretrain report RUN... [--output FILE] [--json]`.") from None
    from pretrain.report import summaries
    from pretrain.report.page import write_page
    from pretrain.report.runs import read_runs

    runs, others = read_runs(flags.runs)
    for other in others:
        print(f"Warning: {printable(other)} is not a run's folder, and is left out", file=sys.stderr)
    page = flags.output or (None if flags.json else _DEFAULT_PAGE)
    if page:
        write_page(runs, Path(page).expanduser())
    if flags.json:
        print(json.dumps(summaries.as_json(runs)))
    else:
        print(f"{summaries.as_text(runs)}\n\nThe page is {printable(str(page))}")
    return 0
