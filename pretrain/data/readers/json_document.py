"""JSON: an array of objects or strings, objects one after another, or one object that holds such an array."""

import io
import re
from collections.abc import Container, Iterator
from typing import Any, TextIO

import json_stream
from json_stream.base import StreamingJSONList

from pretrain.data.readers import base
from pretrain.data.readers.base import Passage, Reading
from pretrain.data.readers.columns import LIKELY_NAMES, documents, plain
from pretrain.errors import brief


def recognizes(reading: Reading) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', reading.head))


def read(reading: Reading) -> Iterator[Passage]:
    name = str(reading.options.text_column or "text")
    return documents(reading, "line", records(reading), lambda item: {name: item} if isinstance(item, str) else item)


def records(reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each record with its line. An array is read one item at a time, so it may be of any size."""
    with reading.text() as file:
        source = _LineCounter(reading, file)
        try:
            for value in json_stream.load_many(source):
                is_array = isinstance(value, StreamingJSONList)
                for item in value if is_array else [value]:
                    line, source.record_size = source.line, 0
                    item = json_stream.to_standard_types(item)
                    yield from ((line, record) for record in ([item] if is_array else _unwrapped(item, reading)))
        except (OSError, ValueError) as error:
            problem = f"not valid JSON ({brief(error)})"
            raise source.failure or reading.error(f"line {source.line:,}", problem, "Fix the file.") from None


def _unwrapped(value: Any, reading: Reading) -> list[Any]:
    """The records of a top-level value: the value itself, or its only list of objects."""
    text_names = LIKELY_NAMES if reading.options.text_column is None else {plain(reading.options.text_column)}

    def has_text(record: dict[str, Any], names: Container[str]) -> bool:
        return any(plain(name) in names and isinstance(entry, str) for name, entry in record.items())

    if not isinstance(value, dict):
        return [value]
    arrays = [entry for entry in value.values() if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
    if len(arrays) != 1:
        return [value]
    # Beside a list of records with `text`, a field like `comment` describes the file.
    is_note = reading.options.text_column is None and has_text(arrays[0][0], {"text"}) and not has_text(value, {"text"})
    return arrays[0] if is_note or not has_text(value, text_names) else [value]


class _LineCounter(io.TextIOBase):
    """Feeds the parser at most a line at a time, so that records and errors have a line number."""

    def __init__(self, reading: Reading, file: TextIO) -> None:
        self._reading, self._file, self._at_line_start = reading, file, True
        self.line = self.record_size = 0
        self.failure: BaseException | None = None

    def read(self, size: Any = -1) -> str:
        try:
            if text := self._file.readline(size):
                self.line, self._at_line_start = self.line + self._at_line_start, text.endswith("\n")
                self.record_size += len(text)
            if self.record_size > base.MAX_RECORD_CHARACTERS:
                raise self._reading.too_long(self.line)
            return text
        except BaseException as error:  # the parser turns it into an OSError, even Ctrl-C
            self.failure = error
            raise
