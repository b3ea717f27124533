"""A run's progress, and lengths of training in steps, tokens, examples or time."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Literal

from pretrain.config.values import DIGITS, GROUPED_DIGITS, MULTIPLES, decimal
from pretrain.errors import UserError

Unit = Literal["steps", "tokens", "examples", "seconds", "fraction"]

_SECONDS = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}
_COUNT = re.compile(rf"({GROUPED_DIGITS}|{DIGITS}) *([kmbt]??) *(steps?|tokens?|%|)")
_TIME_PART = re.compile(rf"({DIGITS}) *({'|'.join(_SECONDS)})(?![a-z])[ ,]*")
# Slurm's HH:MM:SS, D-HH, D-HH:MM and D-HH:MM:SS.
_CLOCK = re.compile(r"(?:(\d+)-|(?=\d+:\d+:))(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?")
_TIME_KEYS = ("time_limit", "hang_timeout", "--budget")
"""These take nothing but a time, so 30m cannot be 30 million."""


@dataclass(frozen=True)
class Progress:
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    source_tokens: list[int] = field(default_factory=list, hash=False)
    """The tokens by source, when several are mixed."""
    skipped_examples: int = 0
    """Skipped after loss spikes. They do not count towards the run's length."""
    phase_start: tuple[int, int, int] = (0, 0, 0)
    """The steps, examples and tokens of the earlier phases. The two fields above count from here."""

    @property
    def position(self) -> int:
        """In the phase's example stream."""
        return self.examples - self.phase_start[1] + self.skipped_examples

    @property
    def in_phase(self) -> "Progress":
        """Counted from the start of the phase, as its length, its schedule and its ramps are."""
        steps, examples, tokens = self.phase_start
        own = (self.steps - steps, self.examples - examples, self.tokens - tokens)
        return Progress(*own, self.source_tokens, self.skipped_examples)

    def starting_a_phase(self) -> "Progress":
        counts = (self.steps, self.examples, self.tokens)
        return Progress(*counts, phase_start=counts)

    def without(self, steps: int) -> "Progress":
        """As if that many steps of the mean size had not been taken."""
        kept = 1 - steps / self.steps if self.steps else 1
        return Progress(self.steps - steps, round(self.examples * kept), round(self.tokens * kept))


@dataclass(frozen=True)
class Duration:
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, setting: float | str, key: str, allow_time: bool = False) -> "Duration":
        text = str(setting).strip().lower()
        count, seconds, is_time = _COUNT.fullmatch(text), _seconds(text), key in _TIME_KEYS
        if allow_time and re.fullmatch(r"\d+:\d\d", text):
            raise UserError(
                f"{key}: {text} may be hours and minutes, or minutes and seconds.", f"Write {text}:00 or 00:{text}."
            )
        if allow_time and seconds is not None and (is_time or not count):
            return cls(seconds, "seconds")
        if count and math.isfinite(amount := float(decimal(count[1]) * MULTIPLES[count[2]])):
            unit = count[3].removesuffix("s")
            if is_time:
                if not amount:
                    return cls(0, "seconds")
            elif not unit and count[2] not in ("", "k"):
                units = "steps, tokens or minutes" if allow_time else "steps or tokens"
                raise UserError(f"{key}: {setting!r} has no unit.", f"Write {units} after it, as in '2B tokens'.")
            elif unit == "%":
                return cls(amount / 100, "fraction")
            elif unit:
                return cls(amount, "steps" if unit == "step" else "tokens")
            elif 0 < amount < 1 or amount.is_integer():
                return cls(amount, "steps" if amount.is_integer() else "fraction")
        if is_time:
            raise UserError(f"{key}: {setting!r} is not a time.", "Give it with its unit, as in 90m, 2h or 23:30:00.")
        example = "'2B tokens' or '30 minutes'" if allow_time else "'2B tokens'"
        raise UserError(
            f"{key}: {setting!r} is not a duration{'' if seconds is None else ' in steps or tokens'}.",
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


def token_count(setting: float | str) -> float:
    """The run's length, which needs no unit."""
    match = _COUNT.fullmatch(str(setting).strip().lower())
    count = float(decimal(match[1]) * MULTIPLES[match[2]]) if match and match[3] in ("", "token", "tokens") else 0
    if count < 1:
        raise UserError(f"tokens is {setting!r}.", "Give a number of tokens, such as 500000 or 20B.")
    return count


def _seconds(text: str) -> float | None:
    if clock := _CLOCK.fullmatch(text):
        return sum(float(part or 0) * size for part, size in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    if not text or _TIME_PART.sub("", text):
        return None
    parts = itertools.product(_TIME_PART.findall(text), _SECONDS.items())
    return sum(float(decimal(number)) * size for (number, unit), (names, size) in parts if re.fullmatch(names, unit))
