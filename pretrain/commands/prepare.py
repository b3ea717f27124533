"""Tokenize an experiment's data into the cache, and describe it."""

import dataclasses
import json
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from pretrain import api
from pretrain.commands.flags import command_parser
from pretrain.config.parsing import parse


def parser() -> ArgumentParser:
    return command_parser("pretrain prepare", __doc__)


def run(arguments: Sequence[str]) -> int:
    experiment, flags = parse(parser(), arguments)
    from pretrain.distributed.placement import is_first_rank  # it imports torch, which --help must not

    summary = dataclasses.asdict(api.prepare(experiment))
    text = summary.pop("description")
    if flags.json:
        text = json.dumps({name: value for name, value in summary.items() if value is not None})
    if is_first_rank():
        print(text)
    return 0
