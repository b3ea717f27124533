"""Detecting the task from a labelled file's first records. The majority decides, so that a bad record gets named."""

import itertools
import re
from contextlib import suppress
from dataclasses import replace

from pretrain.config.experiment import DataConfig
from pretrain.data.file_patterns import find_files
from pretrain.data.readers import conll, format_of, read_passages
from pretrain.data.readers.base import WORD_BREAK, Passage, Reading, ReadOptions
from pretrain.data.store.source import is_store
from pretrain.errors import UserError
from pretrain.objectives.task_metrics import marks_entities
from pretrain.storage.cache import Cache

_RECORDS = 2000
# A text may have as many words as its class's name by coincidence, and a table may have some blank rows.
_ENOUGH_SENTENCES = 10
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


def find_task(data: DataConfig) -> str:
    """The objective's name. What is wrong with the file is reported when the run reads it."""
    cache = Cache(data.cache)
    file = find_files(data.train, "data.train", cache.folder)[0]
    if is_store(file):
        raise UserError(f"{file} is a prepared store.", "Name its task in objective.name: cls, regression or tagging.")

    def reading(kind: str) -> Reading:
        options = replace(ReadOptions.of(data, "label", kind), skip_bad_records=False)
        return Reading(file.local(cache), options, str(file))

    if format_of(reading("any")).passages is conll.read:
        return "tagging"
    records = _first_records(reading("any"))
    if _has_tags(records, _first_records(reading("tags"))):
        return "tagging"
    numbers = [label for record in records if _NUMBER.fullmatch(label := str(record.label))]
    return "regression" if 2 * len(numbers) > len(records) and any(map(_has_fraction, numbers)) else "cls"


def _has_tags(records: list[Passage], tagged: list[Passage]) -> bool:
    """The same file, read as texts with any labels and as tagged sentences."""
    sentences = [tags for one in tagged if len(tags := str(one.label).split(WORD_BREAK)) > 1]
    if len(sentences) >= (_ENOUGH_SENTENCES if records else 2):
        return True
    if sentences and marks_entities(itertools.chain(*sentences)):
        return True
    fitting = sum(1 < len(str(record.label).split()) == len(record.text.split()) for record in records)
    return 2 * fitting > len(records)


def _has_fraction(number: str) -> bool:
    """With a decimal comma, it must be refused as a number, and not learned as a class."""
    try:
        return not float(number).is_integer()
    except ValueError:
        return "," in number


def _first_records(reading: Reading) -> list[Passage]:
    """Those before the first that is wrong."""
    records: list[Passage] = []
    with suppress(UserError):
        for passage in itertools.islice(read_passages(reading), _RECORDS):
            records += [passage] if passage.label else []
    return records
