"""Reading users' text files, and escaping their text for a terminal."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import webencodings

from pretrain.errors import UserError
from pretrain.storage.streams import ChunkStream


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as raw:
            yield raw
    except OSError as error:
        problem = f"Cannot read {printable(str(path))}: {error.strerror}."
        raise UserError(problem, "Check the path and its permissions.") from None


def decoded(raw: IO[bytes], name: object, encoding: str | None, remedy: str, kind: type[UserError]) -> TextIO:
    """The text in the encoding that its byte-order mark names, or else `encoding`, with any line ending."""

    def as_utf8() -> Iterator[bytes]:
        # A web label would not do: it has fewer names than Python, and reads latin-1 as cp1252.
        unmarked = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
        try:
            texts, _ = webencodings.iter_decode(iter(lambda: raw.read(8192), b""), unmarked, errors="strict")
            yield from map(str.encode, texts)
        except UnicodeDecodeError as error:
            offset = raw.tell() - len(error.object) + error.start
            raise kind(f"{name}, byte {offset:,}: not {error.encoding} ({error.reason}).", remedy) from None
        except UnicodeError as error:  # from utf-16 without a byte-order mark
            raise kind(f"{name}, byte 0: {error}.", remedy) from None

    if b"\0" in (utf8 := io.BufferedReader(ChunkStream(as_utf8()))).peek()[:4]:
        raise kind(f"{name} starts with zero bytes: it is binary, UTF-32, or UTF-16 without a byte-order mark.", remedy)
    return io.TextIOWrapper(utf8, "utf-8")


def read_text(path: Path) -> str:
    with open_bytes(path) as raw:
        return decoded(raw, path, None, "Save it as UTF-8.", UserError).read()


def read_json(path: Path, remedy: str = "Fix the file.") -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).", remedy) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object.", remedy)
    return content


def printable(text: str) -> str:
    """Escape the control characters that a terminal would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
