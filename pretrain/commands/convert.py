"""Convert a checkpoint, ours or another program's. The source's format is detected."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pretrain import api
from pretrain.commands.flags import PlainParser


def parser() -> PlainParser:
    parser = PlainParser("pretrain convert SOURCE... DESTINATION [FLAG]...", __doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="A run, a checkpoint, a folder, a file, a URL or a hub id.")
    add("destination", metavar="DESTINATION", help="A folder; for a state dict, a file.")
    formats = ["transformers", "onnx", "uer", "state_dict"]
    add("--to", choices=formats, default="transformers", help="Default: transformers.")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Default: float32.")
    add("--overrides", type=_fields, default={}, metavar="JSON", help="Fields of the transformers config.")
    add("--tokenizer", metavar="NAME", help="A hub id, a folder or a file. Default: the one beside the source.")
    add("--shard_size", default="5GB", metavar="SIZE", help="The largest weights file. Default: 5GB.")
    add("--average", action="store_true", help="Write the mean of several sources.")
    add("--overwrite", action="store_true", help="Replace the model at the destination, if there is one.")
    return parser


def _fields(text: str) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise argparse.ArgumentTypeError("""write a JSON object in single quotes, as in '{"hidden_act": "gelu"}'""")


def run(arguments: Sequence[str]) -> int:
    options = vars(parser().parse_intermixed_args(arguments))
    from pretrain.conversion.pipeline import as_text  # here, so that --help stays fast

    prints_json = options.pop("json")
    report = api.convert(options.pop("sources"), **options)
    print(json.dumps(report) if prints_json else as_text(report))
    return 0
