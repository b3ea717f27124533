"""JSON: an array of objects or strings, objects one after another, or one object that holds such an array."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any, TextIO

from pretrain.data.readers import base
from pretrain.data.readers.base import Passage, Reading
from pretrain.data.readers.columns import LIKELY_NAMES, documents, plain
from pretrain.data.readers.json_lines import explain

_BLOCK = 1 << 20
_LONGEST_LITERAL = 32
_NOT_SPACE = re.compile(r"[^ \t\n\r]")
_DECODER = json.JSONDecoder()


def read(reading: Reading) -> Iterator[Passage]:
    name = str(reading.options.text_column or "text")
    return documents(reading, "line", records(reading), lambda item: {name: item} if isinstance(item, str) else item)


def records(reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each record with its line. An array is read an item at a time, so it may be of any size."""
    with reading.text() as file:
        window = _Window(reading, file)
        while window.peek():
            if not window.take("["):
                line, value = window.line, window.value()
                yield from ((line, record) for record in _unwrapped(value, reading))
                continue
            is_first = True
            while not window.take("]"):
                if not (is_first or window.take(",")):
                    cause = "a comma is missing" if window.peek() else "the array does not end"
                    raise reading.error(f"line {window.line:,}", f"not valid JSON ({cause})", "Mend the file.")
                is_first = False
                window.peek()
                yield window.line, window.value()


def _unwrapped(value: Any, reading: Reading) -> list[Any]:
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


class _Window:
    """The part of a file that `json` is decoding."""

    def __init__(self, reading: Reading, file: TextIO) -> None:
        self._reading, self._file = reading, file
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._grow():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line = self.line
                if isinstance(error, json.JSONDecodeError):
                    line += self._text.count("\n", self._at, error.pos)
                    may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                    if may_go_on and self._grow():
                        continue
                    error.colno = error.colno if line > self.line else error.pos - self._at + 1
                raise self._reading.error(f"line {line:,}", explain(error), "Mend the file.") from None
            self._move_to(end)
            return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _grow(self) -> bool:
        held = len(self._text) - self._at
        if held >= base.MAX_RECORD_CHARACTERS:
            raise self._reading.too_long(self.line)
        if more := self._file.read(max(_BLOCK, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
