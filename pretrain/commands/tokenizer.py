"""Learn a tokenizer from data.train, and save it as a folder that transformers loads."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from jsonargparse import ArgumentParser

from pretrain.config.parsing import experiment_parser, parse


def parser() -> ArgumentParser:
    made = experiment_parser("pretrain tokenizer", __doc__)
    made.add_argument("--to", default="tokenizer", help="The folder to write.")
    made.add_argument("--json", action="store_true", help="Print one JSON object.")
    return made


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    from pretrain.preparation.tokenizer import save_learnt_tokenizer  # it imports torch, which --help must not

    folder = Path(flags.to).expanduser().absolute()
    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        size = save_learnt_tokenizer(experiment, folder)
    if flags.json:
        print(json.dumps({"folder": str(folder), "vocab_size": size}))
    return 0
