"""Plain text, in which a document is a block of lines, a line, or the file."""

from collections.abc import Iterator
from typing import TextIO

from pretrain.data.readers.base import PASSAGE_CHARACTERS, Passage, Reading, split_off
from pretrain.errors import DataSettingNeeded

_DESCRIPTIONS = {"blocks": "blank lines between documents", "lines": "a document a line", "file": "a file a document"}


def read(reading: Reading) -> Iterator[Passage]:
    if reading.options.target_column is not None:
        remedy = "Unset data.target_column, or set data.format: csv."
        raise reading.error("line 1", "plain text has no columns", remedy, DataSettingNeeded)
    layout = reading.options.layout if reading.options.layout != "auto" else _find_layout(reading)
    reading.details.append(_DESCRIPTIONS[layout])
    pending = separator = ""
    with reading.text() as file:
        for text, ends_line in _line_parts(reading, file):
            if text:
                pending += separator + text
                separator = ""
            while len(pending) > PASSAGE_CHARACTERS:
                head, pending = split_off(pending)
                yield Passage(head, False)
            if ends_line and pending:
                is_blank = bool(separator)
                pending, separator = pending.rstrip() or " ", "\n"
                if layout == "lines" or (layout == "blocks" and is_blank):
                    yield Passage(pending, True)
                    pending = separator = ""
    if pending:
        yield Passage(pending.rstrip(), True)


def _find_layout(reading: Reading) -> str:
    seen_text = seen_gap = in_line = False
    with reading.text() as file:
        for text, ends_line in _line_parts(reading, file):
            if text and seen_gap:
                return "blocks"
            seen_gap |= seen_text and ends_line and not text and not in_line
            seen_text |= bool(text)
            in_line = not ends_line and (in_line or bool(text))
    return "lines"


def _line_parts(reading: Reading, file: TextIO) -> Iterator[tuple[str, bool]]:
    """Each line without its indentation, in bounded parts, and whether the line ends there."""
    line, at_start = 1, True
    while part := file.readline(PASSAGE_CHARACTERS):
        if "\0" in part:
            remedy = "If it is UTF-16 without a byte-order mark, set data.encoding."
            raise reading.error(f"line {line:,}", "a zero byte, so this is not text", remedy, DataSettingNeeded)
        ends_line = part.endswith("\n")
        text = part.removesuffix("\n").removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        text = text.lstrip() if at_start else text
        yield text, ends_line
        at_start = ends_line or (at_start and not text)
        line += ends_line
