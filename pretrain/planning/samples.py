"""Small files that stand for a large source, so that the real readers and objectives can measure it."""

import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path

from pretrain.data.files import DataFile, LocalFile
from pretrain.data.readers import READERS, format_of, read_passages, suffix_of
from pretrain.data.readers.base import WORD_BREAK, Reading, ReadOptions
from pretrain.data.store.source import is_store
from pretrain.errors import UserError
from pretrain.storage import compression, remote

SAMPLE_CHARACTERS = 2_000_000
_MOST_FILES = 8
_WHOLE_BYTES = 1 << 25
"""A file that cannot be cut is read whole up to this size."""
_STRETCH = 8
"""Decoders read ahead. So the bytes that a character takes are measured on this many times the sample."""
_BY_LINES = [READERS[name] for name in ("text", "jsonl", "csv", "pregenerated")]
_EPOCH = re.compile(r"epoch_\d+\.json.*")


def write_sample(files: Sequence[DataFile], options: ReadOptions, folder: Path) -> float:
    """Fill the folder from the starts of files spread over the source. Gives the fraction of an epoch that it holds."""
    if any(map(is_store, files)):
        raise UserError("A prepared store cannot be sampled beside other files.")
    if all(_EPOCH.fullmatch(file.parts[-1]) for file in files):
        files = files[:1]
    files = [file for file in files if file.size]
    if not files:
        raise UserError("The files are empty, or of unknown size.")
    chosen = files[:: -(-len(files) // _MOST_FILES)]
    total, covered = sum(file.size for file in chosen), 0.0
    folder.mkdir()
    for number, file in enumerate(chosen):
        characters = max(SAMPLE_CHARACTERS // 100, SAMPLE_CHARACTERS * file.size // total)
        reading = Reading(_local(file, 2 * _STRETCH * characters, folder.parent / "fetched"), options, str(file))
        found, stem = format_of(reading), folder / f"part{number}"
        if found in _BY_LINES:
            covered += _copy_lines(reading, characters, stem.with_suffix(suffix_of(file.parts[-1])))
        elif reading.path.stat().st_size < file.size or (found.records and file.size > _WHOLE_BYTES):
            raise UserError(f"{file} is too large to sample in its format, {found.name}.")
        elif found.passages:
            covered += _copy_records(reading, characters, stem.with_suffix(".jsonl"))
        else:
            (folder / file.parts[-1]).write_bytes(reading.path.read_bytes())
            covered += file.size
            break
    return covered / sum(file.size for file in files)


def _local(file: DataFile, start_bytes: int, folder: Path) -> Path:
    """Of a large remote file, only the start."""
    if isinstance(file, LocalFile):
        return file.path
    filesystem, path = remote.connect(file.file.url)
    most = _WHOLE_BYTES if file.size <= _WHOLE_BYTES else start_bytes

    def start() -> bytes:
        with filesystem.open(path, "rb") as stream:
            return stream.read(most)

    folder.mkdir(exist_ok=True)
    (copy := folder / file.parts[-1]).write_bytes(remote.retrying(file.file.url, start))
    return copy


def _copy_lines(reading: Reading, characters: int, target: Path) -> float:
    """Gives the stored bytes that they stand for."""
    is_table = target.suffix == ".csv"
    with reading.text() as file:
        text = file.read(characters) + file.readline(SAMPLE_CHARACTERS)
        while is_table and text.count('"') % 2 and len(text) < 2 * characters and (line := file.readline()):
            text += line  # a quoted cell spans lines
        is_compressed = reading.path.suffix.lower() in compression.SUFFIXES
        seen = len(text) + len(file.read(characters * (_STRETCH if is_compressed else 1)))
        consumed = reading.bytes_read
    target.write_bytes(codecs.BOM_UTF8 + text.encode())  # the mark overrules data.encoding
    return consumed * len(text) / max(seen, 1)


def _copy_records(reading: Reading, characters: int, target: Path) -> float:
    options, text, written, records = reading.options, "", 0, 0
    second = options.target_column or ("text_b" if options.needs_column == "label" else "target")
    with target.open("w", encoding="utf-8") as lines:
        for passage in (passages := read_passages(reading)):
            text += passage.text
            if not passage.ends_document:
                continue
            record = {
                options.words_column or options.text_column or "text": text.replace(WORD_BREAK, " "),
                second: passage.target,
                options.label_column or "label": passage.label,
            }
            print(json.dumps({name: value for name, value in record.items() if value is not None}), file=lines)
            text, written, records = "", written + len(text), records + 1
            if written >= characters:
                break
    if format_of(reading) is READERS["parquet"]:  # it is read a column at a time, so the place in the file says little
        rows = reading.library("pyarrow.parquet").read_metadata(reading.path).num_rows
        return reading.path.stat().st_size * records / max(rows, 1)
    seen = written
    for passage in passages:
        if (seen := seen + len(passage.text)) > _STRETCH * characters:
            break
    return reading.bytes_read * written / max(seen, 1)
