"""Finding the text in records that have fields."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pretrain.data.readers.base import BadRecord, Passage, Reading, passages_of

LIKELY_NAMES = frozenset(
    """text texts content contents raw_content body document doc article passage paragraph sentence sentences
    review comment message abstract""".split()
)
_NOT_TEXT = re.compile(r"(.*[_ ])?(id|idx|index|key|url|date|time|timestamp|label|lang|language|source|split)|")


def plain(name: object) -> str:
    return str(name).strip().casefold()


def choose_column(record: Mapping[str, Any], wanted: str | int | None, key: str = "data.text_column") -> str:
    """The named field; else `text`; else the only one with a likely name; else the only one that holds words."""
    if str(wanted or "text") in record:
        return str(wanted or "text")
    names = [name for name in record if plain(name) == plain(wanted or "text")]
    if not names and wanted is None:
        worded = [name for name, value in record.items() if isinstance(value, str) and any(map(str.isalpha, value))]
        names = [name for name in record if plain(name) in LIKELY_NAMES]
        names = names or [name for name in worded if not _NOT_TEXT.fullmatch(plain(name))]
    if len(names) > 1:
        raise BadRecord(f"the text could be in any of {listed(names)}", f"Name one in {key}.")
    if not names:
        missing = "no field of text" if wanted is None else f"no field {wanted!r}"
        raise BadRecord(f"{missing} (it has {listed(record)})", f"Name the field in {key}.")
    return names[0]


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:30]) for name in list(names)[:10]) or "none"


def documents(
    reading: Reading, unit: str, items: Iterable[tuple[int, Any]], parse: Callable[[Any], Any] = lambda item: item
) -> Iterator[Passage]:
    """The first record decides the field, for the whole file."""
    column, target_column = reading.options.text_column, reading.options.target_column
    is_chosen = False

    def texts(item: Any) -> tuple[str, str | None]:
        nonlocal column, is_chosen
        record = parse(item)
        if not isinstance(record, dict):
            raise BadRecord("not a JSON object", 'Each record must look like {"text": "..."}.')
        name = choose_column(record, column)
        text = _text_in(record, name)
        if not is_chosen:
            column, is_chosen = name, True
            reading.details.append(f"text in {name[:30]!r}")
        if target_column is None:
            return text, None
        return text, _text_in(record, choose_column(record, target_column, "data.target_column"))

    for text, target in reading.each(unit, items, texts):
        yield from passages_of(text, target)


def _text_in(record: Mapping[str, Any], name: str) -> str:
    text = record[name]
    if not isinstance(text, str):
        raise BadRecord(f"{name[:30]!r} is {'null' if text is None else f'of type {type(text).__name__}'}, not text")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("the text has half of a surrogate pair") from None
    return text.replace("\r\n", "\n").strip()
