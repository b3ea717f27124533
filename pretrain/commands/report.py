"""Compare runs: print a table, and write a self-contained HTML page."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from pretrain.commands.flags import PlainParser
from pretrain.storage.text import printable

_DEFAULT_PAGE = "report.html"


def parser() -> PlainParser:
    flags = PlainParser("pretrain report RUN... [--output FILE] [--json]", __doc__)
    flags.add_argument("runs", nargs="+", metavar="RUN", help="A run's folder or URL, finished or not.")
    flags.add_argument("--output", metavar="FILE", help=f"The page. Default: {_DEFAULT_PAGE}, or none with --json.")
    return flags


def run(arguments: Sequence[str]) -> int:
    flags = parser().parse_intermixed_args(arguments)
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
