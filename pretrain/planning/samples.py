"""Small files that stand for a large source, so that the real readers and objectives can measure it."""

import codecs
import itertools
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from pretrain.data.files import DataFile, LocalFile, UrlFile
from pretrain.data.readers import READERS, Format, format_of, read_passages, suffix_of
from pretrain.data.readers.base import WORD_BREAK, Passage, Reading, ReadOptions
from pretrain.data.readers.examples import Conventions, Record
from pretrain.data.readers.pairs import as_record
from pretrain.data.readers.squad import Question
from pretrain.data.store.bundles import is_store
from pretrain.data.store.streaming import PartialFile
from pretrain.errors import UserError
from pretrain.planning.stopwatches import SampleCleaner
from pretrain.storage import compression, remote
from pretrain.storage.cache import Cache

Item = TypeVar("Item")

SAMPLE_CHARACTERS = 2_000_000
_MOST_FILES = 8
_WHOLE_BYTES = 1 << 25
"""A file that cannot be cut is read whole up to this size. No more is fetched of a file, nor over half of a source."""
_ENOUGH_SHARE = 0.1
"""Once this much of a source is fetched, no further file is begun."""
_FEWEST_MEASURED_BYTES = 1 << 18
_MOST_MEASURED_BYTES = 1 << 22
"""Decoders read ahead. So the stored bytes that a character takes are measured on more than the sample."""
_BY_LINES = [READERS[name] for name in ("text", "jsonl", "csv", "pregenerated")]
_COMPRESSED = (*compression.SUFFIXES, ".parquet")
_USUAL_EXPANSION = 3
_CHARACTERS_PER_TOKEN = 4
_MEGATRON_INT32 = 4
_EPOCH = re.compile(r"epoch_\d+\.json.*")


def is_small(files: Sequence[DataFile]) -> bool:
    """Whether all of them can be fetched and tokenized for a plan."""
    left = SAMPLE_CHARACTERS - sum(file.size for file in files)
    for file in files:
        if left < 0 or (isinstance(file, UrlFile) and is_store(file)):  # the size is only its manifest's
            return False
        if isinstance(file, UrlFile) and file.file.size is None:
            left -= _size_up_to(file.file, left + 1)
    return left >= 0


def _size_up_to(file: remote.RemoteFile, most: int) -> int:
    def read() -> int:
        with file.open(in_one_request=True) as source:
            return len(remote.read_up_to(source, most))

    return remote.retrying(file.url, read, is_first_contact=True)


@dataclass
class _Kind:
    """The files of a source that are compressed alike, so that a byte of each holds about as much text."""

    files: list[DataFile]
    is_compressed: bool
    has_sizes: bool
    covered: float = 0
    """The stored bytes that their part of the sample stands for."""
    written: int = 0
    """The size of that part."""

    @classmethod
    def all_of(cls, files: Sequence[DataFile], has_sizes: bool) -> list["_Kind"]:
        by_ending: dict[str, list[DataFile]] = {}
        for file in files:
            ending = Path(file.parts[-1]).suffix.lower()
            by_ending.setdefault(ending if ending in _COMPRESSED else "", []).append(file)
        return [cls(own, bool(ending), has_sizes) for ending, own in by_ending.items()]

    @property
    def size(self) -> int:
        return sum(map(self._size_of, self.files))

    def choose(self, most: int) -> list[tuple["_Kind", DataFile, float]]:
        """Each file with a guess at the text that it stands for."""
        chosen = self.files[:: -(-len(self.files) // most)]
        scale = (_USUAL_EXPANSION if self.is_compressed else 1) * self.size / sum(map(self._size_of, chosen))
        return [(self, file, scale * self._size_of(file)) for file in chosen]

    def _size_of(self, file: DataFile) -> int:
        return file.size if self.has_sizes else 1


def _sampled_fraction(kinds: Sequence[_Kind]) -> float:
    """Of the text. A kind that was not reached is taken to be like the others."""
    read = [kind for kind in kinds if kind.covered]
    if not (whole := sum(kind.written * kind.size / kind.covered for kind in read)):
        return 0.0
    share = sum(kind.size for kind in read) / sum(kind.size for kind in kinds)
    return share * sum(kind.written for kind in read) / whole


@dataclass
class SourceSample:
    """A folder with the starts of some of a source's files, after its filters."""

    folder: Path
    options: ReadOptions
    cleaner: SampleCleaner | None
    conventions: Callable[[], Conventions]
    """For files of ids."""

    def write(self, files: Sequence[DataFile]) -> float | None:
        """Gives the fraction of an epoch that it holds. That is None if a server does not give the size of a file."""
        if any(map(is_store, files)):
            raise UserError("A prepared store cannot be sampled at a URL, or beside other files.")
        if all(_EPOCH.fullmatch(file.parts[-1]) for file in files):
            files = files[:1]
        has_sizes = not any(isinstance(file, UrlFile) and file.file.size is None for file in files)
        files = [file for file in files if file.size or not has_sizes]
        if not files:
            raise UserError("The files are empty.")
        kinds = _Kind.all_of(files, has_sizes)
        in_turns = itertools.zip_longest(*(kind.choose(max(1, _MOST_FILES // len(kinds))) for kind in kinds))
        chosen = list(filter(None, itertools.chain(*in_turns)))
        total, weights = sum(file.size for file in files), sum(weight for _, _, weight in chosen)
        most_fetched = min(_WHOLE_BYTES, total / 2) if has_sizes else _WHOLE_BYTES
        fetched, enough = 0, min(2 * _WHOLE_BYTES, max(SAMPLE_CHARACTERS, _ENOUGH_SHARE * total))
        measured = min(_MOST_MEASURED_BYTES, max(_FEWEST_MEASURED_BYTES, _ENOUGH_SHARE * total / len(chosen)))
        limit, cache = max(most_fetched, 2 * SAMPLE_CHARACTERS, 2 * measured), Cache(self.folder.parent / "cache")
        self.folder.mkdir()
        for number, (kind, file, weight) in enumerate(chosen):
            characters = max(SAMPLE_CHARACTERS // 100, int(SAMPLE_CHARACTERS * weight / weights))
            with PartialFile(file, self.options, cache, limit) as partial:
                found = format_of(reading := partial.reading())
                if found.records and self.cleaner:
                    raise UserError(f"{file} is tokenized already, but data.filters and data.dedup need text.")
                if found.records and found.is_wrapped and found not in _BY_LINES:
                    if file.size > (_WHOLE_BYTES if isinstance(file, LocalFile) else most_fetched):
                        raise UserError(f"{file} is too large to sample in its format, {found.name}.")
                    with reading.stored_bytes() as stored:
                        size = (self.folder / file.parts[-1]).write_bytes(stored.read())
                    kind.covered, kind.written = kind.covered + size, kind.written + size
                    break
                stored_bytes = self._copy_start(reading, found, characters, measured, self.folder / f"part{number}")
                kind.covered += stored_bytes * (file.size / max(partial.size, 1) if file.index else 1)
                kind.written += sum(path.stat().st_size for path in self.folder.glob(f"part{number}*"))
            if (fetched := fetched + partial.fetched_bytes) > enough:
                break
        if not any(self.folder.iterdir()):
            raise UserError("No document of the sample passes data.filters." if self.cleaner else "It holds no text.")
        if self.options.has_one_label:
            _add_second_label(self.folder, replace(self.options, fields=()))
        return _sampled_fraction(kinds) if has_sizes else None

    def _copy_start(self, reading: Reading, found: Format, characters: int, measured: float, stem: Path) -> float:
        """Gives the stored bytes that the copy stands for."""
        if found in _BY_LINES:
            copy = stem.with_suffix(suffix_of(reading.path.name))
            covered = _copy_lines(reading, characters, measured, copy)
            if not self.cleaner:
                return covered
            passages = list(read_passages(Reading(copy, self.options, reading.name), found))
            copy.unlink()
        elif found.records:
            records = found.records(reading, self.conventions())
            documents, covered = _take(reading, records, _characters_of_ids, characters, measured)
            _write_ids(documents, stem)
            return covered
        else:
            passages, covered = _take_passages(reading, found, characters, measured)
        if passages := self.cleaner.clean(passages, reading) if self.cleaner else passages:
            _write_records(passages, self.options, stem.with_suffix(".jsonl"))
        return covered


def _add_second_label(folder: Path, options: ReadOptions) -> None:
    """The start of a file that is sorted by its label has only one, and training would refuse that."""
    readings = [Reading(path, options) for path in folder.iterdir()]
    passages = [one for reading in readings if format_of(reading).passages for one in read_passages(reading)]
    if len(labels := {one.label for one in passages if one.label}) == 1:
        (label,) = labels
        other = str(int(label == "0")) if label.isdecimal() else "-1" if options.label_kind == "number" else "other"
        _write_records([passages[-1]._replace(label=other)], options, folder / "second-label.jsonl")


def _copy_lines(reading: Reading, characters: int, measured: float, target: Path) -> float:
    """Gives the stored bytes that they stand for."""
    is_table = target.suffix == ".csv"
    with reading.text() as file:
        text = file.read(characters) + file.readline(SAMPLE_CHARACTERS)
        while is_table and text.count('"') % 2 and len(text) < 2 * characters and (line := file.readline()):
            text += line  # a quoted cell spans lines
        seen = len(text)
        while reading.bytes_read < measured and (more := file.read(1 << 13)):
            seen += len(more)
        consumed = reading.bytes_read
    target.write_bytes(codecs.BOM_UTF8 + text.encode())  # the mark overrules data.encoding
    return consumed * len(text) / max(seen, 1)


def _write_records(passages: Iterable[Passage], options: ReadOptions, target: Path) -> None:
    text, second = "", options.target_column or ("text_b" if options.needs_column == "label" else "target")
    with target.open("w", encoding="utf-8") as lines:
        for passage in passages:
            text += passage.text
            if not passage.ends_document:
                continue
            record: dict[str | int, object] = {
                options.words_column or options.text_column or "text": text.replace(WORD_BREAK, " "),
                second: passage.target,
                options.label_column or "label": passage.label,
            }
            if options.label_kind == "classes":
                record[options.label_column or "label"] = passage.label.split(WORD_BREAK) if passage.label else []
            elif options.label_kind == "answers":
                record = _question_record(passage, options)
            elif options.label_kind == "pairs":
                record = as_record(text, str(passage.target), options)
            print(json.dumps({name: value for name, value in record.items() if value is not None}), file=lines)
            text = ""


def _question_record(passage: Passage, options: ReadOptions) -> dict[str | int, object]:
    question = Question.from_label(str(passage.label))
    return {
        options.text_column or "context": question.context,
        options.target_column or "question": passage.target,
        options.label_column or "answers": [{"answer_start": start, "text": text} for start, text in question.answers],
    }


def _write_ids(documents: Sequence[Record], stem: Path) -> None:
    """As Megatron's pair of files, with a sequence for each sentence that is marked."""
    ends = [[len(one.ids)] if one.sentence_ends is None else one.sentence_ends for one in documents]
    lengths = np.concatenate([np.diff(own, prepend=0) for own in ends]).astype("<i4")
    offsets, firsts = 4 * (lengths.cumsum() - lengths), np.cumsum([0, *map(len, ends)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _MEGATRON_INT32, len(lengths), len(firsts))
    stem.with_suffix(".idx").write_bytes(
        header + lengths.tobytes() + np.append(offsets, firsts).astype("<i8").tobytes()
    )
    np.concatenate([one.ids for one in documents]).astype("<i4").tofile(stem.with_suffix(".bin"))


def _characters_of_ids(record: Record) -> int:
    return _CHARACTERS_PER_TOKEN * len(record.ids)


def _take_passages(reading: Reading, found: Format, characters: int, measured: float) -> tuple[list[Passage], float]:
    is_parquet = found is READERS["parquet"]  # it is read a column at a time, so the place in the file says little
    passages, covered = _take(
        reading, read_passages(reading, found), lambda one: len(one.text), characters, 0 if is_parquet else measured
    )
    if is_parquet:
        with reading.by_library("Parquet") as file:
            rows = reading.library("pyarrow.parquet").read_metadata(file).num_rows
        covered = reading.size * sum(one.ends_document for one in passages) / max(rows, 1)
    return passages, covered


def _take(
    reading: Reading, items: Iterator[Item], size_of: Callable[[Item], int], characters: int, measured: float
) -> tuple[list[Item], float]:
    """The first whole documents, and the stored bytes that they stand for."""
    taken, size = [], 0
    for item in items:
        taken.append(item)
        if (size := size + size_of(item)) >= characters and getattr(item, "ends_document", True):
            break
    # These readers read further ahead, and may still hold records.
    seen, enough = size, max(measured, 4 * _FEWEST_MEASURED_BYTES, reading.bytes_read)
    for item in items if measured else ():
        seen += size_of(item)
        if reading.bytes_read > enough:
            break
    return taken, reading.bytes_read * size / max(seen, 1)
