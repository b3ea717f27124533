"""Every record of a file, in order. Training leaves some out, such as totals and empty texts, and this leaves none."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.data.file_patterns import find_files
from pretrain.data.files import DataFile, LocalFile
from pretrain.data.readers import READERS, check_start
from pretrain.data.readers.base import ALL_FIELDS, WORD_BREAK, BadRecord, Item, Passage, Reading, ReadOptions, Value
from pretrain.data.readers.column_choice import TAG_NAMES, listed, named, plain
from pretrain.data.readers.text_values import trimmed, words_in
from pretrain.errors import UserError
from pretrain.prediction.formats import format_to_predict
from pretrain.storage.cache import Cache

_ID_NAMES = ("id", "_id", "idx", "index", "uid", "guid", "qid")
_SPLIT_NAMES = ("tokens", "words", "text_a")
"""Columns whose text is split into words already."""
_WITHOUT_COLUMNS = [READERS[name] for name in ("text", "fasta", "wikiextractor")]


@dataclass(frozen=True)
class Record:
    key: Mapping[str, Any]
    """Its `index`, and its `id` if it has one."""
    text: str = ""
    second: str = ""
    words: list[str] | None = None
    """For tagging, unless the text is still to be split."""
    error: str | None = None
    """Why it cannot be read, with data.skip_bad_records."""


class _WatchedReading(Reading):
    """It knows where the current record is, and keeps those that the reader skips."""

    def __init__(self, path: Path, options: ReadOptions, name: str) -> None:
        super().__init__(path, options, name)
        self.place = "line 1"
        self.bad: list[tuple[Any, str]] = []

    def each(self, unit: str, items: Iterable[tuple[int, Item]], convert: Callable[[Item], Value]) -> Iterator[Value]:
        def watched(entry: tuple[int, Item]) -> Value:
            self.place = f"{unit} {entry[0]:,}"
            try:
                return convert(entry[1])
            except BadRecord as bad:
                self.bad.append((entry[1], f"{self.place}: {bad}"))
                raise

        return super().each(unit, ((entry[0], entry) for entry in items), watched)


def one_file(name: str, cache: Cache) -> DataFile:
    """A folder is not searched, even if it holds one file: which of its splits is meant cannot be known."""
    path, remedy = Path(name).expanduser(), "Name one file. For several, run the command for each."
    if os.path.isdir(path):  # noqa: PTH112  a URL may be too long
        raise UserError(f"--data: {name} is a folder.", remedy)
    file, *others = find_files([name], "--data", cache.folder)
    if others or (isinstance(file, LocalFile) and file.path != path):
        raise UserError(f"--data: {name} is a pattern, a list or a folder.", remedy)
    return file


class RecordFile:
    """Each iteration reads the file again, a record at a time."""

    def __init__(
        self, file: DataFile, options: ReadOptions, cache: Cache, id_column: str | None, tags: Collection[str]
    ) -> None:
        self.file, self.path, self._id_column = file, file.local(cache), id_column
        self.target_column = options.target_column
        self._tag_names = TAG_NAMES if options.label_column is None else [plain(options.label_column)]
        options = replace(options, ignores_labels=True, fields=ALL_FIELDS, words_column=None)
        self._has_words = options.label_kind == "tags"
        self._options = replace(options, label_column=None) if self._has_words else options
        check_start(reading := self._reading())
        self._format = format_to_predict(reading, tags)
        if self._format in _WITHOUT_COLUMNS:
            self._options = replace(options, needs_column=None, label_kind=None, target_column=None)
        self.description = self._format.name
        """How the file was understood, once it has been read."""
        self.has_pairs = False

    def __iter__(self) -> Iterator[Record]:
        reading, index, parts, has_letters = self._reading(), 0, [], False
        for passage in self._passages_and_end(reading):
            for item, problem in reading.bad:
                yield Record(self._key(index, item if isinstance(item, dict) else {}), error=problem)
                index += 1
            reading.bad.clear()
            parts.append(passage.text if passage else "")
            has_letters = has_letters or any(map(str.isalpha, parts[-1]))
            if passage and passage.ends_document:
                self.has_pairs |= bool(passage.target)
                yield self._record(reading, index, passage._replace(text="".join(parts)))
                index, parts = index + 1, []
        if index == reading.skipped:
            raise reading.first_skipped or UserError(f"{self.file} has no records.", "Name a file of texts.")
        if self._format is READERS["csv"] and self._options.text_column is None and not has_letters:
            problem = f"{self.file}: what was taken for the column of text has no letters, so it may hold the labels."
            raise UserError(problem, "Name the column in data.text_column or, without a header, give its number.")
        if isinstance(self.file, LocalFile):
            self.file.refuse_change()
        self.description = ", ".join([self._format.name, *reading.details])

    def _reading(self) -> _WatchedReading:
        return _WatchedReading(self.path, self._options, str(self.file))

    def _passages_and_end(self, reading: Reading) -> Iterator[Passage | None]:
        assert self._format.passages
        if self._format is READERS["text"] and self._options.layout in ("auto", "lines"):
            reading.details.append("a record a line")
            with reading.text() as file:  # the blank ones too, so that line N of the output is that of the input
                yield from (Passage(trimmed(line), True) for line in reading.lines(file))
        else:
            yield from self._format.passages(reading)
        yield None

    def _record(self, reading: _WatchedReading, index: int, passage: Passage) -> Record:
        fields = passage.fields or {}
        record = Record(self._key(index, fields), passage.text, passage.target or "")
        if self._id_column and "id" not in record.key:
            problem = f"no field {self._id_column!r} (it has {listed(fields)})"
            raise reading.error(reading.place, problem, "Name the field of the ids in --id_column.")
        if not self._has_words:
            return record
        if self._format is READERS["conll"]:
            return replace(record, words=passage.text.split(WORD_BREAK) if passage.text else [])
        if not reading.text_column:
            return record
        column = named(fields, reading.text_column, "data.text_column")
        if not self._is_split(fields, column):
            return replace(record, text=fields[column])  # untrimmed, for the offsets
        if isinstance(fields[column], str) and re.fullmatch(r"""\[['"].*['"]\]""", passage.text):
            problem = f"{column[:30]!r} is a list written as text"
            raise reading.error(reading.place, problem, "Put just spaces between the words.")
        return replace(record, words=words_in(fields, column))

    def _is_split(self, fields: Mapping[str, Any], column: str) -> bool:
        """A text that has a tag for each of its words is split as it is in training."""
        if isinstance(text := fields[column], list) or plain(column) in _SPLIT_NAMES:
            return True
        found = (value for name, value in fields.items() if plain(name) in self._tag_names)
        tags = (value.split() if isinstance(value, str) else value for value in found)
        return any(isinstance(one, list) and len(one) == len(text.split()) for one in tags)

    def _key(self, index: int, fields: Mapping[str, Any]) -> dict[str, Any]:
        spellings = {plain(name): name for name in fields}
        wanted = [plain(self._id_column)] if self._id_column else _ID_NAMES
        found = next((spellings[name] for name in wanted if name in spellings), None)
        return {"index": index} | ({} if found is None else {"id": fields[found]})
