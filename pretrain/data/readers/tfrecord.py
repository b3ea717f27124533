"""Google's TFRecord files of BERT examples: a length, a payload, and a checksum after each."""

from collections.abc import Iterator

import google_crc32c

from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import Conventions, Record
from pretrain.data.readers.features import feature_parser, read_exactly


def is_header(head: bytes) -> bool:
    return head[8:12] == _checksum(head[:8])


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    parse = feature_parser({1: "bytes", 2: "float", 3: "int64"}, is_wrapped=True)

    def convert(checked: bytes) -> Record:
        if checked[-4:] != _checksum(payload := checked[:-4]):
            raise BadRecord("the record fails its checksum")
        return conventions.padded_pair(parse(payload))

    return reading.each("byte", _frames(reading), convert)


def _frames(reading: Reading) -> Iterator[tuple[int, bytes]]:
    for offset, file in reading.offsets():
        if not is_header(header := read_exactly(reading, file, 12, offset)):
            raise reading.error(f"byte {offset:,}", "the record's length fails its checksum")
        yield offset, read_exactly(reading, file, int.from_bytes(header[:8], "little") + 4, offset)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
