"""Detecting the task from all the labels of the training data. The majority decides, so a bad record gets named."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pretrain.config.experiment import DataConfig
from pretrain.data.file_patterns import find_files
from pretrain.data.readers import conll, format_of, read_passages
from pretrain.data.readers.base import WORD_BREAK, Passage, Reading, ReadOptions
from pretrain.data.readers.column_choice import plain
from pretrain.data.readers.label_sets import repeats_a_class
from pretrain.data.readers.squad import BadQuestion, Question
from pretrain.data.store.bundles import is_store
from pretrain.errors import UserError
from pretrain.objectives.classes import joins_labels
from pretrain.objectives.entity_tags import marks_entities
from pretrain.storage.cache import Cache

TASKS = "cls, multilabel, regression, tagging or qa"

# A text may have as many words as its class's name by coincidence, and a table may have some blank rows.
_ENOUGH_SENTENCES = 10
_ENOUGH_VALUES = 20
_ENOUGH_SETS = 0.01
"""A smaller fraction of records with several classes may be mistakes, which the run then names."""
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
_MEASURE = re.compile(r"(.*[_ ])?(score|rating|star)s?", re.IGNORECASE)


def find_task(data: DataConfig) -> str:
    """The objective's name. What is wrong with a file is reported when the run reads it."""
    cache = Cache(data.cache)
    files = find_files(data.train, "data.train", cache.folder)
    if stores := list(filter(is_store, files)):
        remedy = f"Name its task in objective.name: {TASKS}."
        raise UserError(f"{stores[0]} is a prepared store.", remedy)

    def readings(kind: str, skips: bool) -> list[Reading]:
        options = replace(ReadOptions.of(data, "label", kind), skip_bad_records=skips)
        return [Reading(file.local(cache), options, str(file)) for file in files]

    tables = readings("any", skips=True)
    if _has_questions(readings("answers", skips=False)[0], readings("any", skips=False)[0]):
        return "qa"
    if any(format_of(table).passages is conll.read for table in tables):
        return "tagging"
    labels: Counter[str] = Counter()
    fitting = 0
    for record in readable_records(tables):
        labels[label := unicodedata.normalize("NFKC", str(record.label))] += 1
        fitting += 1 < len(label.split()) == len(record.text.split())
    if 2 * fitting > labels.total() or _has_tags(readings("tags", skips=False), bool(labels)):
        return "tagging"
    if not labels and _has_flags(readings("classes", skips=True)):
        return "multilabel"
    lists = _listing_labels(labels, bool(data.class_names))
    if lists and lists.total() >= _ENOUGH_SETS * labels.total():
        are_tags = 2 * sum(lists[label] for label in filter(repeats_a_class, lists)) > lists.total()
        return "tagging" if are_tags else "multilabel"  # the run then names the tags that do not fit their words
    numbers = list(filter(_NUMBER.fullmatch, labels))
    is_named = data.class_names or any(table.class_names for table in tables)
    if is_named or 2 * sum(labels[number] for number in numbers) <= labels.total():
        return "cls"
    if any(map(_has_fraction, numbers)):
        _refuse_lists(numbers, tables[0])
        return "regression"
    _refuse_measures(numbers, labels.total(), tables[0])
    return "cls"


def _has_questions(reading: Reading, as_table: Reading) -> bool:
    """A labelled pair may have the same columns. So a label wins, and other names than `answers` need an answer."""
    if reading.options.label_column is None and next(readable_records([as_table]), None):
        return False
    is_named_so = plain(reading.options.label_column or "answers") == "answers"
    try:
        first = next(read_passages(reading), None)
    except UserError as error:
        return is_named_so and isinstance(error, BadQuestion)
    return first is not None and (is_named_so or bool(Question.from_label(str(first.label)).answers))


def _has_tags(readings: Sequence[Reading], has_texts: bool) -> bool:
    """Whether the files start with tagged sentences. `has_texts` is whether they also read as labelled texts."""
    sentences, are_entities = 0, True
    for record in readable_records(readings):
        if len(tags := str(record.label).split(WORD_BREAK)) > 1:
            sentences, are_entities = sentences + 1, are_entities and marks_entities(tags)
        if sentences >= (_ENOUGH_SENTENCES if has_texts else 2):
            return True
    return bool(sentences) and are_entities


def _listing_labels(labels: Counter[str], are_named: bool) -> Counter[str]:
    """Those that are lists, or join others. `3,5` may be a number, and `data.class_names` may name `a|b`."""

    def is_joined(label: str) -> bool:
        return not are_named and joins_labels(label, labels.keys()) and not _NUMBER.fullmatch(label)

    return Counter({label: count for label, count in labels.items() if WORD_BREAK in label or is_joined(label)})


def _has_flags(readings: Sequence[Reading]) -> bool:
    """Whether the files have a column of 0 and 1 for each class."""
    counts = {len(str(record.label).split()) for record in readable_records(readings)}
    if len(readings[0].class_names) < 2:
        return False
    if counts <= {0, 1}:
        raise UserError(
            f"{readings[0].name} has several columns of 0 and 1, but no record has a 1 in two of them.",
            "Set objective.name: multilabel to predict each. For one class a record, name it in a column `label`.",
        )
    return True


def _has_fraction(number: str) -> bool:
    """With a decimal comma, it is a number, and must not be learned as a class."""
    try:
        return not float(number).is_integer()
    except ValueError:
        return "," in number


def _refuse_lists(numbers: Sequence[str], table: Reading) -> None:
    if any("," in number for number in numbers) and not _MEASURE.fullmatch(table.label_column or ""):
        raise UserError(
            f"The labels of {table.name} have commas, which may mark fractions or join several classes.",
            "Set objective.name: regression for numbers, or multilabel for classes.",
        )


def _refuse_measures(numbers: Sequence[str], records: int, table: Reading) -> None:
    """Integers are classes, unless their column is named as a measure is, or they are scattered and hardly repeat."""
    values = {float(number) for number in numbers if number.count(".") < 2}
    is_scattered = len(values) > max(_ENOUGH_VALUES, records / 2) and max(values) - min(values) > 2 * len(values)
    if is_scattered or (len(values) > 2 and _MEASURE.fullmatch(table.label_column or "")):
        raise UserError(
            f"The labels of {table.name} are {len(values):,} different integers, which may be classes or amounts.",
            "Set objective.name: cls to predict one of them, or regression to predict a number.",
        )


def readable_records(readings: Iterable[Reading]) -> Iterator[Passage]:
    """Those with a text and a label, in each file up to an error. With several classes, the label may be empty."""
    for reading in readings:
        may_be_empty = reading.options.label_kind == "classes"
        with suppress(UserError):
            for passage in read_passages(reading):
                if passage.text and passage.ends_document and (passage.label or may_be_empty):
                    yield passage
