"""A query with its documents, each as a sequence of its own: from a record, or from two spans of a document."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pretrain.data.readers.pairs import layout_of
from pretrain.data.store.pairs import documents_in
from pretrain.data.store.shard import TARGET
from pretrain.data.stream.draws import below, draw, keys_of
from pretrain.data.stream.windows import Windows
from pretrain.errors import UserError
from pretrain.objectives.texts.base import Text, TextConsumer, Texts, wrap
from pretrain.tokenization.tokenizer import Vocabulary

_SHORTEST_SPAN = 8
_SPAN_FRACTIONS = (0.1, 0.5)
"""Of a window, as in Contriever."""


@dataclass(frozen=True, kw_only=True)
class TextGroup(Text):
    """The query, its positive and its negatives, one after another."""

    lengths: tuple[int, ...]
    contents: tuple[int, ...]
    """A hash for each. Those with the same one are no negatives for each other."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, texts: Sequence[np.ndarray], contents: Sequence[np.ndarray]) -> "TextGroup":
        sequences, hashes = [wrap(vocabulary, text) for text in texts], tuple(map(_hashed, contents))
        return cls(np.concatenate(sequences), lengths=tuple(map(len, sequences)), contents=hashes)


class PairConsumer(TextConsumer, Protocol):
    prefixes: tuple[str, str]
    prefix_ids: Sequence[list[int]]


class PairTexts(Texts):
    """A text that is too long loses its end."""

    is_one_sequence = False
    objective: PairConsumer

    def prepare(self) -> None:
        objective, wanted = self.objective, layout_of(self.objective.prefixes)
        for shard in (shard for shard in self.corpus.shards if shard.made_for != wanted):
            raise UserError(
                f"The data was tokenized for {shard.made_for or 'another objective'}, but this run is {wanted}.",
                "Name the files of pairs, or prepare them again with this experiment.",
            )
        specials = 1 + objective.vocabulary.has_start
        self._width = objective.max_length - specials
        sample = np.unique(np.linspace(0, len(self) - 1, min(len(self), 256)).astype(int))
        sampled = [np.array(list(map(len, self._texts(index, 0)))) for index in sample.tolist()]
        tokens = sum(int((np.minimum(lengths, self._width) + specials).sum()) for lengths in sampled)
        self.tokens_per_epoch = len(self) * tokens / max(1, len(sampled))
        self.cut_share = sum(lengths.max() > self._width for lengths in sampled) / max(1, len(sampled))
        """The fraction of the records that have a truncated text, in a sample."""

    def get(self, index: int, epoch: int) -> Text:
        texts, (of_query, of_document) = self._texts(index, epoch), map(len, self.objective.prefix_ids)
        # A text is the same as a query and as a document, whatever their prefixes.
        room, starts = max(1, self._width - max(of_query, of_document)), [of_query] + [of_document] * (len(texts) - 1)
        contents = [text[start : start + room] for text, start in zip(texts, starts, strict=True)]
        return TextGroup.of(self.objective.vocabulary, [text[: self._width] for text in texts], contents)

    def _texts(self, index: int, epoch: int) -> list[np.ndarray]:
        (shard, record), objective = self.corpus.locate(index), self.objective
        positive, *negatives = documents_in(shard.record(record, TARGET), objective.vocabulary.sep_id)
        if len(negatives) > (most := objective.config.max_negatives):
            key = keys_of("negatives", self.seed, np.array([index]), np.array([epoch]))
            negatives = [negatives[number] for number in draw(key, np.arange(len(negatives))).argsort()[:most]]
        return [shard.record(record), positive, *negatives]


class SpanPairTexts(Texts):
    """Two spans from each window of a document. They are drawn independently, so they may overlap."""

    objective: PairConsumer

    def prepare(self) -> None:
        objective = self.objective
        prefixes = list(map(len, objective.prefix_ids))
        specials = 1 + objective.vocabulary.has_start
        if (room := objective.max_length - specials - max(prefixes)) < 1:
            raise UserError(f"data.max_length is {objective.max_length}, which a prefix fills.", "Raise it.")
        self._windows = Windows(self.corpus, 2 * room, self.cache)
        self.count = len(self._windows)
        self.tokens_per_epoch = sum(_SPAN_FRACTIONS) * self.corpus.num_tokens + (2 * specials + sum(prefixes)) * len(
            self
        )

    def spans(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return np.stack(self._windows.spans(indices), axis=1)

    def take(self, indices: np.ndarray, epochs: np.ndarray) -> list[Text]:
        spans, keys = self.spans(indices, epochs), keys_of("spans", self.seed, indices, epochs)[:, None]
        sizes = np.diff(spans)
        shortest, longest = (np.ceil(fraction * sizes).astype(int) for fraction in _SPAN_FRACTIONS)
        shortest = np.minimum(np.maximum(shortest, _SHORTEST_SPAN), longest)
        lengths = shortest + below(draw(keys, np.arange(2)), longest - shortest + 1)
        begins = below(draw(keys, np.arange(2, 4)), sizes - lengths + 1)
        return list(map(self._pair, spans.tolist(), begins.tolist(), (begins + lengths).tolist()))

    def _pair(self, window: list[int], begins: list[int], ends: list[int]) -> Text:
        tokens, sides = self.corpus.tokens(*window), zip(self.objective.prefix_ids, begins, ends, strict=True)
        texts = [np.concatenate([np.array(prefix, np.int64), tokens[begin:end]]) for prefix, begin, end in sides]
        return TextGroup.of(self.objective.vocabulary, texts, [tokens] * 2)


def _hashed(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(ids.astype(np.int64).tobytes(), digest_size=8).digest(), signed=True)
