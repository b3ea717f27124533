"""Arrow files and streams, as `datasets` saves them."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from pretrain.data.readers.base import BadRecord, Passage, Reading
from pretrain.data.readers.columns import choose_columns, documents
from pretrain.storage.compression import check_expansion

ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read(reading: Reading) -> Iterator[Passage]:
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
        names = needed_columns(reading, source.schema)
        yield from read_batches(reading, (batch.select(names) for batch in batches))


def needed_columns(reading: Reading, schema: Any) -> list[str]:
    like_a_record = {field.name: "words" if "string" in str(field.type) else 0 for field in schema}
    try:
        names = [name for name in choose_columns(like_a_record, reading.options) if name]
    except BadRecord as bad:
        raise reading.error("its columns", str(bad), bad.remedy, bad.kind) from None
    return list(dict.fromkeys(names))


def read_batches(reading: Reading, batches: Iterable[Any]) -> Iterator[Passage]:
    def rows() -> Iterator[dict[str, Any]]:
        size, expanded = reading.path.stat().st_size, 0
        for batch in batches:
            batch.validate(full=True)  # pyarrow trusts a file's offsets otherwise
            check_expansion(reading.name, size, expanded := expanded + batch.nbytes)
            for first in range(0, batch.num_rows, ROWS):
                yield from batch.slice(first, ROWS).to_pylist()

    return documents(reading, "row", enumerate(rows(), 1))
