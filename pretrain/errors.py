"""The errors that end a command with a message instead of a traceback."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

Row = TypeVar("Row")

INTERRUPTED = 75
"""The exit status of a run that stopped early and can resume: EX_TEMPFAIL."""
HIDDEN = "***"

# A URL ends at white space or where the next one starts. A `Path` that was made from one has a single slash.
_URL = re.compile(r"(?P<start>(?P<scheme>[A-Za-z][A-Za-z0-9+]{0,20}):/+)(?P<rest>(?:(?![,:][a-z0-9+]+://)\S)*)")
_SCHEMES_WITH_PUBLIC_USERS = ("abfs", "abfss", "az", "sftp", "ssh")
"""Without a password, what comes before their @ is a container or a login name."""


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

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return [f"{type(self).__name__}: {self}"]


class DataSettingNeeded(UserError):
    """The remedy is a `data.*` setting that says how to read the files, such as `data.text_column`."""


class RunFailed(PretrainError):
    """The settings were valid, but the work could not continue: a full disk, a diverged loss."""


class Diverged(RunFailed):
    """The loss spiked or was not finite. All ranks raise it at the same step, and the same settings would again."""


class DataFailed(RunFailed):
    """A batch could not be built. All ranks raise it at the same point between steps, so they can still save."""


class NewerFormat(UserError):
    """A file was stored by a later version of pretrain."""


@contextmanager
def naming_errors(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error.problem}", error.remedy) from error.__cause__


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
    """A library's message, cut to what fits in one of ours. A URL that is cut could no longer be redacted."""
    return redact(" ".join(str(error).split()))[:300] or type(error).__name__


def redact(text: str) -> str:
    """Hide the user information and the queries of any URLs in the text."""
    return _URL.sub(lambda url: url["start"] + _redacted(url["scheme"].lower(), url["rest"]), text)


def _redacted(scheme: str, rest: str) -> str:
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    user, at, host = authority.rpartition("@")
    # People paste passwords without escaping their / ? # and @. The host then seems to have a port that is no number.
    if "@" in rest and (":" in user or not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", host)):
        rest = f"{HIDDEN}@{rest.rpartition('@')[2]}"
    elif at and scheme not in _SCHEMES_WITH_PUBLIC_USERS:
        rest = f"{HIDDEN}@{rest[len(user) + 1 :]}"
    # Outside HTTP, a question mark without a query after it is a glob's wildcard.
    query = r"[?#]" if scheme.startswith("http") else r"\?(?=[\w-]+=)"
    return re.sub(rf"""({query})(?:[^'"]|'(?=\w))+""", rf"\1{HIDDEN}", rest)


def echo(text: str, is_error: bool = False) -> None:
    with suppress(OSError):  # after a hang-up there is no terminal, and the exit status is all that is left
        print(redact(text), file=sys.stderr if is_error else sys.stdout, flush=True)
