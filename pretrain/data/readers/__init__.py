"""One module a file format."""

import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from pretrain.data.readers import json_lines, plain_text
from pretrain.data.readers.base import Passage, ReadOptions

Reader = Callable[[Path, ReadOptions], Iterator[Passage]]

READERS: dict[str, Reader] = {
    ".txt": plain_text.read,
    ".jsonl": json_lines.read,
    ".ndjson": json_lines.read,
}


def format_of(path: Path) -> str | None:
    return suffix if (suffix := path.suffix.lower()) in READERS else None


def read_passages(path: Path, options: ReadOptions) -> Iterator[Passage]:
    for text, ends_document in READERS[path.suffix.lower()](path, options):
        yield Passage(unicodedata.normalize("NFC", text), ends_document)
