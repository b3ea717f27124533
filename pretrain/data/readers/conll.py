"""CoNLL's layouts: one word per line with its tags beside it, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from pretrain.data.readers.base import BadRecord, Passage, Reading
from pretrain.data.readers.columns import TAG_NAMES, WORDS_NAMES, plain, tagged
from pretrain.errors import DataSettingNeeded

_UNIVERSAL_WORD = re.compile(r"(?m)^1(\t[^\t\n]*){9}$")
_SPACED_CELL = re.compile(r"\S +\S")
_TAG_HEADINGS = {*TAG_NAMES, "tag", "ner_tag"}
_TITLE_LINES = 5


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
    is_universal = bool(_UNIVERSAL_WORD.search(reading.head))
    sentences = _sentences(reading, "#" if is_universal else "-DOCSTART-")
    if not (start := next(sentences, None)):
        return
    line, rows = start
    word, tag = _find_columns(reading, line, width := len(rows[0]), is_universal)
    reading.details.append(f"words in column {word + 1}, tags in column {tag + 1}")

    def passage(rows: list[list[str]]) -> Passage:
        for cells in rows:
            if len(cells) != width:
                raise BadRecord(f"{cells[0][:30]!r} has {len(cells)} columns, but the first word {width}")
            if len(cells[tag].split()) != 1:
                raise BadRecord(f"{cells[word][:30]!r} has {cells[tag][:30]!r}, which is not one tag")
        if is_universal:
            rows = [cells for cells in rows if cells[0].isdecimal()]  # skips contractions (1-2) and ellipses (1.1)
        words, tags = ([cells[column].strip() for cells in rows] for column in (word, tag))
        text, label = tagged(words, tags)
        if options.needs_column:
            return Passage(text, True, "", label)
        return Passage(text if options.words_column else " ".join(words), True)

    has_header = plain(rows[0][tag]) in _TAG_HEADINGS
    first = [(line + has_header, rows[has_header:])] if rows[has_header:] else []
    yield from reading.each("the sentence at line", itertools.chain(first, sentences), passage)


def _sentences(reading: Reading, comment: str) -> Iterator[tuple[int, list[list[str]]]]:
    """Each sentence as rows of cells, with the line on which it starts."""
    with reading.text() as file:
        lines = enumerate((line.strip(" \t\n") for line in reading.lines(file)), 1)
        for is_sentence, group in itertools.groupby(lines, lambda at: bool(at[1]) and not at[1].startswith(comment)):
            if is_sentence:
                numbers, texts = zip(*group, strict=True)
                yield numbers[0], [re.split("\t" if "\t" in text else " +", text) for text in texts]


def _find_columns(reading: Reading, line: int, width: int, is_universal: bool) -> tuple[int, int]:
    """The columns of the words and of the tags. CoNLL-U has them second and fourth."""
    options = reading.options
    if width < 2:
        raise reading.error(f"line {line:,}", "a word without a tag", "Put a space or a tab between the two.")

    def column(wanted: str | int | None, default: int, key: str) -> int:
        if wanted is not None and not (str(wanted).isdecimal() and 1 <= int(wanted) <= width):
            remedy = f"Set {key} to a number from 1 to {width}."
            raise reading.error(f"line {line:,}", f"no column {wanted!r}", remedy, DataSettingNeeded)
        return default if wanted is None else int(wanted) - 1

    word = column(options.text_column, int(is_universal), "data.text_column")
    return word, column(options.label_column, 3 if is_universal else width - 1, "data.label_column")
