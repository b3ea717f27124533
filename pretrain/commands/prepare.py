"""Tokenize an experiment's data into the cache, and describe it."""

import dataclasses
import json
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain import api
from pretrain.config.parsing import experiment_parser, parse


def parser() -> ArgumentParser:
    made = experiment_parser("pretrain prepare", __doc__)
    made.add_argument("--json", action="store_true", help="Print one JSON object.")
    return made


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    from pretrain import distributed  # it imports torch, which --help must not

    figures = dataclasses.asdict(api.prepare(experiment))
    text = figures.pop("description")
    if flags.json:
        text = json.dumps({name: value for name, value in figures.items() if value is not None})
    if distributed.join("cpu").is_main:
        print(text)
    return 0
