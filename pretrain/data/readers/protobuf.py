"""BERT examples in TensorFlow's TFRecord and OneFlow's OFRecord files, read without either library.

Both hold a length and then a protobuf map of named lists, for each example. TFRecord has a checksum after each.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import MAX_EXAMPLE_BYTES, Conventions, Record

OFRECORD_MAGIC = rb"(?s).{4}\0{4}\n"
"""A small length, and then the protobuf tag of the first entry."""

_Field = descriptor_pb2.FieldDescriptorProto


def is_tfrecord(head: bytes) -> bool:
    return head[8:12] == _checksum(head[:8])


def read_tfrecord(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    parse = _feature_parser({1: "bytes", 2: "float", 3: "int64"}, is_wrapped=True)

    def convert(checked: bytes) -> Record:
        if checked[-4:] != _checksum(payload := checked[:-4]):
            raise BadRecord("the record fails its checksum")
        return conventions.padded_pair(parse(payload))

    return reading.each("byte", _frames(reading, checksum_bytes=4), convert)


def read_ofrecord(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    parse = _feature_parser({1: "bytes", 2: "float", 3: "double", 4: "int32", 5: "int64"}, is_wrapped=False)
    return reading.each("byte", _frames(reading), lambda payload: conventions.padded_pair(parse(payload)))


def _frames(reading: Reading, checksum_bytes: int = 0) -> Iterator[tuple[int, bytes]]:
    for offset, file in reading.offsets():
        header = _read_exactly(reading, file, 8 + checksum_bytes, offset)
        if checksum_bytes and not is_tfrecord(header):
            raise reading.error(f"byte {offset:,}", "the record's length fails its checksum")
        yield offset, _read_exactly(reading, file, int.from_bytes(header[:8], "little") + checksum_bytes, offset)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _feature_parser(lists: Mapping[int, str], is_wrapped: bool) -> Callable[[bytes], dict[str, Any]]:
    """`lists` has the type of each field number of `Feature`. A wrapped record holds its map one level down."""
    file = descriptor_pb2.FileDescriptorProto(name="features.proto", syntax="proto3")

    def declare(name: str, *fields: tuple[str, int, str], repeated: bool = False) -> None:
        declared = file.message_type.add(name=name)
        for field, number, kind in fields:
            added = declared.field.add(name=field, number=number)
            added.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            added.type = getattr(_Field, f"TYPE_{kind.upper()}", _Field.TYPE_MESSAGE)
            if added.type == _Field.TYPE_MESSAGE:
                added.type_name = f".{kind}"

    for kind in lists.values():
        declare(f"{kind}List", ("value", 1, kind), repeated=True)
    declare("Feature", *((f"{kind}_list", number, f"{kind}List") for number, kind in lists.items()))
    declare("Entry", ("key", 1, "string"), ("value", 2, "Feature"))
    declare("Features", ("entries", 1, "Entry"), repeated=True)
    declare("Example", ("features", 1, "Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    record_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example" if is_wrapped else "Features"))

    def parse(payload: bytes) -> dict[str, Any]:
        try:
            record: Any = record_class.FromString(payload)
        except message.DecodeError:
            raise BadRecord("a corrupt record") from None
        entries = (record.features if is_wrapped else record).entries
        return {entry.key: list(values.value) for entry in entries for _, values in entry.value.ListFields()}

    return parse


def _read_exactly(reading: Reading, file: IO[bytes], size: int, offset: int) -> bytes:
    if size > MAX_EXAMPLE_BYTES:
        raise reading.error(f"byte {offset:,}", f"a record of {size:,} bytes, past the limit of {MAX_EXAMPLE_BYTES:,}")
    if len(content := file.read(size)) < size:
        raise reading.error(f"byte {offset:,}", "the record is cut short")
    return content
