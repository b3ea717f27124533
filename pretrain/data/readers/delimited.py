"""CSV and TSV, with commas, semicolons, tabs or bars, and perhaps a title above the header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from pretrain.data.readers import base
from pretrain.data.readers import column_choice as columns
from pretrain.data.readers.base import MAX_RECORD_CHARACTERS, NAME_THE_PAIRS, BadRecord, Passage, Reading, ReadOptions
from pretrain.data.readers.column_choice import is_prose, listed, plain
from pretrain.data.readers.columns import documents
from pretrain.data.readers.pairs import QUERY_NAMES
from pretrain.errors import DataSettingNeeded

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_HEAD_CHARACTERS = 1 << 20
_HEAD_ROWS = 30
_NAME = re.compile(r"([^\W\d][\w.-]{0,40})?")
# Words are headings only with capitals, as in "Review Text": "first doc" is data.
_HEADING = re.compile(rf"{_NAME.pattern}|[A-Z]\w*( [A-Z]\w*){{1,2}}")
_FEW_WORDS = re.compile(r"([^\W\d][\w.():-]*( [\w.()-]+){0,3})?")
_WORD = re.compile(r"[!-~]{1,15}")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_TITLE_LINES = 5


class _Table(NamedTuple):
    delimiter: str
    names: list[str]
    header_lines: int


class _BrokenRow(NamedTuple):
    is_unclosed: bool
    """Whether the file ends within its quotes. Otherwise, a cell continues after them."""


def recognizes(reading: Reading) -> bool:
    """UER's corpora are tables whatever they are called, and Excel saves "Unicode Text" as a table named .txt."""
    options, cells = reading.options, reading.head.partition("\n")[0].split("\t")
    has_header = len(cells) > 1 and options.text_column is not None and plain(options.text_column) in map(plain, cells)
    return bool(options.needs_column or options.words_column or has_header)


def read(reading: Reading) -> Iterator[Passage]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS - 1)
    table = _find_table(reading)
    is_quoted, is_guess = reading.options.quoting is not False, False
    if reading.options.quoting is None and table.delimiter == "\t":
        has_bare_quotes = _has_bare_quotes(reading, table)
        is_quoted, is_guess = not has_bare_quotes, has_bare_quotes is None
    if not is_quoted:
        reading.details.append("quotes as text")
    width = len(table.names)

    def as_record(cells: list[str]) -> dict[str, str]:
        if len(cells) < width or any(cells[width:]):
            raise BadRecord(f"{len(cells)} cells, but the table has {width} columns")
        # Spaces before a cell pad it, unless it has further lines, whose indentation depends on them.
        return {name: cell if "\n" in cell else cell.lstrip() for name, cell in zip(table.names, cells, strict=False)}

    return documents(reading, "line", _numbered_rows(reading, table, is_quoted, is_guess), as_record)


def _rows(reading: Reading, table: _Table, is_quoted: bool) -> Iterator[tuple[int, Any]]:
    """Each row with the line on which it starts. After a broken row, a `_BrokenRow` instead."""
    has_ended = False

    def body(file: TextIO) -> Iterator[str]:
        nonlocal has_ended
        yield from itertools.islice(reading.lines(file), table.header_lines, None)
        has_ended = True

    with reading.text() as file:
        lines = body(file)
        rows = csv.reader(
            lines, delimiter=table.delimiter, strict=True, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        )
        line = table.header_lines + 1
        try:
            for cells in rows:
                yield line, cells
                line = table.header_lines + rows.line_num + 1
        except csv.Error:
            yield line, _BrokenRow(has_ended)


def _numbered_rows(reading: Reading, table: _Table, is_quoted: bool, is_guess: bool) -> Iterator[tuple[int, list[str]]]:
    for line, cells in _rows(reading, table, is_quoted):
        if isinstance(cells, _BrokenRow):
            cause = "its quote is never closed" if cells.is_unclosed else "a cell continues after its closing quote"
            remedy = 'The file may be cut short. Inside a quoted cell, write " as "". If quotes are text, set '
            remedy += "data.quoting: false."
            raise reading.error(f"line {line:,}", f"a broken row ({cause})", remedy, DataSettingNeeded)
        if is_guess and len(table.names) > 1 and any("\n" in cell and "\t" in cell for cell in cells):
            remedy = "Set data.quoting: true if quotes enclose cells, or false if they are text."
            raise reading.error(f"line {line:,}", "a quotation that may span rows", remedy, DataSettingNeeded)
        is_header_again = table.header_lines and len(cells) > 1 and cells == table.names
        is_row = reading.options.ignores_labels and len(cells) >= len(table.names)
        if (is_row or any(map(str.strip, cells))) and not is_header_again:
            yield line, cells


def _has_bare_quotes(reading: Reading, table: _Table) -> bool | None:
    """Spreadsheets quote the cells of a TSV, and scripts do not: in theirs, a cell may continue after a quotation.

    None if the reading is partial, and the file's start does not tell.
    """
    is_cut = spans_lines = is_start_only = False
    last_start = characters = 0
    for last_start, row in _rows(reading, table, True):  # noqa: B007
        if isinstance(row, _BrokenRow) and not row.is_unclosed:
            return True
        is_cut = isinstance(row, _BrokenRow)
        spans_lines = spans_lines or (not is_cut and "\n" in "".join(row))
        characters += 0 if is_cut else sum(map(len, row)) + 1
        if is_start_only := reading.is_partial and characters > base.START_CHARACTERS:
            break
    if len(table.names) < 2 or not (spans_lines or is_cut):
        return None if is_start_only else False
    # If every line is a complete row, no cell spans lines, and a quotation that seems to is dialogue.
    for line, cells in _rows(reading, table, False):
        if cells and len(cells) != len(table.names):
            return False
        spans_lines = spans_lines or (bool(cells) and line > last_start)
        if is_start_only and line > last_start:
            break
    return spans_lines


def _find_table(reading: Reading) -> _Table:
    """Try each of the first rows, split at each delimiter, as the header."""
    with reading.text() as file:
        head = file.read(_HEAD_CHARACTERS)
    wanted = reading.options.words_column or reading.options.text_column
    tables = [table for delimiter in _DELIMITERS for table in _first_rows(head, delimiter, reading.options)]
    if not tables:
        return _Table(",", [], 0)
    if (names := _implied_names(tables, reading.options)) is not None:
        return _Table("\t", names, 0)
    if scored := _scored_pairs(tables, reading.options):
        return scored
    first = max((t for t in tables if t.header_lines == tables[0].header_lines), key=lambda t: len(t.names))
    if str(wanted).isdigit():
        first = tables[0] if len(tables[0].names) > 1 else first  # tabs, however many commas the text has
        has_header = _text_names(reading.options) & set(map(plain, first.names[int(str(wanted)) - 1 :][:1]))
        numbers = [str(n + 1) for n in range(len(first.names))]
        return _unsplit_if_single(_Table(first.delimiter, numbers, first.header_lines if has_header else 0))
    known = _text_names(reading.options) if wanted is None else {plain(wanted)}
    headers = [t for t in tables if known & set(map(plain, t.names)) and _may_be_header(t, tables)]
    if wanted is None and not _is_only_text(tables[0]) and not any(_filled(t) > 1 for t in headers):
        headers = _headers_by_shape(tables) or headers
    if not headers:
        missing = "no header with a column of text" if wanted is None else f"no column {wanted!r}"
        # Unless a name shows that the row is a header, its cells may be corpus text.
        is_header = {"id", *columns.LABEL_NAMES[:2], *_text_names(reading.options)} & set(map(plain, first.names))
        problem = f"{missing} (it has {listed(first.names) if is_header else f'{len(first.names)} cells'})"
        remedy = "Name the column in data.text_column or, if the file has no header, give its number from 1."
        remedy = NAME_THE_PAIRS if reading.options.label_kind == "pairs" else remedy
        raise reading.error(f"line {first.header_lines}", problem, remedy, DataSettingNeeded)
    table = min(headers, key=lambda t: (sum(map(bool, t.names)) < 2, t.header_lines, -len(t.names)))
    if twice := [name for name in table.names if plain(name) in known and table.names.count(name) > 1]:
        raise reading.error(f"line {table.header_lines}", f"two columns are named {twice[0]!r}", "Rename one.")
    while not table.names[-1]:
        table.names.pop()
    return _unsplit_if_single(table)


def _text_names(options: ReadOptions) -> Set[str]:
    if options.label_kind == "tags":
        return set(columns.WORDS_NAMES)
    if options.label_kind == "pairs":
        return set().union(*QUERY_NAMES)
    labelled = [columns.FIRST_NAMES, *columns.PAIR_NAMES] if options.needs_column == "label" else []
    return columns.LIKELY_NAMES.union(*labelled)


def _scored_pairs(tables: list[_Table], options: ReadOptions) -> _Table | None:
    """STS-B has no header: from its first line on, a row is two texts and a number."""
    if options.needs_column != "label" or _names_columns(options):
        return None
    for delimiter in _DELIMITERS:
        rows = [table.names for table in tables if table.delimiter == delimiter]
        fits = [
            len(row) == 3 and bool(_NUMBER.fullmatch(row[2].strip())) and all(map(is_prose, row[:2])) for row in rows
        ]
        if rows and len(rows[0]) == 3 and _NUMBER.fullmatch(rows[0][2].strip()) and 2 * sum(fits) > len(rows):
            return _Table(delimiter, ["sentence1", "sentence2", "score"], 0)
    return None


def _names_columns(options: ReadOptions) -> bool:
    return bool(options.text_column or options.target_column or options.label_column or options.words_column)


def _implied_names(tables: list[_Table], options: ReadOptions) -> list[str] | None:
    """CoLA has no header. Nor have UER's tables: `label<TAB>text` and perhaps a second, or `source<TAB>target`."""
    cells = [cell.strip() for cell in tables[0].names]
    if _names_columns(options):
        return None
    if options.needs_column == "label" and len(cells) == 4 and cells[1] in ("0", "1") and not cells[2].strip("*?"):
        return ["source", "label", "mark", "text"]
    if options.needs_column == "label" and not _text_names(options).isdisjoint(map(plain, cells[1:])):
        return None
    is_named_class = len(cells) > 1 and " " not in cells[0] and not _HEADING.fullmatch(cells[1])
    if options.needs_column == "label" and len(cells) in (2, 3) and (cells[0].isdecimal() or is_named_class):
        # With a column of single words, three columns may as well be an id, a text and a label, in any order.
        rows = [t.names for t in tables if t.delimiter == "\t" and len(t.names) == 3]
        has_words = len(cells) == 3 and any(all(_WORD.fullmatch(row[n].strip()) for row in rows) for n in (1, 2))
        return None if has_words else ["label", "text", "text_b"][: len(cells)]
    if options.label_kind == "pairs":  # as MS MARCO's triples. Three columns with a score are no such file
        has_texts = len(cells) in (2, 3) and all(map(is_prose, cells[1:])) and not _NUMBER.fullmatch(cells[0])
        firsts = [t.names[0].strip() for t in tables if t.delimiter == tables[0].delimiter and t.names]
        may_be_ids = all(cell.isascii() and " " not in cell for cell in firsts)
        is_data = has_texts and not may_be_ids and _text_names(options).isdisjoint(map(plain, cells))
        return ["query", "positive", "negative"][: len(cells)] if is_data else None
    if options.needs_column == "target" and len(cells) == 2 and plain(cells[1]) not in columns.TARGET_NAMES:
        # Two bare names, such as `en` and `de`, are a header.
        return None if all(_NAME.fullmatch(cell) for cell in cells) else ["text", "target"]
    return None


def _may_be_header(table: _Table, tables: list[_Table]) -> bool:
    """A row below another of as many short names is no header, but data that happens to say "text"."""
    above = (t for t in tables if t.delimiter == table.delimiter and t.header_lines < table.header_lines)
    rivals = (t.names for t in above if len(t.names) == len(table.names) and _filled(t) > 1)
    if table.header_lines > tables[0].header_lines and _is_only_text(tables[0]) and " " in "".join(table.names):
        return False
    # Gaps between the names are merged cells, which group the columns of the header below them.
    rivals = (row for row in rivals if not re.search(r"\S\t\t+\S", "\t".join(map(str.strip, row))))
    return not any(all(_FEW_WORDS.fullmatch(name.strip()) for name in row) for row in rivals)


def _is_only_text(first_row: _Table) -> bool:
    return list(map(plain, first_row.names)) == ["text"]


def _headers_by_shape(tables: list[_Table]) -> list[_Table]:
    """The first row of several cells, if they are all short names and the rows below it are as wide."""
    headers = []
    for delimiter in _DELIMITERS:
        rows = list(itertools.dropwhile(lambda t: _filled(t) < 2, (t for t in tables if t.delimiter == delimiter)))
        is_table = rows and rows[0].header_lines <= _TITLE_LINES and len({len(t.names) for t in rows[:-1] or rows}) == 1
        if is_table and all(_HEADING.fullmatch(name.strip()) for name in rows[0].names) and len(rows) > 1:
            headers.append(rows[0])
    return headers


def _filled(table: _Table) -> int:
    return sum(bool(name.strip()) for name in table.names)


def _unsplit_if_single(table: _Table) -> _Table:
    """In a table of one column, commas are text."""
    return table._replace(delimiter=_NO_DELIMITER) if len(table.names) == 1 and table.delimiter == "\t" else table


def _first_rows(head: str, delimiter: str, options: ReadOptions) -> Iterator[_Table]:
    quoting: Any = csv.QUOTE_NONE if options.quoting is False else csv.QUOTE_MINIMAL
    rows = csv.reader(io.StringIO(head), delimiter=delimiter, quoting=quoting)
    with suppress(csv.Error):
        for cells in itertools.islice((cells for cells in rows if any(map(str.strip, cells))), _HEAD_ROWS):
            yield _Table(delimiter, cells, rows.line_num)
