"""Printing metrics as JSON or as a table."""

import json
from collections.abc import Mapping
from typing import Any

from pretrain.metrics.formatting import table
from pretrain.metrics.json_values import with_nulls


def as_json(report: Mapping[str, Any]) -> str:

    return json.dumps(with_nulls(report))


def as_table(columns: Mapping[str, Mapping[str, float]], heading: str = "") -> str:
    """A row for each metric."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[heading, *columns]] if any(columns) else []
    rows += [[name, *(_cell(column.get(name)) for column in columns.values())] for name in names]
    return table(rows)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
