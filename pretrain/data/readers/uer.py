"""UER's `dataset.pt`: a pickle an example. Nothing in it tells its kind, so that comes from the objective."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import MAX_EXAMPLE_BYTES, Conventions, Record, integers
from pretrain.storage.unpickling import RefusedPickle, load_plain


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    objective = conventions.objective
    if objective not in _KINDS:
        raise reading.error("byte 0", f"{objective} reads no UER files", f"Those of {', '.join(_KINDS)} are read.")
    reading.details.append(f"made for {objective}")

    def convert(fields: Any) -> Record:
        try:
            return _KINDS[objective](fields, conventions)
        except (TypeError, ValueError):
            remedy = "Set objective.name to the --data_processor (or --target) that the file was made with."
            raise BadRecord(f"not an example of UER's {objective}", remedy) from None

    return reading.each("byte", _pickles(reading), convert)


def _mlm(fields: Any, conventions: Conventions) -> Record:
    ids, *masks, (length,) = fields
    return conventions.record(_unpadded(ids, length), *_masks(masks))


def _bert(fields: Any, conventions: Conventions) -> Record:
    ids, *masks, label, (end_a, end_b) = fields
    if not isinstance(label, int) or not isinstance(end_a, int) or not 0 < end_a <= end_b:
        raise ValueError
    positions, labels = _masks(masks)
    return conventions.record(_unpadded(ids, end_b), positions, labels, end_a, label)


_KINDS: dict[str, Callable[[Any, Conventions], Record]] = {"mlm": _mlm, "bert": _bert}


def _unpadded(sequence: Any, length: int) -> np.ndarray:
    """The current layout has the ids and a count of padding, the old one the padded ids."""
    ids, _ = sequence if isinstance(sequence, tuple) else (sequence, None)
    if not 0 <= length <= len(ids) or (isinstance(sequence, tuple) and length != len(ids)):
        raise ValueError
    return integers(ids[:length])


def _masks(fields: list[Any]) -> tuple[Any, Any]:
    """A file for dynamic masking lacks the field."""
    if not fields:
        return None, None
    (pairs,) = fields
    return [position for position, _ in pairs], [label for _, label in pairs]


def _pickles(reading: Reading) -> Iterator[tuple[int, Any]]:
    with reading.content() as file:
        while file.peek(1):
            offset = file.tell()
            try:
                yield offset, load_plain(file, MAX_EXAMPLE_BYTES)
            except RefusedPickle as error:
                raise reading.error(f"byte {offset:,}", str(error)) from None
