"""Train a run for each combination of the values in --vary, and rank the runs by their validation loss."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Literal

from jsonargparse import ArgumentParser

from pretrain.commands.flags import add_workers_flag, command_parser, workers_of
from pretrain.config.parsing import parse
from pretrain.errors import INTERRUPTED, RunFailed
from pretrain.sweeps.grid import grid


def parser() -> ArgumentParser:
    result = command_parser("pretrain sweep", __doc__)
    result.usage = "pretrain sweep [--config FILE]... [--KEY VALUE]... --vary KEY=A,B [--vary KEY=A,B]..."
    purpose = "A key and its values, as in optimizer.lr=1e-4,1e-3. The key `config` varies an experiment file."
    result.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help=purpose)
    purpose = "What ranks the trials: their validation loss, or their accuracy on data.minimal_pairs."
    result.add_argument(
        "--metric", type=Literal["eval_loss", "minimal_pairs_accuracy"], default="eval_loss", help=purpose
    )
    add_workers_flag(result, "Default: one for each GPU.")
    return result


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    points, workers = grid(experiment, flags.vary), workers_of(flags)
    from pretrain.distributed.placement import is_first_rank  # it imports torch, which --help must not
    from pretrain.sweeps.run import sweep

    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        ranking = sweep(experiment.output, points, workers, by_pairs=flags.metric != "eval_loss")
    if is_first_rank():
        print(ranking.as_json() if flags.json else f"\n{ranking.as_text()}")
    states = {row.state for row in ranking.rows}
    if states & {"unfinished", "unscored"}:
        return INTERRUPTED
    return RunFailed.exit_status if "failed" in states or "finished" not in states else 0
