"""Values as people type them. A key's type decides what its text means, so `output: 010` and `seed: 010` both hold."""

import dataclasses
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Any

import yaml

from pretrain.errors import UserError

MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
DIGITS = r"(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:e[-+]?\d{1,3})?"
GROUPED_DIGITS = r"[1-9]\d{0,2}(?:,\d{3})+"
PLAIN_NUMBER = re.compile(rf"[-+]?{DIGITS}", re.IGNORECASE)

_NUMBER = re.compile(rf"([-+]?{DIGITS}|{GROUPED_DIGITS}) *([kmbt%]?)")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LABEL_TABLE = "id2label"


class Unquoted(str):
    """Text from a flag or a YAML file that may yet be a number, a boolean or null."""


class Unchosen(str):
    """A default that can be told from the user's choice of the same value."""


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # users dump their experiments, and PyYAML goes by the exact type
    _dumper.add_representer(Unchosen, lambda dumper, value: dumper.represent_str(str(value)))


class _Mismatch(Exception):
    pass


def named(default: Any, known: Iterable[str] = ()) -> Any:
    """A field that names a row of a table. A table that needs torch matches the name again, with `spelled_as`."""
    return dataclasses.field(default=default, metadata={"names": known})


def spelled_as(typed: str, known: Iterable[str]) -> str | None:
    """The known name that differs from the typed one only in case, hyphens, underscores and spaces."""
    folded = {re.sub(r"[-_ ]", "", name.lower()): name for name in known}
    return folded.get(re.sub(r"[-_ ]", "", typed.lower()))


def decimal(digits: str) -> Decimal:
    return Decimal(re.sub("[_,]", "", digits))


def converted(value: Any, field: dataclasses.Field, key: str) -> Any:
    """The value in the field's type. Null gives the field's default."""
    choices = _choices(field.type)
    if value is None or isinstance(value, Unchosen) or (isinstance(value, Unquoted) and value in ("null", "None")):
        return field.default_factory() if callable(field.default_factory) else field.default
    if key.endswith("tokens") and choices == [int] and isinstance(value, str):  # as in the length of a run
        value = re.sub(r"(?i)(?<=\S)\s*tokens$", "", value)
    try:
        value = _as_one_of(value, choices)
    except _Mismatch:
        shown = str(value) or "empty"
        raise UserError(f"{key} must be {in_words(field.type)}, not {shown[:80]}.") from None
    if "names" in field.metadata and not re.search("[.:]", value):  # else it is a class to import
        return spelled_as(value, field.metadata["names"]) or re.sub("[- ]", "_", value.strip().lower())
    return value


def like(example: Any, value: Any) -> Any:
    """For another library's key, whose type an example shows. What does not fit is left for that library to refuse."""
    if type(example) in (int, float, bool) and isinstance(value, str | float):
        with suppress(_Mismatch):
            return _as_one_of(value, [type(example)])
    return value


def takes(kind: Any, container: type) -> bool:
    return any((typing.get_origin(choice) or choice) is container for choice in _choices(kind))


def in_words(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return f"one of {', '.join(arguments)}"
    if len(choices := _choices(kind)) > 1 or type(None) in arguments:
        return " or ".join(in_words(choice) for choice in choices if not (choice is int and float in choices))
    words = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
    return words.get(origin or kind, "a section of settings")


def _choices(kind: Any) -> list[Any]:
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    return [choice for choice in typing.get_args(kind) if choice is not type(None)] if is_union else [kind]


def _as_one_of(value: Any, choices: list[Any]) -> Any:
    if Any in choices:
        return _untyped(value)
    inner = {typing.get_origin(choice): typing.get_args(choice) for choice in choices}
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, timedelta):
        value = f"{value.total_seconds():f} seconds"
    elif hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if isinstance(value, str) and list in inner and str not in choices:
        value = re.findall(r"[^\s,()]+", value)  # 0.9,0.98
    if isinstance(value, Mapping) and dict in inner:
        kinds = _choices(inner[dict][1])
        return _untyped(value) if Any in kinds else {str(name): _as_one_of(v, kinds) for name, v in value.items()}
    if isinstance(value, list | tuple) and list in inner:
        return [_as_one_of(item, _choices(inner[list][0])) for item in value]
    if isinstance(value, str) and (name := spelled_as(value, inner.get(typing.Literal, ()))):
        return name
    if bool in choices and (truth := (_BOOLEANS | {"1": True, "0": False}).get(str(value).lower())) is not None:
        return truth
    if isinstance(value, str):
        return _from_text(value, choices)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return _from_number(value, choices)
    raise _Mismatch


def _from_text(text: str, choices: list[Any]) -> Any:
    if str in choices:
        # A duration keeps its suffix, whose meaning depends on the key. A column's name may look like any number.
        if float in choices and PLAIN_NUMBER.fullmatch(text.strip()):
            return _plain_number(text.strip())
        is_position = int in choices and isinstance(text, Unquoted) and re.fullmatch(r"0|[1-9][0-9]{0,8}", text)
        return int(text) if is_position else str(text)
    if re.fullmatch(r"0x[0-9a-fA-F]+", text):
        return _from_number(int(text, 16), choices)
    match = _NUMBER.fullmatch(text.strip().lower())
    if not match or ("," in text and float in choices):  # 1,500 may be one and a half
        raise _Mismatch
    if float in choices and not match[2]:
        return _from_number(_plain_number(match[1]), choices)
    number = decimal(match[1]) / 100 if match[2] == "%" else decimal(match[1]) * MULTIPLES[match[2]]
    return _from_number(int(number) if number == number.to_integral_value() else float(number), choices)


def _from_number(number: Any, choices: list[Any]) -> Any:
    if int in choices and (isinstance(number, int) or (float not in choices and float(number).is_integer())):
        return int(number)
    if float in choices:
        return float(Decimal(number)) if isinstance(number, int) else float(number)  # too large gives inf
    raise _Mismatch


def _plain_number(text: str) -> int | float:
    return float(decimal(text)) if re.search("[.eE]", text) else int(decimal(text))


def _untyped(value: Any, is_label: bool = False) -> Any:
    """Inside model.overrides and an inline DeepSpeed config, only what is unquoted is a number or a boolean."""
    if isinstance(value, Mapping):
        return {_untyped(name, True): _untyped(v, is_label or name == _LABEL_TABLE) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return [_untyped(item, is_label) for item in value]
    if isinstance(value, Unquoted) and not is_label:
        return _plain_number(value) if PLAIN_NUMBER.fullmatch(value) else _BOOLEANS.get(value.lower(), str(value))
    return str(value) if isinstance(value, Unquoted | os.PathLike) else value
