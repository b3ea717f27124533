"""Convert a checkpoint, ours or another program's. The source's format is detected."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pretrain.commands.flags import PlainParser
from pretrain.errors import UserError


def parser() -> PlainParser:
    parser = PlainParser("pretrain convert SOURCE... DESTINATION [FLAG]...", __doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="A run, a checkpoint, a folder, a file, a URL or a hub id.")
    add("destination", metavar="DESTINATION", help="A folder; for a state dict, a file.")
    add("--to", choices=["transformers", "uer", "state_dict"], default="transformers", help="Default: transformers.")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Default: float32.")
    add("--overrides", type=_fields, default={}, metavar="JSON", help="Fields of the transformers config.")
    add("--tokenizer", metavar="NAME", help="A hub id, a folder or a file. Default: the one beside the source.")
    add("--shard_size", type=_size, default="5GB", metavar="SIZE", help="The largest weights file. Default: 5GB.")
    add("--average", action="store_true", help="Write the mean of several sources.")
    add("--overwrite", action="store_true", help="Replace the model at the destination, if there is one.")
    return parser


def _fields(text: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise argparse.ArgumentTypeError("""write a JSON object in single quotes, as in '{"hidden_act": "gelu"}'""")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])(I?)B", text.upper())):
        raise argparse.ArgumentTypeError("write a size such as 500MB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMG".index(match[2]) + 1))


def run(arguments: Sequence[str]) -> int:
    flags = parser().parse_intermixed_args(arguments)
    if flags.average != (len(flags.sources) > 1):
        raise UserError(
            "--average needs two sources or more." if flags.average else f"{len(flags.sources)} sources are named.",
            "Write SOURCE DESTINATION, or --average SOURCE SOURCE... DESTINATION. Quote a path that has spaces.",
        )
    import torch  # here, so that --help stays fast

    from pretrain.conversion.model_config import Overrides
    from pretrain.conversion.pipeline import as_text, convert
    from pretrain.conversion.writing import WriteOptions

    options = WriteOptions(getattr(torch, flags.dtype), flags.shard_size, flags.to, flags.overwrite)
    report = convert(flags.sources, flags.destination, Overrides(flags.overrides), flags.tokenizer, options)
    print(json.dumps(report) if flags.json else as_text(report))
    return 0
