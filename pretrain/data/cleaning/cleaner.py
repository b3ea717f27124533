"""Filtering the documents of one part of a source, and recording the signatures of those that pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from pretrain.data.cleaning.search import SIGNATURES
from pretrain.data.cleaning.settings import Cleaning
from pretrain.data.readers.base import WORD_BREAK, BadRecord, Passage, Reading
from pretrain.storage.cache import Cache
from pretrain.storage.text import printable

_EXAMPLES = 3
_EXCERPT_CHARACTERS = 80


class Cleaner:
    """It holds one document at a time. With dedup, `folder` has a signature for each document that it has yielded."""

    def __init__(self, cleaning: Cleaning, folder: Path | None, cache: Cache) -> None:
        self._cleaning, self._folder, self._open = cleaning, folder, ExitStack()
        names = [one.name for one in cleaning.filters]
        labels = [f"{n}_{names[: i + 1].count(n)}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        self._judges = {label: one.judge(cache) for label, one in zip(labels, cleaning.filters, strict=True)}
        self.removed = dict.fromkeys(labels, 0)
        """A document counts for the first filter that it fails."""
        self.examples: dict[str, list[str]] = {label: [] for label in labels}
        """They quote the text, so they are for the terminal only."""

    def __enter__(self) -> "Cleaner":
        if self._cleaning.dedups:
            from pretrain.data.cleaning.signatures import signer  # it imports datatrove

            assert self._folder
            self._folder.mkdir(parents=True, exist_ok=True)
            self._sign = signer(self._cleaning.dedup)
            self._signatures = self._open.enter_context((self._folder / SIGNATURES).open("wb"))
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def clean(
        self, passages: Iterable[Passage], reading: Reading, skipped: Callable[[], int] = int
    ) -> Iterator[Passage]:
        """The passages of the documents that pass the filters, unchanged.

        `skipped` counts the file's documents that the caller has left out so far, so that an error names the right one.
        """
        if not self._cleaning:
            yield from passages
            return
        for number, document in enumerate(_documents(passages), start=1):
            text, last = "".join(passage.text for passage in document), document[-1]
            judged = text.replace(WORD_BREAK, " ")
            if reading.options.label_kind == "pairs":  # a query or a title is too short to judge
                judged = str(last.target).partition(WORD_BREAK)[0].removeprefix(reading.options.prefixes[1])
            try:
                if self._judges and not self._passes(judged, last):
                    continue
            except BadRecord as bad:
                raise reading.error(f"document {number + skipped():,}", str(bad), bad.remedy) from None
            yield from document[:-1]
            if self._cleaning.dedups:
                self._signatures.write(self._sign(text, last.target, last.label))
            yield last

    def _passes(self, text: str, last: Passage) -> bool:
        from datatrove.data import Document

        document = Document(text, "", metadata={"fields": last.fields})
        for label, judge in self._judges.items():
            is_kept, reason = answer if isinstance(answer := judge(document), tuple) else (answer, None)
            if not is_kept:
                self.removed[label] += 1
                if len(self.examples[label]) < _EXAMPLES:
                    excerpt = " ".join(text[: 4 * _EXCERPT_CHARACTERS].split())[:_EXCERPT_CHARACTERS]
                    self.examples[label].append(printable(f"({reason}) {excerpt}" if reason else excerpt))
                return False
        return True


def _documents(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    document = []
    for passage in passages:
        document.append(passage)
        if passage.ends_document:
            yield document
            document = []
    assert not document, "a reader ends its last document"
