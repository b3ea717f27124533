"""A run's progress, and lengths of training in steps, tokens, examples or time."""

import re
from dataclasses import dataclass, field
from typing import Literal

from pretrain.errors import UserError

Unit = Literal["steps", "tokens", "examples", "seconds", "fraction"]

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_UNITS: dict[str, tuple[Unit, int]] = {
    "step": ("steps", 1),
    "token": ("tokens", 1),
    "second": ("seconds", 1),
    "minute": ("seconds", 60),
    "hour": ("seconds", 3600),
}
# A bare "30m" does not match: it could be minutes or millions.
_TEXT = re.compile(rf"(\d[\d_]*(?:\.\d+)?(?:e\+?\d\d?)?) *([kmbt]??) *({'|'.join(_UNITS)})s?")


@dataclass(frozen=True)
class Progress:
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    source_tokens: list[int] = field(default_factory=list, hash=False)
    """The tokens by source, when several are mixed."""
    skipped_examples: int = 0
    """Skipped after loss spikes. They do not count towards the run's length."""

    @property
    def position(self) -> int:
        """In the example stream."""
        return self.examples + self.skipped_examples


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, setting: float | str, key: str, allow_time: bool = False) -> "Duration":
        if isinstance(setting, str):
            match = _TEXT.fullmatch(setting.strip().lower())
            if match and (allow_time or _UNITS[match[3]][0] != "seconds"):
                unit, factor = _UNITS[match[3]]
                return cls(float(match[1]) * _PREFIXES[match[2]] * factor, unit)
        elif 0 < setting < 1:
            return cls(setting, "fraction")
        elif setting >= 0 and float(setting).is_integer():
            return cls(setting, "steps")
        example = "'2B tokens' or '30 minutes'" if allow_time else "'2B tokens'"
        raise UserError(
            f"{key}: {setting!r} is not a duration.",
            f"Give a whole number of steps, a fraction of the run below 1, or text like {example}.",
        )

    def within(self, run: "Duration") -> "Duration":
        """With a fraction of the run turned into the run's unit."""
        return Duration(self.amount * run.amount, run.unit) if self.unit == "fraction" else self

    def elapsed(self, progress: Progress) -> int:
        return getattr(progress, self.unit)

    def fraction(self, progress: Progress) -> float:
        return self.elapsed(progress) / self.amount if self.amount else 1.0

    def is_over(self, progress: Progress) -> bool:
        return self.elapsed(progress) >= self.amount

    def recurs_between(self, before: Progress, after: Progress) -> bool:
        """Whether a multiple of this duration was reached. Never, for zero or a time."""
        if not self.amount or self.unit == "seconds":
            return False
        return self.elapsed(after) // self.amount > self.elapsed(before) // self.amount

    def amount_in(self, other: "Duration", progress: Progress) -> float:
        """This length in the other's unit, at the ratio between the two units in the run so far."""
        if self.unit == other.unit or not self.elapsed(progress):
            return self.amount
        return self.amount * other.elapsed(progress) / self.elapsed(progress)

    def __str__(self) -> str:
        return f"{self.amount:,.0f} {self.unit}"
