"""Cutting documents into spans that fit a sequence. Every token is in exactly one span."""

import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pretrain.data.store.corpus import Corpus, Span
from pretrain.data.stream.order import derive_seed
from pretrain.storage.arrays import FileArray, OpenFile
from pretrain.storage.cache import Cache

_INDEX_FORMAT = 1


class Windows:
    """Each document in windows of `width` tokens, and a last one for the rest."""

    def __init__(self, corpus: Corpus, width: int, cache: Cache) -> None:
        self._corpus, self._width = corpus, width
        key = ["windows", corpus.fingerprint, width]
        self._first_window = _index(cache, key, self._count) if corpus.longest > width else None
        self._num_windows = corpus.num_documents if self._first_window is None else self._first_window[-1:].item()

    def __len__(self) -> int:
        return self._num_windows

    def __getitem__(self, index: int) -> Span:
        if self._first_window is None:
            return self._corpus.document(index)
        document = self._first_window.count_below(index + 1) - 1
        begin, end = self._corpus.document(document)
        begin += (index - self._first_window[document : document + 1].item()) * self._width
        return begin, min(begin + self._width, end)

    def _count(self) -> Iterator[np.ndarray]:
        total = 0
        for lengths in self._corpus.document_lengths():
            totals = total + np.cumsum(-(-lengths // self._width))
            total = totals[-1]
            yield totals


class SentenceChunks:
    """Each document in chunks of complete sentences of up to `width` tokens. A longer sentence is cut."""

    def __init__(self, corpus: Corpus, width: int, short_fraction: float, cache: Cache) -> None:
        self._corpus, self._width, self._short_fraction = corpus, width, short_fraction
        key = ["chunks", corpus.fingerprint, corpus.sentence_count, width, short_fraction]
        self._starts = _index(cache, key, self._blocks)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Span:
        begin, end = self._starts[index : index + 2].tolist()
        return begin, end

    def _blocks(self) -> Iterator[np.ndarray]:
        ends = self._ends()
        while len(block := np.fromiter(itertools.islice(ends, 1 << 16), np.int64)):
            yield block

    def _ends(self) -> Iterator[int]:
        rng = random.Random(derive_seed("chunks"))
        for document in range(self._corpus.num_documents):
            begin, end = self._corpus.document(document)
            while begin < end:
                goal = rng.randint(2, self._width) if rng.random() < self._short_fraction else self._width
                begin = fill(self._corpus, (begin, end), goal, self._width)
                yield begin


def fill(corpus: Corpus, text: Span, goal: int, limit: int) -> int:
    """Where to cut `text`: at the first sentence end that reaches `goal` tokens, or the last within `limit`."""
    begin, end = text
    if end - begin <= min(goal, limit):
        return end
    breaks = corpus.sentence_breaks(begin, min(begin + limit + 1, end))
    if end <= begin + limit:
        breaks.append(end)
    return next((cut for cut in breaks if cut - begin >= goal), breaks[-1] if breaks else begin + limit)


def _index(cache: Cache, key: list, blocks: Callable[[], Iterator[np.ndarray]]) -> FileArray:
    """A zero and then the blocks, as one array that is kept in the cache instead of in memory."""

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            for block in itertools.chain([np.zeros(1)], blocks()):
                file.write(block.astype("<i8").data)

    stored = OpenFile(cache.get("indexes", [_INDEX_FORMAT, *key], write))
    return FileArray(stored, "<i8", 0, stored.size // 8)
