"""Choosing the fields of the text, the second text and the label, from their names and from what they hold."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pretrain.data.readers.base import NO_COLUMN, BadRecord, ReadOptions
from pretrain.data.readers.label_sets import flag_count, flag_of
from pretrain.errors import DataSettingNeeded

LIKELY_NAMES = frozenset(
    """text texts full_text fulltext content contents raw_content body document doc article passage paragraph sentence
    sentences review comment message abstract""".split()
)
LABEL_NAMES = ("label", "labels", "gold_label", "is_duplicate", "class", "category", "quality", "score")
TAG_NAMES = ("tags", "ner_tags", "labels", "label", "upos", "pos_tags")
SET_NAMES = (*LABEL_NAMES, "tags", "classes", "categories", "topics")
WORDS_NAMES = ("tokens", "words", "text", "text_a", "sentence")
PAIR_NAMES = (
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("#1 string", "#2 string"),
    ("text1", "text2"),
)
"""Two texts that are a pair only when both are there."""
TARGET_NAMES = ("target", "tgt", "translation", "summary")
SECOND_NAMES = ("text_b", "text_pair", "sentence2", "hypothesis")
FIRST_NAMES = ("text", "source", "src", "text_a", "sentence1", "premise")
_CERTAIN = {"label", "labels", "gold_label", "target", "tgt"}
"""Names that win over the others of their role."""
_HALVES = (("sentence1", "sentence2"), ("premise", "hypothesis"), *(pair for pair in PAIR_NAMES if "1" in pair[0]))
"""Names that only make sense as one half of a pair."""
_HALF = re.compile(r"question|query|claim|answer|response|context|passage|evidence|premise|(text|sentence)_?[12ab]")
_NOT_TEXT = re.compile(r"(.*[_ ])?(id|idx|index|key|url|date|time|timestamp|label|lang|language|source|split)|")
_NOT_A_CLASS = re.compile(r"(.*[_ ])?(id|idx|index|split)|label|")
_ABOUT_TEXT = re.compile(r"(.*[_ ])?(title|subject|author|name|user|note|tag|keyword|meta|metadata)s?|label[_ ].*")
_LETTER = r"[^\x00-@\[-`{-\x7f]"
# Two words, a script without spaces, or a protein.
_PROSE = re.compile(rf"{_LETTER}[,.]?\s(?:{_LETTER}|\d)|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{{4}}|[A-Za-z]{{20}}")
_SENTENCE_CHARACTERS = 20


class Columns(NamedTuple):
    text: str
    target: str | None
    label: str | None
    flags: tuple[str, ...] = ()
    """The fields with a 0 or a 1 for each class. `label` is set too if there is one field, with a list of them."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.text, self.target, self.label, *self.flags))))


@dataclass
class _Field:
    filled: int = 0
    """The records in which it holds any text."""
    prose: int = 0
    characters: int = 0
    has_letters: bool = False
    may_hide_text: bool = False
    """Whether it was ever empty or nested, and so may be where the text really is."""
    flags: int = 0
    """The records in which it is a 0 or a 1."""
    flag_counts: frozenset[int] = frozenset()
    """The lengths of its lists of those, and 0 for any other value."""

    @property
    def is_prose(self) -> bool:
        return 2 * self.prose > self.filled


class Survey:
    """What each field holds in the records so far."""

    def __init__(
        self, records: Iterable[Mapping[str, Any]] = (), ignored: Collection[str] = (), counts_flags: bool = False
    ) -> None:
        self.fields: dict[str, _Field] = defaultdict(_Field)
        self.records = 0
        self._ignored, self._counts_flags = ignored, counts_flags
        for record in records:
            self.add(record)

    @property
    def characters(self) -> int:
        return sum(field.characters for field in self.fields.values())

    def add(self, record: Mapping[str, Any]) -> None:
        self.records += 1
        for name, value in record.items():
            if name in self._ignored:
                continue
            field = self.fields[name]
            if self._counts_flags:
                field.flags += flag_of(value) is not None
                field.flag_counts |= {0 if 0 in field.flag_counts else flag_count(value)}
            if isinstance(value, str) and value:
                field.has_letters = field.has_letters or any(map(str.isalpha, value))
                texts = [value]
            else:
                field.may_hide_text |= value in ("", None) or (isinstance(value, list | dict) and bool(value))
                texts = strings_in(value)
            if size := sum(map(len, texts)):
                field.filled, field.characters = field.filled + 1, field.characters + size
                field.prose += is_prose(max(texts, key=len))


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text, 0, 200))


def strings_in(value: Any) -> list[str]:
    """At any depth."""
    strings, pending = [], [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            strings.append(value)
        elif isinstance(value, list | dict):
            pending += value.values() if isinstance(value, dict) else value
    return strings


def plain(name: object) -> str:
    return str(name).strip().casefold()


def field_like(record: Collection[str], column: str) -> str:
    """A record's own spelling of a column that other records have."""
    if column in record:
        return column
    for name in record:
        if plain(name) == plain(column):
            return name
    raise BadRecord(f"no field {listed([column])}, which other records have")


def listed(names: Iterable[str]) -> str:
    """Names for a message. What was taken for a header may be corpus text, which must not reach a log."""
    names = list(names)
    if any(len(name) > 40 or len(name.split()) > 3 for name in names):
        return "[not shown: it may be corpus text]"
    return ", ".join(map(repr, names[:10])) or "none"


def is_about_text(name: str) -> bool:
    """Whether a field describes a text, as its author or its date does."""
    return bool(_NOT_TEXT.fullmatch(plain(name)) or _ABOUT_TEXT.fullmatch(plain(name)))


def is_settled(names: Iterable[str], options: ReadOptions) -> bool:
    """Whether these names decide, whatever the fields hold and whatever other fields later records have."""
    wanted = plain(options.words_column or options.text_column or "text")
    return not options.needs_column and wanted in map(plain, names)


def named(names: Iterable[str], wanted: str | int, key: str) -> str:
    """The field of that name, in any letter case."""
    names = list(names)
    found = [str(wanted)] if str(wanted) in names else [name for name in names if plain(name) == plain(wanted)]
    if not found:
        raise BadRecord(f"no field {wanted!r} (it has {listed(names)})", f"Name the field in {key}.", DataSettingNeeded)
    return _only(found, key)


def _role(names: Collection[str], wanted: str | int | None, likely: Sequence[str], key: str) -> str:
    found = [name for guess in likely for name in names if plain(name) == guess]
    if wanted is not None or not found:
        return named(names, likely[0] if wanted is None else wanted, key)
    is_ranked = likely in (TAG_NAMES, WORDS_NAMES) or plain(found[0]) in _CERTAIN
    return found[0] if is_ranked else _only(found, key)


def label_among(names: Collection[str], options: ReadOptions) -> str | None:
    if options.needs_column != "label" or options.ignores_labels:
        return None
    likely = {"tags": TAG_NAMES, "classes": SET_NAMES}.get(str(options.label_kind), LABEL_NAMES)
    return _role(names, options.label_column, likely, "data.label_column")


def _label_fields(survey: Survey, options: ReadOptions) -> tuple[str | None, tuple[str, ...]]:
    """`Columns.label` and `Columns.flags`. The majority makes a field a flag, so that a stray value gets named."""
    fields, wanted = survey.fields, options.label_column
    if options.label_kind != "classes" or options.ignores_labels:
        return label_among(fields, options), ()
    if "," in str(wanted) and plain(wanted) not in map(plain, fields):
        return None, tuple(named(fields, name, "data.label_column") for name in str(wanted).split(","))
    flags = [name for name, field in fields.items() if 2 * field.flags > survey.records]
    if wanted is None:
        flags = [name for name in flags if not _NOT_A_CLASS.fullmatch(plain(name))]
        has_list = any(plain(name) in SET_NAMES and name not in flags for name in fields)
    else:
        flags, has_list = [name for name in flags if plain(name) == plain(wanted)], False
    if not has_list and any(plain(name) not in SET_NAMES for name in flags):
        return None, tuple(flags)
    label = str(label_among(fields, options))
    counts = fields[label].flag_counts
    return label, (label,) * (len(counts) == 1 and min(counts) > 1)


def choose(survey: Survey, options: ReadOptions) -> Columns:
    fields, need = survey.fields, options.needs_column
    spellings, (label, flags) = {plain(name): name for name in fields}, _label_fields(survey, options)
    if options.label_kind == "tags":
        return Columns(_role(fields, options.text_column, WORDS_NAMES, "data.text_column"), None, label)
    if may_be_pair := need == "label" and options.target_column is None:
        for one, two in PAIR_NAMES:
            if {one, two} <= spellings.keys() and plain(options.text_column or one) == one:
                return Columns(spellings[one], spellings[two], label, flags)
        if options.text_column is None:
            _refuse_half_a_pair(spellings)
    target = None
    if need == "target" or options.target_column not in (None, NO_COLUMN):
        target = _role(fields, options.target_column, TARGET_NAMES, "data.target_column")
    elif may_be_pair and (seconds := (spellings.keys() & SECOND_NAMES) - {plain(options.text_column)}):
        target = _role(fields, None, sorted(seconds), "data.target_column")
    unread = [*LABEL_NAMES, plain(options.label_column)] if options.ignores_labels else list(map(plain, flags))
    rest = {name: field for name, field in fields.items() if name not in (label, target) and plain(name) not in unread}
    if wanted := options.words_column or options.text_column:
        text = named(fields, wanted, "data.words_column" if options.words_column else "data.text_column")
    elif known := [guess for guess in (FIRST_NAMES if target else ["text"]) if guess in map(plain, rest)]:
        text = named(rest, known[0], "data.text_column")
    else:
        text = _unnamed_text(rest, may_be_pair and not target)
    if may_be_pair and not target and not options.words_column:
        _refuse_second_text(text, fields[text], rest)
    return Columns(text, target, label, flags)


def _unnamed_text(fields: Mapping[str, _Field], may_be_pair: bool) -> str:
    """The only field with a likely name, unless another holds more text; else the only one that holds words."""
    if names := [name for name in fields if plain(name) in LIKELY_NAMES]:
        most = fields[names[0]].characters
        rivals = (name for name, field in fields.items() if field.is_prose and field.characters > most)
        names += [name for name in rivals if name not in names and not is_about_text(name)]
    elif any(field.has_letters for field in fields.values()):
        names = [name for name, field in fields.items() if field.has_letters or field.may_hide_text]
        names = [name for name in names if not _NOT_TEXT.fullmatch(plain(name))]
    if not names:
        remedy = "Name the field in data.text_column."
        raise BadRecord(f"no field of text (it has {listed(fields)})", remedy, DataSettingNeeded)
    return _only(names, "data.text_column", ", and for a pair the second in data.target_column" * may_be_pair)


def _only(names: Sequence[str], key: str, advice: str = "") -> str:
    if len(names) > 1:
        role = {"data.label_column": "label", "data.target_column": "second text"}.get(key, "text")
        problem = f"the {role} could be in any of {listed(names)}"
        raise BadRecord(problem, f"Name one in {key}{advice}.", DataSettingNeeded)
    return names[0]


def _refuse_second_text(text: str, first: _Field, fields: Mapping[str, _Field]) -> None:
    """A label may be that of a pair, so a second text is never left out unasked."""

    def is_text(name: str, field: _Field) -> bool:
        if _HALF.fullmatch(plain(name)):
            return field.has_letters
        is_long = field.characters >= min(_SENTENCE_CHARACTERS * field.filled, first.characters / 2)
        return plain(text) != "text" and field.has_letters and field.is_prose and is_long and not is_about_text(name)

    if others := [name for name, field in fields.items() if name != text and is_text(name, field)]:
        raise BadRecord(
            f"besides {listed([text])}, there is text in {listed(others)}",
            "For a pair, name the first text in data.text_column and the second in data.target_column. For single "
            f"texts, set data.target_column: {NO_COLUMN}.",
            DataSettingNeeded,
        )


def _refuse_half_a_pair(spellings: Mapping[str, str]) -> None:
    if "text" in spellings or (spellings.keys() & FIRST_NAMES and spellings.keys() & SECOND_NAMES):
        return
    for found, missing in (order for pair in _HALVES for order in (pair, pair[::-1])):
        if found in spellings:
            problem = f"a field {spellings[found]!r}, but no field {missing!r} (it has {listed(spellings.values())})"
            remedy = "Name the text in data.text_column and, for a pair, the second in data.target_column."
            raise BadRecord(problem, remedy, DataSettingNeeded)
