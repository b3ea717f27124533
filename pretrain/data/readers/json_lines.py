"""JSON Lines: an object a line, each a document."""

import json
from collections.abc import Iterator
from typing import Any

from pretrain.data.readers.base import BadRecord, Passage, Reading
from pretrain.data.readers.columns import documents


def read(reading: Reading) -> Iterator[Passage]:
    return documents(reading, "line", numbered_lines(reading), parse)


def numbered_lines(reading: Reading) -> Iterator[tuple[int, str]]:
    with reading.text() as file:
        yield from ((number, line) for number, line in enumerate(reading.lines(file), 1) if line and not line.isspace())


def parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadRecord(explain(error)) from None


def explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
    cause = "nested too deeply" if isinstance(error, RecursionError) else "a number with too many digits"
    return f"not valid JSON ({cause})"
