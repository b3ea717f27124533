"""UER's `dataset.pt`: one pickle per example. The file does not say how they are laid out, so the objective does."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pretrain.data.readers.base import BadRecord, Reading
from pretrain.data.readers.examples import MAX_EXAMPLE_BYTES, Conventions, NotIntegers, Record, integers
from pretrain.storage.unpickling import RefusedPickle, load_plain


def read(reading: Reading, conventions: Conventions) -> Iterator[Record]:
    objective = conventions.objective
    if objective not in _KINDS:
        raise reading.error("byte 0", f"{objective} reads no UER files", f"Those of {', '.join(_KINDS)} are read.")
    reading.made_for = objective

    def convert(fields: Any) -> Record:
        try:
            return _KINDS[objective](fields, conventions)
        except (TypeError, ValueError, NotIntegers):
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
    return conventions.record(_unpadded(ids, end_b), *_masks(masks), end_a, label)


def _lm(fields: Any, conventions: Conventions) -> Record:
    sequence, _ = fields
    ids = _trimmed(sequence, conventions)
    return conventions.record(ids)._replace(predictions=max(0, len(ids) - 1))


def _bilm(fields: Any, conventions: Conventions) -> Record:
    sequence, _forward, _backward, _ = fields  # the targets follow from the ids
    ids = _trimmed(sequence, conventions)
    return conventions.record(ids)._replace(predictions=2 * len(ids))


def _prefixlm(fields: Any, conventions: Conventions) -> Record:
    sequence, targets, (end_a, end_b) = fields
    if not isinstance(targets, list) or not 0 < end_a <= end_b:
        raise ValueError
    # A truncated record still has the target of its last position, so the ids alone do not give them all.
    record = conventions.with_target(_unpadded(sequence, end_b), targets[:end_b])
    return record._replace(second_segment=end_a, predictions=int(np.count_nonzero(integers(targets[:end_b]))))


def _source_and_target(fields: Any, conventions: Conventions) -> Record:
    source, target, _ = fields
    return conventions.with_target(_trimmed(source, conventions), _trimmed(target, conventions))


def _cls(fields: Any, conventions: Conventions) -> Record:
    sequence, *masks, label, sizes = fields
    if not isinstance(label, int) or (masks and conventions.objective == "cls"):
        raise ValueError
    # The current layout has the segments' lengths; the old one a 1 or a 2 for each token.
    lengths = sizes if isinstance(sequence, tuple) else [list(sizes).count(1), list(sizes).count(2)]
    return conventions.record(_unpadded(sequence, sum(lengths)), *_masks(masks), lengths[0] if lengths else 0, label)


_KINDS: dict[str, Callable[[Any, Conventions], Record]] = {
    **dict.fromkeys(["mlm", "t5", "electra"], _mlm),
    **dict.fromkeys(["bert", "albert"], _bert),
    **dict.fromkeys(["cls", "cls_mlm"], _cls),
    **dict.fromkeys(["mt", "gsg", "bart"], _source_and_target),
    "lm": _lm,
    "bilm": _bilm,
    "prefixlm": _prefixlm,
}


def _trimmed(sequence: Any, conventions: Conventions) -> np.ndarray:
    """Strip the padding from unmasked ids, in which the padding id occurs nowhere else."""
    if isinstance(sequence, tuple):
        ids, _ = sequence
        return integers(ids)
    ids = integers(sequence)
    return ids[: 1 + np.flatnonzero(ids != conventions.vocabulary.pad_id).max(initial=-1)]


def _unpadded(sequence: Any, length: int) -> np.ndarray:
    """The current layout has the ids and a count of padding, the old one the padded ids."""
    ids, _ = sequence if isinstance(sequence, tuple) else (sequence, None)
    if not 0 <= length <= len(ids) or (isinstance(sequence, tuple) and length != len(ids)):
        raise ValueError
    return integers(ids[:length])


def _masks(fields: list[Any]) -> tuple[Any, Any]:
    """The masked positions and their labels. A file for dynamic masking has neither."""
    if not fields:
        return None, None
    (pairs,) = fields
    return [position for position, _ in pairs], [label for _, label in pairs]


def _pickles(reading: Reading) -> Iterator[tuple[int, Any]]:
    for offset, file in reading.offsets():
        try:
            yield offset, load_plain(file, MAX_EXAMPLE_BYTES)
        except RefusedPickle as error:
            raise reading.error(f"byte {offset:,}", str(error)) from None
