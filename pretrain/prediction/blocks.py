"""Predicting a block of records at a time, which bounds the memory.

A rank takes whole blocks, so the micro-batches, and with them the rounding, do not depend on the number of ranks.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pretrain.evaluation.evaluator import Evaluator
from pretrain.prediction.output import as_line
from pretrain.prediction.records import Record
from pretrain.prediction.tasks.base import Predictor, Prepared

FLAGS = ("empty", "truncated", "not_finite", "error")
"""The keys that only an unusual record has."""
_BLOCK_RECORDS = 512
_BLOCK_CHARACTERS = 1 << 19


class Block(NamedTuple):
    lines: list[str]
    flags: Counter[str]


def predicted_blocks(records: Iterable[Record], predictor: Predictor, evaluator: Evaluator) -> Iterator[Block]:
    """Every rank reads all the records, and gets all the blocks in order."""
    ranks, blocks = evaluator.ranks, _blocks(records)
    while True:
        with ranks.together():
            own: list[Record] = []
            for rank, block in enumerate(itertools.islice(blocks, ranks.size)):
                own = block if rank == ranks.rank else own
            readable = [record for record in own if not record.error]
            prepared = predictor.prepare(readable) if readable else []
        if not any(ranks.gather(bool(own))):
            return
        examples = [example for one in prepared for example in one.examples]
        outputs = iter(evaluator.for_own(examples, functools.partial(predictor.outputs, evaluator.model)))
        predicted = (
            _fields(predictor, record, one, list(itertools.islice(outputs, len(one.examples))))
            for record, one in zip(readable, prepared, strict=True)
        )
        entries = [{**record.key, **({"error": record.error} if record.error else next(predicted))} for record in own]
        flags = Counter(flag for entry in entries for flag in FLAGS if flag in entry)
        yield from ranks.gather(Block(list(map(as_line, entries)), flags))


def _blocks(records: Iterable[Record]) -> Iterator[list[Record]]:
    block, characters = [], 0
    for record in records:
        block.append(record)
        characters += len(record.text) + len(record.second)
        if len(block) >= _BLOCK_RECORDS or characters >= _BLOCK_CHARACTERS:
            yield block
            block, characters = [], 0
    if block:
        yield block


def _fields(predictor: Predictor, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
    flags = {"empty": prepared.is_empty, "truncated": prepared.is_truncated}
    flags["not_finite"] = not all(np.isfinite(output).all() for output in outputs)
    return predictor.fields(record, prepared, outputs) | {flag: True for flag, is_set in flags.items() if is_set}
