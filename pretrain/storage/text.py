"""Opening the text files that users bring."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from pretrain.errors import UserError


@contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> Iterator[TextIO]:
    """UTF-8, or the Unicode form that a byte-order mark names, with any line ending."""
    try:
        with path.open("rb") as raw:
            text = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)))
            try:
                yield text
            except UnicodeDecodeError as error:
                offset = raw.tell() - len(error.object) + error.start
                raise UserError(f"{path}, byte {offset:,}: not {error.encoding} ({error.reason}).", remedy) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None


def read_text(path: Path) -> str:
    with open_text(path) as text:
        return text.read()
