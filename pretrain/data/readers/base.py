"""What all readers share: the file that is being read, the options, and the passages that they yield."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from pretrain.config.experiment import DataConfig
from pretrain.data.readers.decoding import as_utf8
from pretrain.errors import DataSettingNeeded, PretrainError, UserError, brief
from pretrain.storage import compression
from pretrain.storage.shipped import optional_library
from pretrain.storage.text import as_file, open_bytes, printable

PASSAGE_CHARACTERS = 1 << 16
WORD_BREAK = "\x1f"
"""Separates the words of a text that was given as a list, and their tags."""
NO_COLUMN = "none"
"""As data.target_column, it says that there is no second text."""
ALL_FIELDS = ("*",)
START_CHARACTERS = 1 << 22
"""How far a partial reading looks ahead for a sign of its layout."""
MAX_RECORD_CHARACTERS = 1 << 31
MAX_CLASSES = 100_000
NAME_THE_PAIRS = (
    "Name the columns query and positive, or give their names in data.text_column and data.target_column. "
    "For plain text, set objective.pairs: spans."
)
_COPY_AGAIN = "Copy, download or generate it again."

Item = TypeVar("Item")
Value = TypeVar("Value")


class Passage(NamedTuple):
    """A part of a document. Readers yield passages so that no document has to fit in memory."""

    text: str
    ends_document: bool
    target: str | None = None
    """The document's translation or second text, on its last passage."""
    label: str | None = None
    fields: Mapping[str, Any] | None = None
    """The document's record, on its last passage, if `ReadOptions.fields` asks for any."""


class Stated(NamedTuple):
    """What the index of an MDS folder says about a shard, once that is decompressed."""

    samples: int
    size: int
    hashes: tuple[tuple[str, str], ...]
    """Each algorithm with its digest."""


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    text_column: str | int | None = None
    layout: str = "auto"
    encoding: str | None = None
    target_column: str | int | None = None
    skip_bad_records: bool = False
    label_column: str | int | None = None
    words_column: str | None = None
    quoting: bool | None = None
    needs_column: str | None = None
    """What the objective needs beside the text: "label" or "target"."""
    label_kind: str | None = None
    """What that label is: a "class", which is the default, a "number", several "classes", "tags" or "any".

    With "pairs", the target is a query's positive, followed by its negatives.
    """
    prefixes: tuple[str, str] = ("", "")
    """For pairs: what goes before each query, and before each document."""
    fields: tuple[str, ...] = ()
    """The fields of a record that filters need, or `ALL_FIELDS`."""
    ignores_labels: bool = False
    """For predictions: labels may be missing and are not read, and an empty row of a table is a record too."""

    @classmethod
    def of(cls, config: DataConfig, needs_column: str | None = None, label_kind: str | None = None) -> "ReadOptions":
        settings = {field.name: getattr(config, field.name) for field in fields(cls) if hasattr(config, field.name)}
        return cls(**settings, needs_column=needs_column, label_kind=label_kind if needs_column else None)

    @property
    def has_one_label(self) -> bool:
        """Whether a record has a single class or number."""
        return self.needs_column == "label" and self.label_kind not in ("tags", "answers", "classes")

    @property
    def has_targets(self) -> bool:
        return self.needs_column is not None or self.target_column not in (None, NO_COLUMN)

    @property
    def cache_key(self) -> dict[str, Any]:
        """Existing caches depend on these keys. Add a new option only when it is set, as with `format`."""
        key: dict[str, Any] = {"text_column": self.text_column, "target_column": self.target_column}
        key |= {"words_column": self.words_column, "label_column": self.label_column}
        key |= {"needs_column": self.needs_column, "label_kind": self.label_kind}
        key |= {"layout": self.layout, "encoding": self.encoding, "quoting": self.quoting}
        key |= {"skip_bad_records": self.skip_bad_records} | ({"format": self.format} if self.format else {})
        key |= {"prefixes": list(self.prefixes)} if any(self.prefixes) else {}
        return key | ({"fields": sorted(self.fields)} if self.fields else {})


class BadRecord(Exception):
    """One record is wrong, but the next can still be found. It is reported as an error of type `kind`."""

    def __init__(self, problem: str, remedy: str | None = None, kind: type[UserError] = UserError) -> None:
        super().__init__(problem)
        self.remedy = remedy or "Fix or remove it, or set data.skip_bad_records."
        self.kind = kind if remedy else DataSettingNeeded


class Reading:
    """One pass over a file: opens it as bytes or text, names it in errors, and counts the skipped records."""

    is_partial = False
    """Whether the file is streamed, or may be left early. Readers then choose a layout from its start alone."""
    stated: Stated | None = None
    """That of the `DataFile`, which the reader checks."""

    def __init__(self, path: Path, options: ReadOptions, name: str | None = None) -> None:
        self.path, self.options, self.name = path, options, name or printable(str(path))
        self.details: list[str] = []
        """How the file was understood, for the summary."""
        self.made_for: str | None = None
        """The objective, for a format whose examples are laid out for one."""
        self.text_column: str | None = None
        """The column that the texts were found in."""
        self.label_column: str | None = None
        """The column that the labels were found in."""
        self.class_names: list[str] = []
        """What the file's metadata calls the labels 0, 1, 2 and so on."""
        self.skipped = 0
        self.first_skipped: UserError | None = None
        self._raw: io.BufferedReader | None = None

    @property
    def size(self) -> int:
        """As it is stored. Readers use only the name of `path`, since the file may be streamed from a URL."""
        return self.path.stat().st_size

    def beside(self, name: str) -> "Reading":
        """A pass over another file in the same folder, for a format that has two."""
        return Reading(self.path.with_name(name), self.options)

    @property
    def bytes_read(self) -> int:
        if self._raw is None:
            return 0
        return self.size if self._raw.closed else self._raw.tell()

    @cached_property
    def magic(self) -> bytes:
        with self.content() as content:
            return content.read(16)

    @cached_property
    def head(self) -> str:
        with self.text() as text:
            return text.read(1 << 16)

    @contextmanager
    def stored_bytes(self) -> Iterator[io.BufferedReader]:
        with open_bytes(self.path) as self._raw:
            yield self._raw

    @contextmanager
    def content(self) -> Iterator[io.BufferedReader]:
        with self.stored_bytes() as raw:
            if self.path.suffix.lower() in compression.SUFFIXES and (size := len(raw.peek(16))) < 16:
                raise self.error(f"by byte {size}", "cut short")  # perhaps within its magic bytes
            yield compression.decompressed(raw, self.name)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        with self.content() as content:
            yield as_file(as_utf8(content, self.name, self.options.encoding, self.options.skip_bad_records))

    def offsets(self) -> Iterator[tuple[int, io.BufferedReader]]:
        """For a file of binary records: each record's offset, and the file, from which the caller reads it."""
        with self.content() as file:
            while file.peek(1):
                yield file.tell(), file

    def lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise self.too_long(number)
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks

    def each(self, unit: str, items: Iterable[tuple[int, Item]], convert: Callable[[Item], Value]) -> Iterator[Value]:
        """Convert numbered records. A bad one is an error, or is counted if `skip_bad_records` is set."""
        for number, item in items:
            try:
                yield convert(item)
            except BadRecord as bad:
                error = self.error(f"{unit} {number:,}", str(bad), bad.remedy, bad.kind)
                if not self.options.skip_bad_records:
                    raise error from None
                self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or error

    def error(self, at: str, problem: str, remedy: str = _COPY_AGAIN, kind: type[UserError] = UserError) -> UserError:
        return kind(f"{self.name}, {at}: {printable(problem)}.", remedy)

    def refuse_columns(self, kind: str) -> None:
        """For a format that holds nothing but text."""
        if self.options.has_targets:
            remedy = "For labels or second texts, use a table or JSON. If it is a table, set data.format: csv."
            if not self.options.needs_column:
                remedy = "Unset data.target_column, or set data.format: csv."
            elif self.options.label_kind == "pairs":
                remedy = NAME_THE_PAIRS
            raise self.error("line 1", f"{kind} has no columns", remedy, DataSettingNeeded)

    def too_long(self, line: int) -> UserError:
        problem = f"a record of more than {MAX_RECORD_CHARACTERS:,} characters"
        return self.error(f"line {line:,}", problem, "Split it, or save it as plain text.")

    @contextmanager
    def by_library(self, kind: str) -> Iterator[io.BufferedReader]:
        """The file, for a library that seeks in it. Any error of that library is reported as damage."""
        with self.stored_bytes() as raw:
            if compression.decompressed(raw, self.name) is not raw:
                raise UserError(f"{self.name} is {kind} inside a compressed file.", "Decompress it first.")
            try:
                yield raw
            except PretrainError:
                raise
            except Exception as error:  # each library has different exception types
                problem = f"cut short, corrupt or not {kind} ({brief(error)})"
                raise self.error(f"near byte {self.bytes_read:,}", problem) from error

    def library(self, module: str) -> Any:
        return optional_library(module, self.name)


def split_off(text: str) -> tuple[str, str]:
    """Split off one passage. The cut is before a space, so that it divides no token."""
    head = text[:PASSAGE_CHARACTERS]
    last_space = max(head.rfind(" "), head.rfind("\n"), head.rfind(WORD_BREAK), 0)
    cut = len(head[:last_space].rstrip()) or head.rfind("。") + 1 or len(head)
    return text[:cut], text[cut:]


def passages_of(
    document: str, target: str | None = None, label: str | None = None, fields: Mapping[str, Any] | None = None
) -> Iterator[Passage]:
    start = 0
    while len(document) - start > PASSAGE_CHARACTERS:
        head, _ = split_off(document[start : start + PASSAGE_CHARACTERS])
        start += len(head)
        yield Passage(head, False)
    yield Passage(document[start:], True, target, label, fields)
