"""Tokenize an experiment's data into the cache, and describe it."""

import dataclasses
import json
from collections.abc import Sequence

from pretrain import api
from pretrain.experiment_files import experiment_parser, parse


def run(arguments: Sequence[str]) -> int:
    parser = experiment_parser("pretrain prepare", __doc__)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    experiment, flags = parse(parser, arguments)
    prepared = api.prepare(experiment)
    if flags.json:
        print(json.dumps(dataclasses.asdict(prepared)))
    else:
        print(f"{prepared.records:,} documents, {prepared.tokens:,} tokens, fingerprint {prepared.fingerprint}")
    return 0
