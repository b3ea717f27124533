"""The format of a file whose labels are optional. A .txt file may then be a table, CoNLL or just lines of text."""

import re
from collections import Counter
from collections.abc import Collection

from pretrain.data.readers import READERS, Format, candidates, format_of
from pretrain.data.readers.base import Reading
from pretrain.data.readers.column_choice import FIRST_NAMES, LIKELY_NAMES, PAIR_NAMES, WORDS_NAMES, plain
from pretrain.errors import UserError

_TEXT_NAMES = LIKELY_NAMES.union(FIRST_NAMES, WORDS_NAMES, *PAIR_NAMES)
_HEADING = re.compile(r"([\w#.-]+( [\w.-]+){0,2})?")
_NEARLY_ALL = 0.9


def format_to_predict(reading: Reading, tags: Collection[str]) -> Format:
    """`tags` are those that the model knows."""
    found = format_of(reading)
    if not found.passages:
        raise UserError(f"{reading.name} is tokenized already ({found.name}).", "Name a file of texts.")
    allowed = candidates(reading.path.name, reading.options.format)
    if len(allowed) == 1 or found not in (READERS["conll"], READERS["csv"]):
        return found
    lines = reading.head.strip().split("\n")
    if found is READERS["conll"] and _has_a_word_a_line(lines, tags):
        return found
    may_be_text = not allowed or READERS["text"] in allowed
    return READERS["text" if may_be_text and not _is_table(lines, reading.options.text_column) else "csv"]


def _has_a_word_a_line(lines: list[str], tags: Collection[str]) -> bool:
    """Whether the rows are equally wide, and either come in sentences or have tags."""
    filled = [line.strip() for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    rows = [line.split("\t") if "\t" in line else line.split() for line in filled]
    is_even = max(Counter(map(len, rows)).values(), default=0) > _NEARLY_ALL * len(rows)
    has_tags = sum(not set(row[1:]).isdisjoint(tags) for row in rows) > max(1, len(rows) // 2)
    return is_even and (has_tags or not all(map(str.strip, lines)))


def _is_table(lines: list[str], text_column: str | int | None) -> bool:
    filled = list(filter(str.strip, lines))
    if 2 * sum("\t" in line.lstrip("\t") for line in filled) > len(filled):
        return True
    cells = [cell.strip('"') for cell in re.split("[,;|]", lines[0].rstrip())]
    names = _TEXT_NAMES if text_column is None else {plain(text_column)}
    return len(cells) > 1 and all(map(_HEADING.fullmatch, cells)) and not names.isdisjoint(map(plain, cells))
