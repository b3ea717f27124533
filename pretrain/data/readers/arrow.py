"""Parquet, and Arrow files and streams as `datasets` saves them. The needed columns are read a few rows at a time."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from pretrain.data.readers.base import BadRecord, Passage, Reading
from pretrain.data.readers.columns import choose_columns, documents
from pretrain.storage.compression import check_expansion

_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow(reading: Reading) -> Iterator[Passage]:
    ipc = reading.library("pyarrow.ipc")
    with reading.by_library("Arrow") as file:
        if file.peek(6).startswith(b"ARROW1"):
            source = ipc.open_file(file)
            batches = map(source.get_batch, range(source.num_record_batches))
        else:
            file.seek(-len(_END_OF_STREAM), os.SEEK_END)
            if file.read() != _END_OF_STREAM:
                raise reading.error(f"byte {file.tell():,}", "cut short: the stream has no end marker")
            file.seek(0)
            source = batches = ipc.open_stream(file)
        names = _needed_columns(reading, source.schema)
        yield from _read_batches(reading, (batch.select(names) for batch in batches))


def read_parquet(reading: Reading) -> Iterator[Passage]:
    parquet = reading.library("pyarrow.parquet")
    with reading.by_library("Parquet") as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(reading.name, reading.path.stat().st_size, sum(group.total_byte_size for group in groups))
        rows = 0
        batches = table.iter_batches(_ROWS, columns=_needed_columns(reading, table.schema_arrow), use_threads=False)
        for passage in _read_batches(reading, batches):
            rows += passage.ends_document
            yield passage
        if rows + reading.skipped != table.metadata.num_rows:
            raise reading.error(f"row {rows + reading.skipped:,}", f"it should have {table.metadata.num_rows:,} rows")


def _needed_columns(reading: Reading, schema: Any) -> list[str]:
    like_a_record = {field.name: "words" if "string" in str(field.type) else 0 for field in schema}
    try:
        names = [name for name in choose_columns(like_a_record, reading.options) if name]
    except BadRecord as bad:
        raise reading.error("its columns", str(bad), bad.remedy, bad.kind) from None
    return list(dict.fromkeys(names))


def _read_batches(reading: Reading, batches: Iterable[Any]) -> Iterator[Passage]:
    def rows() -> Iterator[dict[str, Any]]:
        size, expanded = reading.path.stat().st_size, 0
        for batch in batches:
            batch.validate(full=True)  # pyarrow trusts a file's offsets otherwise
            check_expansion(reading.name, size, expanded := expanded + batch.nbytes)
            for first in range(0, batch.num_rows, _ROWS):
                yield from batch.slice(first, _ROWS).to_pylist()

    return documents(reading, "row", enumerate(rows(), 1))
