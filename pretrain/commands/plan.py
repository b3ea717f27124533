"""Estimate what an experiment will cost, without allocating its model or tokenizing a large corpus."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path

from jsonargparse import ArgumentParser

from pretrain import api
from pretrain.commands.flags import command_parser
from pretrain.config.experiment import Experiment
from pretrain.config.layers import set_key
from pretrain.config.parsing import parse
from pretrain.planning.devices import ASSUMED_MFU, GPUS

_DEFAULT_FILE = Path("budget.yaml")
_UNSET = {"objective.mask_rate": 0.1500001, "tokenizer.vocab_size": 9_999_999}
"""A proposal changes these keys unless the user sets them. Setting one to its default shows only against another."""


def parser() -> ArgumentParser:
    flags = command_parser("pretrain plan", __doc__)
    flags.add_argument("--gpus", type=int, help="How many devices. Default: this machine's, or one of --gpu.")
    flags.add_argument("--gpu", type=str.lower, choices=[*GPUS, "cpu"], help="Default: this machine's device.")
    flags.add_argument("--peak_share", type=float, default=ASSUMED_MFU, help="The MFU to assume, from 0 to 1.")
    flags.add_argument("--budget", type=str, help="Propose an experiment that takes this long, such as '8 hours'.")
    flags.add_argument("--write", type=str, help=f"A new file for that experiment. Default: {_DEFAULT_FILE}, numbered.")
    return flags


def run(arguments: Sequence[str]) -> int:
    made = parser()
    if "--budget" in (word.partition("=")[0] for word in arguments) and not {"--print_config", "--help", "-h"} & {
        *arguments
    }:
        made.set_defaults(_UNSET)
    experiment, flags = parse(made, arguments)
    named = _restore_defaults(experiment)
    from pretrain.planning import printing  # here, so that --help stays fast
    from pretrain.planning.budget import experiment_file
    from pretrain.planning.budget import printing as budget_printing

    options = {"gpus": flags.gpus, "gpu": flags.gpu, "peak_share": flags.peak_share, "write": flags.write}
    if flags.budget is not None:
        file = flags.write or experiment_file.unused_path(_DEFAULT_FILE)
        options |= {"budget": flags.budget, "write": file, "keep": named}
    with redirect_stdout(sys.stderr):  # a user's filter may print
        estimates = api.plan(experiment, **options)
    if flags.json:
        print(json.dumps(estimates))
    else:
        print(printing.as_text(estimates), *[budget_printing.as_text(estimates)] if flags.budget else [], sep="\n\n")
    return 0


def _restore_defaults(experiment: Experiment) -> list[str]:
    """Returns the keys of `_UNSET` that the user has set."""
    named = [key for key, unset in _UNSET.items() if attrgetter(key)(experiment) != unset]
    for key in _UNSET.keys() - named:
        set_key(experiment, key, None)
    return named
