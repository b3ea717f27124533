"""What `evaluate` and `finetune` share: naming a model, and printing figures."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from pretrain.config.experiment import Experiment
from pretrain.config.parsing import experiment_parser, parse
from pretrain.errors import UserError
from pretrain.metrics.formatting import table

FOUND = "auto"
"""As objective.name: the command finds it."""


def model_parser(program: str, description: str | None, model_help: str) -> ArgumentParser:
    parser = experiment_parser(program, description)
    parser.usage = f"{program} MODEL [--config FILE]... [--KEY VALUE]..."
    parser.add_argument("source", nargs="?", metavar="MODEL", help=f"{model_help} Default: model.name.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.set_defaults({"objective.name": FOUND})
    return parser


def parse_with_model(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Experiment, Namespace]:
    experiment, flags = parse(parser, arguments)
    experiment.model.name = flags.source or experiment.model.name
    if not experiment.model.name:
        raise UserError(
            "No model is named.", f"Write `{parser.prog} MODEL`: a run, a checkpoint, a folder or a hub id."
        )
    return experiment, flags


def as_json(report: Mapping[str, Any]) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(entry) for key, entry in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(report))


def as_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """A row for each figure."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns]] if any(columns) else []
    rows += [[name, *(_cell(column.get(name)) for column in columns.values())] for name in names]
    return table(rows)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
