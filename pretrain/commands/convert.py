"""Convert a checkpoint, ours or another program's. The source's format is recognised."""

import argparse
import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from pretrain.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, "See `pretrain convert --help`.")


def parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pretrain convert", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="A run, a checkpoint, a folder, a file, a URL or a hub id.")
    add("destination", metavar="DESTINATION", help="A folder; for a state dict, a file.")
    add("--to", choices=["transformers", "uer", "state_dict"], default="transformers", help="Default: transformers.")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Default: float32.")
    add("--overrides", type=_fields, default={}, metavar="JSON", help="Fields of the transformers config.")
    add("--tokenizer", metavar="NAME", help="A hub id, a folder or a file. Default: the one beside the source.")
    add("--shard_size", type=_size, default="5GB", metavar="SIZE", help="Of a safetensors file. Default: 5GB.")
    add("--average", action="store_true", help="Write the mean of several sources.")
    add("--overwrite", action="store_true", help="Replace the model at the destination, if there is one.")
    add("--json", action="store_true", help="Print one JSON object, which names every tensor.")
    return parser


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError:
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError("""write a JSON object in single quotes, as in '{"hidden_act": "gelu"}'""")
    return fields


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
    import torch  # which --help must not

    from pretrain.conversion.model_config import Overrides
    from pretrain.conversion.pipeline import convert
    from pretrain.conversion.writing import Output

    report = convert(
        flags.sources,
        flags.destination,
        to=flags.to,
        overrides=Overrides(flags.overrides),
        output=Output(dtype=getattr(torch, flags.dtype), shard_bytes=flags.shard_size),
        tokenizer_name=flags.tokenizer,
        overwrite=flags.overwrite,
    )
    print(json.dumps(dataclasses.asdict(report)) if flags.json else report.describe())
    return 0
