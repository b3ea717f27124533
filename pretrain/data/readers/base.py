"""What every reader gives and takes."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from pretrain.config.experiment import DataConfig
from pretrain.errors import PretrainError, UserError, brief
from pretrain.storage.compression import decompressed
from pretrain.storage.shipped import optional_library
from pretrain.storage.text import decoded, open_bytes, printable

PASSAGE_CHARACTERS = 1 << 16
WORD_BREAK = "\x1f"
"""Stands between the words of a text that was given as a list."""
MAX_RECORD_CHARACTERS = 1 << 31
MAX_CLASSES = 100_000
COPY_AGAIN = "Copy or download it again, or make it anew."

Item = TypeVar("Item")
Value = TypeVar("Value")


class Passage(NamedTuple):
    """A stretch of a document. Documents come in passages so that none has to fit in memory."""

    text: str
    ends_document: bool
    target: str | None = None
    """The document's translation, on its last passage."""
    label: str | None = None
    """Tags have a word break between them."""


@dataclass(frozen=True)
class ReadOptions:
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
    """What that label is: a "class", which is the default, a "number", "tags", one for each word, or "any"."""

    @classmethod
    def of(cls, config: DataConfig, needs_column: str | None = None, label_kind: str | None = None) -> "ReadOptions":
        own = {field.name: getattr(config, field.name) for field in fields(cls) if hasattr(config, field.name)}
        return cls(**own, needs_column=needs_column, label_kind=label_kind if needs_column else None)

    @property
    def has_targets(self) -> bool:
        return self.needs_column is not None or self.target_column is not None


class BadRecord(Exception):
    """One record is wrong, but the next can still be found."""

    def __init__(self, problem: str, remedy: str = "Mend or remove it, or set data.skip_bad_records.") -> None:
        super().__init__(problem)
        self.remedy = remedy


class Reading:
    """One pass over a file, and what it finds on the way."""

    def __init__(self, path: Path, options: ReadOptions, name: str | None = None) -> None:
        self.path, self.options, self.name = path, options, name or printable(str(path))
        self.details: list[str] = []
        """How the file was understood, for the summary."""
        self.skipped = 0
        self.first_skipped: UserError | None = None
        self._raw: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        if self._raw is None:
            return 0
        return self.path.stat().st_size if self._raw.closed else self._raw.tell()

    @contextmanager
    def stored_bytes(self) -> Iterator[io.BufferedReader]:
        with open_bytes(self.path) as self._raw:
            yield self._raw

    @contextmanager
    def content(self) -> Iterator[io.BufferedReader]:
        with self.stored_bytes() as raw:
            yield decompressed(raw, self.name)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        remedy = "Save it as UTF-8, or name its encoding in data.encoding."
        with self.content() as content, decoded(content, self.name, self.options.encoding, remedy) as text:
            yield text

    def lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise self.too_long(number)
            yield line.removeprefix("\ufeff")  # files joined with `cat` keep each one's mark

    def each(self, unit: str, items: Iterable[tuple[int, Item]], convert: Callable[[Item], Value]) -> Iterator[Value]:
        """Convert numbered records. A bad one stops the reading or, by choice, is counted."""
        for number, item in items:
            try:
                yield convert(item)
            except BadRecord as bad:
                error = self.error(f"{unit} {number:,}", str(bad), bad.remedy)
                if not self.options.skip_bad_records:
                    raise error from None
                self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or error

    def error(self, place: str, problem: str, remedy: str = COPY_AGAIN) -> UserError:
        return UserError(f"{self.name}, {place}: {printable(problem)}.", remedy)

    def too_long(self, line: int) -> UserError:
        problem = f"a record of more than {MAX_RECORD_CHARACTERS:,} characters"
        return self.error(f"line {line:,}", problem, "Split it, or save it as plain text.")

    @contextmanager
    def by_library(self, kind: str) -> Iterator[io.BufferedReader]:
        """The file, for a library that seeks in it. Whatever that raises is told as a fault of the file."""
        with self.stored_bytes() as raw:
            if decompressed(raw, self.name) is not raw:
                raise UserError(f"{self.name} is {kind} inside a compressed file.", "Decompress it first.")
            try:
                yield raw
            except PretrainError:
                raise
            except Exception as error:  # each library has errors of its own
                problem = f"cut short, corrupt or not {kind} ({brief(error)})"
                raise self.error(f"near byte {self.bytes_read:,}", problem) from error

    def library(self, module: str) -> Any:
        return optional_library(module, self.name)


def split_off(text: str) -> tuple[str, str]:
    """A passage's worth of the text, and the rest. The cut is before a space, where no token crosses."""
    head = text[:PASSAGE_CHARACTERS]
    last_space = max(head.rfind(" "), head.rfind("\n"), head.rfind(WORD_BREAK), 0)
    cut = len(head[:last_space].rstrip()) or head.rfind("。") + 1 or len(head)
    return text[:cut], text[cut:]


def passages_of(document: str, target: str | None = None, label: str | None = None) -> Iterator[Passage]:
    start = 0
    while len(document) - start > PASSAGE_CHARACTERS:
        head, _ = split_off(document[start : start + PASSAGE_CHARACTERS])
        start += len(head)
        yield Passage(head, False)
    yield Passage(document[start:], True, target, label)
