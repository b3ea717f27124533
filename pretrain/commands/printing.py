"""Printing metrics as JSON or as a table."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pretrain.metrics.formatting import table


def as_json(report: Mapping[str, Any]) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(entry) for key, entry in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(report))


def as_table(columns: Mapping[str, Mapping[str, float]]) -> str:
    """A row for each metric."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns]] if any(columns) else []
    rows += [[name, *(_cell(column.get(name)) for column in columns.values())] for name in names]
    return table(rows)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
