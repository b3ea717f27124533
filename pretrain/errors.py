"""The errors that end a command with a message instead of a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

Row = TypeVar("Row")

INTERRUPTED = 75
"""The exit status of a run that stopped early and can resume: EX_TEMPFAIL."""


class PretrainError(Exception):
    """A failure whose cause is known, with what to do about it."""

    exit_status = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return redact(f"{self.problem}\n{self.remedy}" if self.remedy else self.problem)


class UserError(PretrainError):
    """A setting or a file is wrong."""

    exit_status = 2


class DataSettingNeeded(UserError):
    """The remedy is a `data.*` setting that says how to read the files, such as `data.text_column`."""


class RunFailed(PretrainError):
    """The settings were valid, but the work could not continue: a full disk, a diverged loss."""


class DataFailed(RunFailed):
    """A batch could not be built. All ranks raise it at the same point between steps, so they can still save."""


class NewerFormat(UserError):
    """A file was stored by a later version of pretrain."""


def refuse_newer(name: object, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(f"{name} has format {found}, from a newer pretrain.", "Upgrade pretrain.")


def suggest(typed: str, known: Iterable[str], otherwise: str | None = None) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(typed, names, n=1)
    return f"Did you mean {close[0]}?" if close else otherwise or f"Choose from: {', '.join(names)}."


def look_up(table: Mapping[str, Row], name: str, key: str) -> Row:
    if name not in table:
        raise UserError(f"{key}: {name!r} is unknown.", suggest(name, table))
    return table[name]


def brief(error: BaseException) -> str:
    """A library's message, cut to what fits in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def redact(text: str) -> str:
    """Hide the passwords and signatures of any URLs in the text."""
    text = re.sub(r"(:///?[^/\s:@]*:)(?!\d+/)\S*@", r"\1***@", text)
    text = re.sub(r"(https?://)[^/\s:@]+@", r"\1***@", text)  # an access token as the user name
    # Outside HTTP, a question mark without a query after it is a glob's wildcard.
    return re.sub(r"""(https?://[^\s?]*\?|://[^\s?]*\?(?=\w+=))[^\s'"]+""", r"\1***", text)


def echo(text: str, is_error: bool = False) -> None:
    with suppress(OSError):  # after a hang-up there is no terminal, and the exit status is all that is left
        print(redact(text), file=sys.stderr if is_error else sys.stdout, flush=True)
