"""Print the experiment file for another program's command line, with a comment on each of its flags."""

import json
import sys
from collections.abc import Sequence

from jsonargparse import ArgumentError, ArgumentParser

from pretrain.errors import UserError, brief
from pretrain.migrate import PROGRAMS, migrate
from pretrain.migrate.draft import shown

_USAGE = "pretrain migrate [--json] SOURCE -- OLD COMMAND LINE"


def parser() -> ArgumentParser:
    made = ArgumentParser(prog="pretrain migrate", usage=_USAGE, description=__doc__, exit_on_error=False)
    titles = "; ".join(f"{name}: {program.TITLE}" for name, program in PROGRAMS.items())
    made.add_argument("source", choices=list(PROGRAMS), metavar="SOURCE", help=titles)
    made.add_argument("--json", action="store_true", help="Print one JSON object.")
    return made


def run(arguments: Sequence[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        flags = parser().parse_args(list(arguments[:end]))
    except ArgumentError as error:
        raise UserError(brief(error), f"Write `{_USAGE}`, where SOURCE is one of {', '.join(PROGRAMS)}.") from None
    draft = migrate(flags.source, arguments[end + 1 :])
    warnings = list(map(shown, draft.warnings))
    if flags.json:
        print(json.dumps({"experiment": draft.settings, "no_effect": draft.without_effect, "warnings": warnings}))
        return 0
    print(draft.as_yaml(), end="")
    for warning in [] if sys.stdout.isatty() else warnings:  # else they would only be in the file
        print(f"Warning: {warning}", file=sys.stderr)
    return 0
