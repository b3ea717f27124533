"""Score models on a suite of tasks, over several seeds, each beside its own shape with random weights."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser
from jsonargparse.typing import PositiveInt

from pretrain.commands.flags import add_workers_flag, command_parser, workers_of
from pretrain.commands.printing import as_json
from pretrain.config.parsing import apply_arguments, parse
from pretrain.errors import INTERRUPTED, RunFailed, UserError

_USAGE = "pretrain scorecard MODEL... --suite FILE --output FOLDER"


def parser() -> ArgumentParser:
    result = command_parser("pretrain scorecard", __doc__)
    result.usage = f"{_USAGE} [--KEY VALUE]..."
    add = result.add_argument
    add("models", nargs="*", metavar="MODEL", help="Runs, checkpoints, folders or hub ids, as for finetune.")
    add("--suite", type=str | None, help="A YAML file of tasks. The flags of an experiment win over its keys.")
    add("--split", type=Literal["validation", "test"], default="test", help="validation opens no test file.")
    add("--seeds", type=PositiveInt | None, help="How many seeds for each task. Default: the suite's, or 3.")
    add("--checkpoints", action="store_true", help="Score each checkpoint of the runs among the models.")
    add("--no_baseline", action="store_true", help="Do not score the models' shapes with random weights.")
    add_workers_flag(result, "Default: one for each GPU.")
    return result


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    if not (flags.models and flags.suite):
        raise UserError(f"No {'suite' if flags.models else 'model'} is named.", f"Write `{_USAGE}`.")
    from pretrain.distributed.placement import is_first_rank  # it imports torch, which --help must not
    from pretrain.report.scorecards import scorecard_table
    from pretrain.scorecards.run import REPORT, Request, scorecard, states_in
    from pretrain.scorecards.suite import read_suite

    suite = read_suite(Path(flags.suite).expanduser(), lambda own: apply_arguments(own, arguments), flags.seeds)
    request = Request(flags.models, suite, flags.split, flags.checkpoints, not flags.no_baseline)
    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        card = scorecard(request, experiment.output, workers_of(flags))
    if is_first_rank():
        ending = f"The report is in {Path(str(experiment.output), REPORT)}"
        print(as_json(card) if flags.json else f"\n{scorecard_table(card)}\n\n{ending}")
    states = states_in(card)
    return INTERRUPTED if "unfinished" in states else RunFailed.exit_status if "failed" in states else 0
