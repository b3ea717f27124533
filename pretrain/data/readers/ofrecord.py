"""OneFlow's OFRecord parts: a length and a payload, with the fields of Google's examples."""

from collections.abc import Iterator

from pretrain.data.readers.base import Reading
from pretrain.data.readers.examples import Conventions, Record
from pretrain.data.readers.features import feature_parser, read_exactly

MAGIC = rb"(?s).{4}\0{4}\n"
"""A small length, and then the protobuf tag of the first entry."""


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    parse = feature_parser({1: "bytes", 2: "float", 3: "double", 4: "int32", 5: "int64"}, is_wrapped=False)
    return reading.each("byte", _frames(reading), lambda payload: conventions.padded_pair(parse(payload)))


def _frames(reading: Reading) -> Iterator[tuple[int, bytes]]:
    for offset, file in reading.offsets():
        length = int.from_bytes(read_exactly(reading, file, 8, offset), "little")
        yield offset, read_exactly(reading, file, length, offset)
