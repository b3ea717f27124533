"""The clean texts from which objectives make their examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pretrain.data.store.corpus import Corpus, Span
from pretrain.data.stream.order import derive_seed
from pretrain.data.stream.spans import Windows
from pretrain.models.batch import Targets
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary


@dataclass(frozen=True)
class Text:
    """Only `ids` is public: `[CLS] a window of a document [SEP]`, for a user's objective."""

    ids: np.ndarray
    second_segment: int | None = None
    label: int | None = None
    target: np.ndarray | None = None
    """What a decoder is to produce, wrapped like `ids`."""
    word_starts: np.ndarray | None = None
    """A flag for each id, if the corpus gives its words."""
    stored_mask: tuple[np.ndarray, Targets[np.ndarray]] | None = None


class Texts(Protocol):
    tokens_per_epoch: float

    def __len__(self) -> int: ...

    def length(self, index: int, epoch: int) -> int: ...

    def get(self, index: int, epoch: int) -> Text: ...


def wrap(vocabulary: Vocabulary, *segments: Sequence[int] | np.ndarray) -> np.ndarray:
    """`[CLS] A [SEP] B [SEP]`. A tokenizer without a start token, as T5's, gets none."""
    parts = [part for segment in segments for part in (np.asarray(segment, np.int64), [vocabulary.sep_id])]
    return np.concatenate([[vocabulary.cls_id], *parts] if vocabulary.has_start else parts, dtype=np.int64)


def text_of(corpus: Corpus, vocabulary: Vocabulary, spans: Sequence[Span], label: int | None = None) -> Text:
    ids = wrap(vocabulary, *(corpus.tokens(*span) for span in spans))
    second = spans[0][1] - spans[0][0] + 1 + vocabulary.has_start if len(spans) > 1 else None
    starts = None
    if corpus.has_words:
        flags = [part for span in spans for part in (corpus.word_starts(*span), [True])]
        starts = np.concatenate([[True], *flags] if vocabulary.has_start else flags)
    return Text(ids, second, label, word_starts=starts)


class WindowTexts:
    """Short sequences come from cutting some windows in two, so that they cost no text."""

    def __init__(
        self, corpus: Corpus, vocabulary: Vocabulary, max_length: int, short_share: float, seed: int, cache: Cache
    ) -> None:
        self._corpus, self._seed, self._vocabulary = corpus, seed, vocabulary
        self._specials = 1 + vocabulary.has_start
        self._windows = Windows(corpus, max_length - self._specials, cache)
        self._num_cut = round(len(self._windows) * short_share / (2 - short_share))
        self.tokens_per_epoch: float = corpus.num_tokens + self._specials * len(self)

    def __len__(self) -> int:
        return len(self._windows) + self._num_cut

    def length(self, index: int, epoch: int) -> int:
        begin, end = self._span(index, epoch)
        return end - begin + self._specials

    def get(self, index: int, epoch: int) -> Text:
        return text_of(self._corpus, self._vocabulary, [self._span(index, epoch)])

    def _span(self, index: int, epoch: int) -> Span:
        if not self._num_cut:
            return self._windows[index]
        # The examples are spread evenly over the windows, from an offset that moves with the epoch.
        count = len(self._windows)
        window = index * count // len(self)
        is_first = (index - 1) * count // len(self) != window
        is_last = (index + 1) * count // len(self) != window
        begin, end = self._windows[(window + derive_seed("short", self._seed, epoch)) % count]
        if (is_first and is_last) or end - begin == 1:
            return begin, end
        cut = begin + 1 + derive_seed("cut", self._seed, epoch, window) % (end - begin - 1)
        return (begin, cut) if is_first else (cut, end)
