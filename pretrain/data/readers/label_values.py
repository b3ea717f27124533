"""Reading a record's label: a class, a number, or a tag for each word."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from pretrain.data.readers.base import WORD_BREAK, BadRecord
from pretrain.data.readers.text_values import text_in

_INTEGER_WITH_POINT = re.compile(r"-?\d+\.0+")
_THOUSANDS_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def class_in(record: Mapping[str, Any], name: str) -> str:
    label = record[name]
    if isinstance(label, list) and len(label) == 1:
        return class_in({name: label[0]}, name)
    if isinstance(label, list):
        remedy = "Set objective.name: multilabel for several classes, or tagging for a tag for each word."
        raise BadRecord(f"{name[:30]!r} is a list of {len(label):,} labels", remedy)
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(label if isinstance(label, int) else int(label))
    if isinstance(label, float) and math.isfinite(label):
        remedy = "Numbers are for objective.name: regression."
        raise BadRecord(f"{name[:30]!r} is not a class: a name or an integer", remedy)
    if not isinstance(label, str) or not label.strip():
        raise BadRecord(f"{name[:30]!r} is not a class: a name or an integer")
    text = text_in(record, name).replace(WORD_BREAK, " ")
    return text.partition(".")[0] if _INTEGER_WITH_POINT.fullmatch(text) else text


def as_written(record: Mapping[str, Any], name: str) -> str:
    label = record[name]
    if isinstance(label, list):
        return WORD_BREAK.join(map(str, label))
    return "" if label is None else str(label).strip()


def number_in(record: Mapping[str, Any], name: str) -> str:
    value = record[name]
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().replace("\N{MINUS SIGN}", "-")
        if _THOUSANDS_OR_FRACTION.fullmatch(value):
            problem = f"{name[:30]!r} has a comma that may mark thousands or a fraction"
            raise BadRecord(problem, "Save the numbers with a decimal point, and without separators for thousands.")
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise BadRecord(f"{name[:30]!r} is not a number such as 3.5")
    return repr(number)


def tags_in(record: Mapping[str, Any], name: str) -> list[str]:
    tags = record[name]
    if isinstance(tags, str) and tags.startswith("["):
        raise BadRecord(f"{name[:30]!r} is a list written as text", "Put just spaces between words, and between tags.")
    if not isinstance(tags, list | str):
        raise BadRecord(f"{name[:30]!r} is not a list of tags")
    return [class_in({name: tag}, name) for tag in (tags.split() if isinstance(tags, str) else tags)]
