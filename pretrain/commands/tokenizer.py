"""Train a tokenizer on data.train, and save it as a folder that transformers loads."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from jsonargparse import ArgumentParser

from pretrain.commands.flags import command_parser
from pretrain.config.parsing import parse


def parser() -> ArgumentParser:
    made = command_parser("pretrain tokenizer", __doc__)
    made.add_argument("--to", default="tokenizer", help="The folder to write.")
    return made


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    from pretrain.preparation.tokenizer import save_trained_tokenizer  # it imports torch, which --help must not

    folder = Path(flags.to).expanduser().absolute()
    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        size = save_trained_tokenizer(experiment, folder)
    if flags.json:
        print(json.dumps({"folder": str(folder), "vocab_size": size}))
    return 0
