"""Parquet. Only the needed columns are read, a few rows at a time."""

from collections.abc import Iterator

from pretrain.data.readers.arrow import ROWS, needed_columns, read_batches
from pretrain.data.readers.base import Passage, Reading
from pretrain.storage.compression import check_expansion


def read(reading: Reading) -> Iterator[Passage]:
    parquet = reading.library("pyarrow.parquet")
    with reading.by_library("Parquet") as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(reading.name, reading.path.stat().st_size, sum(group.total_byte_size for group in groups))
        rows = 0
        batches = table.iter_batches(ROWS, columns=needed_columns(reading, table.schema_arrow), use_threads=False)
        for passage in read_batches(reading, batches):
            rows += passage.ends_document
            yield passage
        if rows + reading.skipped != table.metadata.num_rows:
            raise reading.error(f"row {rows + reading.skipped:,}", f"it should have {table.metadata.num_rows:,} rows")
