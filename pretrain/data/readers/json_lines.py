"""JSON Lines: an object a line, each a document."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.data.readers.base import Passage, ReadOptions, passages_of
from pretrain.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 28

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read(path: Path, options: ReadOptions) -> Iterator[Passage]:
    with options.open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
            if line.isspace():
                continue
            try:
                text = _text_of(_parse(line), options.text_column)
            except UserError as error:
                raise UserError(f"{path}, line {number:,}: {error.problem}", error.remedy) from None
            yield from passages_of(text.replace("\r\n", "\n").strip())


def _parse(line: str) -> Any:
    if len(line) > MAX_RECORD_CHARACTERS:
        raise UserError(f"longer than {MAX_RECORD_CHARACTERS:,} characters.", "Split it, or save it as plain text.")
    try:
        return json.loads(line.removeprefix("\ufeff"))  # files joined with `cat` keep each one's mark
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise UserError(f"not valid JSON ({cause}).", "Each line must be one JSON object. Mend or remove it.") from None


def _text_of(record: Any, column: str) -> str:
    if not isinstance(record, dict):
        raise UserError("not a JSON object.", f'Each line must look like {{"{column}": "..."}}.')
    names = [column] if column in record else [name for name in record if name.lower() == column.lower()]
    if len(names) != 1:
        fields = ", ".join(map(repr, list(record)[:10]))
        raise UserError(f"no field {column!r} (it has {fields or 'none'}).", "Name the field in data.text_column.")
    text = record[names[0]]
    if not isinstance(text, str):
        raise UserError(f"{names[0]!r} is {json.dumps(text)[:40]}, not text.", "Mend or remove the line.")
    if not text.isascii() and _LONE_SURROGATE.search(text):
        raise UserError("the text has half of a surrogate pair.", "Mend or remove the line.")
    return text
