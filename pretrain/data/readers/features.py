"""Parsing the protobuf records of TensorFlow and OneFlow, which are maps of named lists, without either library."""

from collections.abc import Callable, Mapping
from typing import IO, Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import MAX_EXAMPLE_BYTES

_Field = descriptor_pb2.FieldDescriptorProto


def feature_parser(lists: Mapping[int, str], is_wrapped: bool) -> Callable[[bytes], dict[str, Any]]:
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


def read_exactly(reading: Reading, file: IO[bytes], size: int, offset: int) -> bytes:
    if size > MAX_EXAMPLE_BYTES:
        raise reading.error(f"byte {offset:,}", f"a record of {size:,} bytes, past the limit of {MAX_EXAMPLE_BYTES:,}")
    if len(content := file.read(size)) < size:
        raise reading.error(f"byte {offset:,}", "the record is cut short")
    return content
