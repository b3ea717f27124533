"""What every reader gives and takes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from pretrain.storage.text import open_text

PASSAGE_CHARACTERS = 1 << 16


class Passage(NamedTuple):
    """A stretch of a document. Documents come in passages so that none has to fit in memory."""

    text: str
    ends_document: bool


@dataclass(frozen=True)
class ReadOptions:
    text_column: str = "text"
    layout: str = "auto"
    encoding: str | None = None

    def open(self, path: Path) -> AbstractContextManager[TextIO]:
        return open_text(path, self.encoding, "Save it as UTF-8, or name its encoding in data.encoding.")


def split_off(text: str) -> tuple[str, str]:
    """A passage's worth of the text, and the rest. The cut is before a space, where no token crosses."""
    head = text[:PASSAGE_CHARACTERS]
    last_space = max(head.rfind(" "), head.rfind("\n"), 0)
    cut = len(head[:last_space].rstrip()) or head.rfind("。") + 1 or len(head)
    return text[:cut], text[cut:]


def passages_of(document: str) -> Iterator[Passage]:
    start = 0
    while len(document) - start > PASSAGE_CHARACTERS:
        head, _ = split_off(document[start : start + PASSAGE_CHARACTERS])
        start += len(head)
        yield Passage(head, False)
    yield Passage(document[start:], True)
