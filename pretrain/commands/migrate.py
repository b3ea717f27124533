"""Print the experiment file for another program's command line, with a comment on each of its flags."""

import json
import sys
from collections.abc import Sequence

from pretrain.commands.flags import PlainParser
from pretrain.migrate.draft import one_line
from pretrain.migrate.programs import PROGRAMS, migrate


def parser() -> PlainParser:
    made = PlainParser("pretrain migrate [--json] SOURCE -- OLD COMMAND LINE", __doc__)
    titles = "; ".join(f"{name}: {program.TITLE}" for name, program in PROGRAMS.items())
    made.add_argument("source", choices=list(PROGRAMS), metavar="SOURCE", help=titles)
    return made


def run(arguments: Sequence[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser().parse_args(arguments[:end])
    draft = migrate(flags.source, arguments[end + 1 :])
    warnings = list(map(one_line, draft.warnings))
    if flags.json:
        print(json.dumps({"experiment": draft.settings, "no_effect": draft.without_effect, "warnings": warnings}))
        return 0
    print(draft.as_yaml(), end="")
    for warning in [] if sys.stdout.isatty() else warnings:  # when redirected, they would be only in the file
        print(f"Warning: {warning}", file=sys.stderr)
    return 0
