"""Turning records with fields into documents."""

import itertools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pretrain.data.readers import base, pairs, squad
from pretrain.data.readers.base import ALL_FIELDS, WORD_BREAK, BadRecord, Passage, Reading, ReadOptions, passages_of
from pretrain.data.readers.column_choice import (
    Columns,
    Survey,
    choose,
    field_like,
    is_settled,
    label_among,
    listed,
    named,
    plain,
)
from pretrain.data.readers.label_sets import classes_in, flagged_in
from pretrain.data.readers.label_values import as_written, class_in, number_in, tags_in
from pretrain.data.readers.text_values import document_in, words_in
from pretrain.errors import DataSettingNeeded, UserError

_LABEL_READERS = {"number": number_in, "classes": classes_in, "any": as_written}
_OWN_LAYOUTS = {"answers": squad.questions, "pairs": pairs.pairs}
_RECORDS_AHEAD = 1000
_CHARACTERS_AHEAD = 1 << 22

Parsed = dict[str, Any] | BadRecord
"""A bad record is reported in its turn, not when it is read ahead."""


def choose_columns(record: Mapping[str, Any], options: ReadOptions) -> Columns:
    """The names of the text, the second text and the label, for a file in which all records are like this one."""
    return choose(Survey([record]), options)


def columns_to_read(reading: Reading, holds_text: Mapping[str, bool]) -> tuple[list[str], str | None]:
    """For a format that reads by column: those that `documents` needs to choose among them, and the label's."""
    options = reading.options
    if options.label_kind in _OWN_LAYOUTS:
        return list(holds_text), None
    if options.label_kind == "classes":  # any column may be a class's
        with suppress(BadRecord):
            return list(holds_text), label_among(holds_text, options)
        return list(holds_text), None
    try:
        if is_settled(holds_text, options):
            return choose_columns(dict.fromkeys(holds_text, ""), options).names, None
        label = label_among(holds_text, options)
    except BadRecord as bad:
        raise reading.error("its columns", str(bad), bad.remedy, bad.kind) from None
    wanted = {plain(name) for name in (options.text_column, options.target_column, label) if name}
    return [name for name, is_text in holds_text.items() if is_text or plain(name) in wanted] or list(holds_text), label


def filter_columns(names: Iterable[str], options: ReadOptions) -> list[str]:
    """For a format that reads by column: those that `options.fields` asks for."""
    wanted = set(map(plain, options.fields))
    return [name for name in names if ALL_FIELDS[0] in wanted or plain(name) in wanted]


def fields_of(record: Mapping[str, Any], options: ReadOptions) -> Mapping[str, Any] | None:
    """Each field that is asked for and is there, under the name by which it was asked for."""
    if not options.fields:
        return None
    found = dict(record) if ALL_FIELDS[0] in options.fields else {}
    for name in options.fields:
        if name in record:
            found[name] = record[name]
        elif name not in ALL_FIELDS and plain(name) in map(plain, record):
            found[name] = record[named(record, name, "data.filters")]
    return found


def documents(
    reading: Reading,
    unit: str,
    items: Iterable[tuple[int, Any]],
    parse: Callable[[Any], Any] = lambda item: item,
    only_for_filters: Collection[str] = (),
) -> Iterator[Passage]:
    """One document per record. The fields `only_for_filters` play no part in the choice of the text.

    So that a file is read only once, its start proposes the fields, and all its records must confirm them in the end.
    """
    if read := _OWN_LAYOUTS.get(str(reading.options.label_kind)):
        yield from read(reading, unit, items, parse, lambda record: fields_of(record, reading.options))
        return
    options = reading.options
    survey = Survey(ignored=only_for_filters, counts_flags=options.label_kind == "classes")
    columns: Columns | None = None

    def parsed(item: Any) -> Parsed:
        try:
            record = parse(item)
        except BadRecord as bad:
            return bad
        is_object = isinstance(record, dict)
        return record if is_object else BadRecord("not a JSON object", 'Each record must look like {"text": "..."}.')

    def texts(record: Parsed) -> tuple[str, str | None, str | None, Mapping[str, Any] | None]:
        nonlocal columns
        if isinstance(record, BadRecord):
            raise record
        if not columns:
            columns = choose(survey, options)
            reading.text_column, reading.label_column = columns.text, columns.label
            roles = zip(("text", "second text", "label"), columns, strict=False)
            reading.details += [f"{role} in {field[:30]!r}" for role, field in roles if field]
            if columns.flags and not columns.label:
                reading.class_names = [unicodedata.normalize("NFC", name.strip()) for name in columns.flags]
                reading.details.append(f"a column for each of {len(columns.flags):,} classes: {listed(columns.flags)}")
        return *_values(record, columns, options), fields_of(record, options)

    records = ((number, parsed(item)) for number, item in items)
    for values in reading.each(unit, _surveyed(records, survey, options), texts):
        yield from passages_of(*values)
    try:
        if columns and (final := choose(survey, options)) != columns:
            first, later = (listed(one.names) for one in (columns, final))
            problem = f"its first records suggest {first}, but all of them {later}"
            remedy = "Name the fields in data.text_column, data.target_column and data.label_column."
            raise BadRecord(problem, remedy, DataSettingNeeded)
    except BadRecord as bad:
        raise reading.error("its fields", str(bad), bad.remedy, bad.kind) from None


def _surveyed(
    items: Iterator[tuple[int, Parsed]], survey: Survey, options: ReadOptions
) -> Iterator[tuple[int, Parsed]]:
    """The same items, each after it is in the survey. The first ones are held back until it has seen enough."""
    held, is_holding = [], True
    try:
        for count, entry in enumerate(items):
            if not isinstance(entry[1], BadRecord):
                survey.add(entry[1])
            held.append(entry)
            if is_settled(survey.fields, options):
                break
            is_holding = is_holding and count < _RECORDS_AHEAD and survey.characters < _CHARACTERS_AHEAD
            if not is_holding:
                yield from held
                held.clear()
    except UserError:  # the file is broken there, but an earlier record may be too
        yield from held
        raise
    yield from itertools.chain(held, items)


def _values(record: Mapping[str, Any], columns: Columns, options: ReadOptions) -> tuple[str, str | None, str | None]:
    """The text, the second text and the label."""
    name, target, label = (one and field_like(record, one) for one in columns[:3])
    assert name is not None
    answer = None
    if label and options.label_kind == "tags":
        text, answer = tagged(words_in(record, name), tags_in(record, label))
    else:
        is_listed = options.words_column or (options.label_kind == "tags" and isinstance(record[name], list))
        text = WORD_BREAK.join(words_in(record, name)) if is_listed else document_in(record, name)
        if columns.flags:
            answer = flagged_in(record, [label] if label else columns.flags, is_list=bool(label))
        elif label:
            answer = _LABEL_READERS.get(str(options.label_kind), class_in)(record, label)
    return text, document_in(record, target) if target else "" if options.has_targets else None, answer


def tagged(words: Sequence[str], tags: Sequence[str]) -> tuple[str, str]:
    """A sentence as a passage's text and label."""
    if len(words) != len(tags):
        raise BadRecord(f"{len(words):,} words, but {len(tags):,} tags")
    text = WORD_BREAK.join(word.replace(WORD_BREAK, " ") for word in words)
    if len(text) > base.PASSAGE_CHARACTERS:
        raise BadRecord(f"a sentence of {len(words):,} words", "Split it. In CoNLL, a blank line ends a sentence.")
    return text, WORD_BREAK.join(tags)
