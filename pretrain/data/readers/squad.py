"""Questions with answers in a context: SQuAD's nested layout, or a record for each question as `datasets` has them."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pretrain.data.readers.base import NO_COLUMN, BadRecord, Passage, Reading
from pretrain.data.readers.column_choice import named, plain
from pretrain.errors import DataSettingNeeded

_NESTED = ("data", "paragraphs", "qas")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LAYOUT = 'Write them as {"text": ["Oslo"], "answer_start": [13]}, in JSON Lines or Parquet.'

Record = Mapping[str, Any]


class BadQuestion(DataSettingNeeded):
    """A record has a context, a question and answers, but one of them is wrong."""


class Question(NamedTuple):
    """What a record's label holds. Its tokens are the context's, and its second text is the question."""

    title: str
    context: str
    answers: list[tuple[int, str]]
    """Each one's first character and its text. There is none if the context does not answer the question."""
    tokens: tuple[int, int] | None = None
    """The first answer's first and last token in the context, once that is tokenized."""

    def to_label(self) -> str:
        return json.dumps(self._asdict())  # in ASCII, so that normalizing a label moves no answer

    @classmethod
    def from_label(cls, label: str) -> "Question":
        return cls(**json.loads(label))


def flat_records(record: Any) -> Iterator[Record]:
    """A record for each question in a file, an article or a paragraph. It also has the fields of what holds it."""
    if not isinstance(record, dict):
        raise BadRecord("not a JSON object")
    if not (nested := next((name for name in record if plain(name) in _NESTED and _is_list(record[name])), None)):
        yield record
        return
    outer = {name: value for name, value in record.items() if name != nested and plain(name) != "id"}
    for inner in record[nested]:
        yield from (outer | dict(one) for one in flat_records(inner))


def questions(
    reading: Reading,
    unit: str,
    items: Iterable[tuple[int, Any]],
    parse: Callable[[Any], Any],
    fields_of: Callable[[Record], Record | None],
) -> Iterator[Passage]:
    """A document for each question. A context stays exactly as it is, since answers are counted in its characters."""
    options, numbers = reading.options, itertools.count(1)
    question_column = None if options.target_column == NO_COLUMN else options.target_column

    def as_passage(record: Record) -> Passage:
        number, by_name = next(numbers), {plain(name): value for name, value in record.items()}
        context = record[named(record, options.text_column or "context", "data.text_column")]
        asked = record[named(record, question_column or "question", "data.target_column")]
        is_impossible, answers = by_name.get("is_impossible"), []
        if not options.ignores_labels and (not is_impossible or "answers" in by_name):
            answers = record[named(record, options.label_column or "answers", "data.label_column")]
        try:
            context, asked = _text(context, "context"), _text(asked, "question").strip()
            if options.ignores_labels:
                return Passage(context, True, asked, None, fields_of(record))
            if not (context.strip() and asked):
                raise BadRecord(f"its {'context' if asked else 'question'} is empty")
            found = _answers(answers, context)
            if is_impossible == bool(found):
                raise BadRecord(f"is_impossible is {json.dumps(is_impossible)}, but it has {len(found)} answers")
        except BadRecord as bad:
            name = f"number {number:,}" if by_name.get("id") is None else repr(str(by_name["id"])[:50])
            raise BadRecord(f"in question {name}, {bad}", bad.remedy, BadQuestion) from None
        label = Question(str(by_name.get("title") or ""), context, found).to_label()
        return Passage(context, True, asked, label, fields_of(record))

    def flattened(numbered: tuple[int, Any]) -> list[tuple[int, Record]]:
        return [(numbered[0], record) for record in flat_records(parse(numbered[1]))]

    reading.details.append("questions and their contexts")
    records = reading.each(unit, ((item[0], item) for item in items), flattened)
    return reading.each(unit, itertools.chain.from_iterable(records), as_passage)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, dict) for one in value[:1])


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"its {what} is not text")
    return value if value.isascii() else _SURROGATE.sub("\ufffd", value)  # no tokenizer takes half of a pair


def _answers(answers: Any, context: str) -> list[tuple[int, str]]:
    """Without the white space around them. An empty one stands for none."""
    found = []
    for start, text in _pairs(answers):
        if not (text := _text(text, "answer")).strip():
            continue
        if not re.fullmatch(r"\d{1,15}(\.0)?", str(start)):
            raise BadRecord("an answer_start is not a whole number from 0 up")
        if not context.startswith(text, start := int(float(start))):
            places = [match.start() for match in re.finditer(re.escape(text), context)]
            nearest = min(places, key=lambda place: abs(place - start), default=None)
            truth = "the context does not have that text" if nearest is None else f"its text is at {nearest:,}"
            remedy = "answer_start counts the context's characters from 0. Fix it, or set data.skip_bad_records."
            raise BadRecord(f"an answer_start is {start:,}, but {truth}", remedy)
        found.append((start + len(text) - len(text.lstrip()), text.strip()))
    return found


def _pairs(answers: Any) -> list[tuple[Any, Any]]:
    """SQuAD has a list of objects, and `datasets` an object of lists."""
    pairs: list[tuple[Any, Any]] = []
    for entry in answers if isinstance(answers, list) else [answers]:
        fields = {plain(name): value for name, value in entry.items()} if isinstance(entry, dict) else {}
        if not fields.keys() >= {"answer_start", "text"}:
            raise BadRecord("its answers do not have the fields text and answer_start", _LAYOUT)
        starts, texts = (one if isinstance(one, list) else [one] for one in (fields["answer_start"], fields["text"]))
        if len(starts) != len(texts):
            raise BadRecord(f"its answers have {len(texts)} texts, but {len(starts)} values of answer_start")
        pairs += zip(starts, texts, strict=True)
    return pairs
