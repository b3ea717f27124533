"""Med-UniC's arrays of `{"tokens": [word pieces]}`: documents that are tokenized, but neither masked nor wrapped."""

from collections.abc import Iterator
from typing import Any

from pretrain.data.readers import json_document
from pretrain.data.readers.base import Reading
from pretrain.data.readers.examples import Conventions, Record


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    def convert(item: Any) -> Record:
        return Record(conventions.ids_of(item.get("tokens") if isinstance(item, dict) else None))

    return reading.each("line", json_document.records(reading), convert)
