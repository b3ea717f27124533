"""The values that a setting allows, declared beside its default."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from pretrain.errors import UserError

Range = tuple[Callable[[Any], bool], str]
"""A test of a value, and the words that complete "It must be ..."."""

FRACTION: Range = (lambda value: 0 <= value <= 1, "from 0 to 1")
POSITIVE_FRACTION: Range = (lambda value: 0 < value <= 1, "above 0 and at most 1")
POSITIVE: Range = (lambda value: 0 < value < math.inf, "above 0")
ALL_POSITIVE: Range = (lambda values: all(0 < value < math.inf for value in values), "numbers above 0")
BETAS: Range = (lambda betas: len(betas) == 2 and all(0 <= beta < 1 for beta in betas), "two numbers below 1")


def at_least(least: float) -> Range:
    return lambda value: least <= value < math.inf, f"at least {least}"


def ranged(default: Any, allowed: Range) -> Any:
    return dataclasses.field(default=default, metadata={"range": allowed})


def check_ranges(section: Any, prefix: str = "") -> None:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            check_ranges(value, f"{prefix}{field.name}.")
        elif value is not None and (allowed := field.metadata.get("range")) and not allowed[0](value):
            raise UserError(f"{prefix}{field.name} is {value!r}.", f"It must be {allowed[1]}.")
