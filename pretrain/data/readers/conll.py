"""CoNLL's layouts: one word per line with its tags beside it, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pretrain.data.readers.base import BadRecord, Passage, Reading
from pretrain.data.readers.column_choice import TAG_NAMES, WORDS_NAMES, plain
from pretrain.data.readers.columns import tagged
from pretrain.errors import DataSettingNeeded

_UNIVERSAL_ID = re.compile(r"\d+([-.]\d+)?")
_UNIVERSAL_WIDTH = 10
_METADATA = re.compile(r"#\s*[\w.-]+( id)?( = |=\S|:\s)|#(begin|end) document")
_MOST_TAGS = 10_000
_SPACED_CELL = re.compile(r"\S +\S")
_TAG_HEADINGS = {*TAG_NAMES, "tag", "ner_tag"}
_TITLE_LINES = 5


class _Shape(NamedTuple):
    """What the rows that do not start with # have in common."""

    width: int
    is_universal: bool
    last_cells: set[str]


def recognizes(reading: Reading) -> bool:
    return reading.options.label_kind == "tags" and not _is_table(reading)


def _is_table(reading: Reading) -> bool:
    """Whether each row is a sentence: there are spaces between its tabs, or a header names the words and the tags."""
    wanted = reading.options.label_column
    if wanted is not None and not str(wanted).isdigit():
        return True
    lines = [line for line in map(str.strip, reading.head.split("\n")) if line and not line.startswith("# ")]
    tabbed = [line for line in lines if "\t" in line]
    if 2 * len(tabbed) > len(lines):
        return 2 * sum(bool(_SPACED_CELL.search(line)) for line in tabbed) >= len(tabbed)
    rows = ([plain(cell).strip('"') for cell in re.split(r"[\t,;|]", line)] for line in lines[:_TITLE_LINES])
    return any(set(cells) & set(TAG_NAMES) and set(cells) & set(WORDS_NAMES) for cells in rows)


def read(reading: Reading) -> Iterator[Passage]:
    options = reading.options
    if options.needs_column and options.label_kind != "tags":
        raise reading.error("line 1", "CoNLL has a tag for each word", "Set objective.name: tagging.")
    shape = _find_shape(reading)
    width, is_universal, _ = shape
    sentences = _sentences(reading, shape)
    if not (start := next(sentences, None)):
        return
    line, rows = start
    word, tag = _find_columns(reading, line, width, is_universal)
    reading.details.append(f"words in column {word + 1}, tags in column {tag + 1}")

    def passage(rows: list[list[str]]) -> Passage:
        for number, cells in enumerate(rows, 1):
            if len(cells) != width:
                raise BadRecord(f"word {number:,} has {len(cells)} columns, but most have {width}")
            if len(cells[tag].split()) != 1:
                raise BadRecord(f"word {number:,} does not have exactly one tag in column {tag + 1}")
        if is_universal:
            rows = [cells for cells in rows if cells[0].isdecimal()]  # skips contractions (1-2) and ellipses (1.1)
        words, tags = ([cells[column].strip() for cells in rows] for column in (word, tag))
        text, label = tagged(words, tags)
        if options.needs_column:
            return Passage(text, True, "", label)
        return Passage(text if options.words_column else " ".join(words), True)

    has_header = len(rows[0]) == width > 1 and plain(rows[0][tag]) in _TAG_HEADINGS
    first = [(line + has_header, rows[has_header:])] if rows[has_header:] else []
    yield from reading.each("the sentence at line", itertools.chain(first, sentences), passage)


def _lines(reading: Reading) -> Iterator[tuple[int, str, list[str]]]:
    """Each line with its number and its cells. A line that ends a sentence has none."""
    with reading.text() as file:
        for number, line in enumerate((line.strip(" \t\n") for line in reading.lines(file)), 1):
            is_row = line.strip() and not line.startswith("-DOCSTART-")
            yield number, line, re.split("\t" if "\t" in line else " +", line) if is_row else []


def _find_shape(reading: Reading) -> _Shape:
    widths, universal, last_cells = Counter[int](), 0, set[str]()
    for _, line, cells in _lines(reading):
        if cells and not line.startswith("#"):
            widths[len(cells)] += 1
            universal += len(cells) == _UNIVERSAL_WIDTH and "\t" in line and bool(_UNIVERSAL_ID.fullmatch(cells[0]))
            if len(last_cells) < _MOST_TAGS:
                last_cells.add(cells[-1])
    return _Shape(max(widths, key=widths.__getitem__, default=2), 2 * universal > widths.total(), last_cells)


def _is_comment(line: str, cells: list[str], shape: _Shape, is_first: bool) -> bool:
    """`# O` and `#oslo B-LOC` are words with their tags. `is_first` tells whether no word of its sentence precedes."""
    if shape.is_universal:
        return True
    if len(cells) == shape.width and cells[-1] in shape.last_cells and " = " not in line:
        return False
    if _METADATA.match(line) or len(cells) > shape.width:
        return True
    if not is_first or line.split()[0].strip("#"):
        return False
    # A tag that only # has, such as SYM, is no remark.
    return len(cells) < shape.width or cells[-1] != cells[-1].upper() or cells[-1].isdecimal()


def _sentences(reading: Reading, shape: _Shape) -> Iterator[tuple[int, list[list[str]]]]:
    """Each sentence as rows of cells, with the line on which it starts."""
    start, rows = 0, list[list[str]]()
    for number, line, cells in itertools.chain(_lines(reading), [(0, "", [])]):
        if not cells and rows:
            yield start, rows
            rows = []
        elif cells and not (line.startswith("#") and _is_comment(line, cells, shape, not rows)):
            start = start if rows else number
            rows.append(cells)


def _find_columns(reading: Reading, line: int, width: int, is_universal: bool) -> tuple[int, int]:
    """The columns of the words and of the tags. CoNLL-U has them second and fourth."""
    options = reading.options
    if width < 2 and not options.ignores_labels:
        raise reading.error(f"line {line:,}", "a word without a tag", "Put a space or a tab between the two.")

    def column(wanted: str | int | None, default: int, key: str) -> int:
        if wanted is not None and not (str(wanted).isdecimal() and 1 <= int(wanted) <= width):
            remedy = f"Set {key} to a number from 1 to {width}."
            raise reading.error(f"line {line:,}", f"no column {wanted!r}", remedy, DataSettingNeeded)
        return default if wanted is None else int(wanted) - 1

    word = column(options.text_column, int(is_universal), "data.text_column")
    return word, column(options.label_column, 3 if is_universal else width - 1, "data.label_column")
