"""Reading a record's several classes: from a list, from a string with separators, or from a 0 or 1 for each class."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pretrain.data.readers.base import WORD_BREAK, BadRecord
from pretrain.data.readers.label_values import class_in

_FLAGS = dict.fromkeys(["0", "0.", "0.0", "false"], False) | dict.fromkeys(["1", "1.", "1.0", "true"], True)
_SEPARATOR = re.compile(r"[|;,]")
_FRACTION = re.compile(r"-?[01]\.\d*")
_NUMBERS = re.compile(r"[\d.\s]+")
# NumPy prints an array without commas, and Python would join such names into one.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


def flag_of(value: Any) -> bool | None:
    """None unless it is a 0 or a 1, or a truth value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def flag_count(value: Any) -> int:
    """The length of a list of nothing but flags, and otherwise 0."""
    with suppress(BadRecord):
        entries = _entries(value, "")
        return len(entries) if None not in map(flag_of, entries) else 0
    return 0


def repeats_a_class(label: str) -> bool:
    """Tags for each word do that, and a record's classes do not. `label` is as it was written."""
    with suppress(BadRecord):
        entries = label.split(WORD_BREAK) if WORD_BREAK in label else _entries(label, "")
        return len(set(entries)) < len(entries) and None in map(flag_of, entries)
    return False


def classes_in(record: Mapping[str, Any], name: str) -> str:
    """The names or the numbers that a field lists, as a passage's label. It is empty if there are none."""
    names = [class_in({name: entry}, name) for entry in _entries(record[name], name)]
    if any(map(_FRACTION.fullmatch, names)):
        raise BadRecord(f"{name[:30]!r} lists a number that is neither a class nor a 0 or a 1")
    if len(set(names)) < len(names) and None not in map(flag_of, names):
        problem = f"{name[:30]!r} has a 0 or a 1 for each class, but not every record has as many"
        raise BadRecord(problem, "Give all the records lists of the same length.")
    return WORD_BREAK.join(dict.fromkeys(names))


def flagged_in(record: Mapping[str, Any], names: Sequence[str], is_list: bool) -> str:
    """The numbers of the classes that have a 1: in the one field that `is_list`, or else in a field for each."""
    if is_list:
        values = [(names[0], entry) for entry in _entries(record[names[0]], names[0])]
    else:
        values = [(name, record.get(name)) for name in names]
    for name, value in values:
        if flag_of(value) is None:
            remedy = "Fix it. If that is no class, list the columns of the classes in data.label_column, as in a,b,c."
            raise BadRecord(f"{name[:30]!r} is neither 0 nor 1", remedy)
    return WORD_BREAK.join(str(number) for number, (_, value) in enumerate(values) if flag_of(value))


def _entries(value: Any, name: str) -> list[Any]:
    if value is None or isinstance(value, dict):
        raise BadRecord(f"{name[:30]!r} is not a list of classes (for none, write an empty list or an empty string)")
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    text = value.strip()
    if text[:1] + text[-1:] in ("[]", "()", "{}"):  # as pandas saves a list in a table
        text = text[1:-1]
        if _QUOTED.search(text) and not _QUOTED.sub("", text).replace(",", "").strip():
            with suppress(ValueError, SyntaxError):
                return list(map(ast.literal_eval, _QUOTED.findall(text)))
    if len(set(_SEPARATOR.findall(text))) > 1:
        remedy = (
            'Keep one of | ; and , between the classes, or write them as a list, such as ["Arts, Crafts", "Sport"].'
        )
        raise BadRecord(f"{name[:30]!r} has two kinds of separators", remedy)
    parts = text.split() if _NUMBERS.fullmatch(text) else _SEPARATOR.split(text)
    return [part.strip() for part in parts if part.strip()]
