"""Tokenizing a file's passages, and writing them to a shard.

A document gets the ids that the tokenizer gives its whole text. Sentences and words are then found among those ids.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pretrain.data.readers.base import WORD_BREAK, Passage
from pretrain.data.store.sentences import is_unspaced, running_text, split_sentences, with_spaces
from pretrain.data.store.shard import LABEL_NAME, SENTENCE_ENDS, TARGET, TOKENS, WORD_ENDS, ShardWriter
from pretrain.tokenization.encoders import Encoder, Rows, encoder_of, tokenizer_threads

if TYPE_CHECKING:
    import transformers

_BATCH_CHARACTERS = 1 << 19
_BATCH_PASSAGES = 1 << 12
_CONTEXT_CHARACTERS = 1 << 10
_BLOB_CHARACTERS, _UNKNOWN_PER_KNOWN = 1000, 20
"""They bound the unknown characters that a passage counts for, so that a few blobs do not outweigh a corpus."""


class Encoded(NamedTuple):
    """A tokenized batch of passages. Ends count from its start, and its arrays are cached in this order."""

    tokens: np.ndarray
    passage_ends: np.ndarray
    ends_document: np.ndarray
    targets: np.ndarray
    target_ends: np.ndarray
    """For each document that ends here, if documents have targets."""
    labels: np.ndarray
    label_ends: np.ndarray
    word_ends: np.ndarray
    characters: np.ndarray
    """As in `ShardStats`."""


class _InnerPassage(Passage):
    """A part of a longer document, with the text around it, on which the tokens at its edges depend."""

    before: str
    after: str


class TextEncoder:
    def __init__(
        self,
        tokenizer: transformers.PreTrainedTokenizerBase,
        sentences: bool,
        target: transformers.PreTrainedTokenizerBase | None = None,
        labels: bool = False,
        words: bool = False,
    ) -> None:
        self.encoder, self._sentences, self._has_words = encoder_of(tokenizer), sentences, words
        self._target_encoder = None if target is None else encoder_of(target, is_target=not labels)
        self.target_size = None if target is None else max(target.get_vocab().values()) + 1
        self.key = [self.encoder.digest, self._target_encoder and self._target_encoder.digest, sentences]
        self.columns: dict[str, type] = {TOKENS: _id_type(tokenizer)}
        self.columns |= {SENTENCE_ENDS: np.int64} if sentences else {}
        self.columns |= {TARGET: _id_type(target)} if target is not None else {}
        self.columns |= {LABEL_NAME: np.uint8} if labels else {}
        self.columns |= {WORD_ENDS: np.int64} if words else {}

    def encode(self, batches: Iterable[list[Passage]]) -> Iterator[Encoded]:
        """The tokenizer works on all cores and without the GIL, while this thread reads the next batch."""
        if tokenizer_threads() == 1:  # as in a worker, which must keep to one core
            yield from map(self._encode_batch, batches)
            return
        with ThreadPoolExecutor(2) as pool:
            running = []
            for batch in batches:
                running.append(pool.submit(self._encode_batch, batch))
                if len(running) > 2:
                    yield running.pop(0).result()
            yield from (job.result() for job in running)

    def write(self, batches: Iterable[Encoded], writer: ShardWriter) -> None:
        """Documents and sentences without a token are dropped."""
        last_document_end = 0
        for batch in batches:
            start = writer.num_tokens
            document_ends = batch.passage_ends[batch.ends_document]
            is_kept = np.diff(document_ends + start, prepend=last_document_end) > 0
            document_ends = document_ends[is_kept]
            last_document_end = int((document_ends + start).max(initial=last_document_end))
            writer.extend(TOKENS, batch.tokens, document_ends)
            writer.stats.dropped += len(is_kept) - len(document_ends)
            writer.stats.unknown += int(np.count_nonzero(batch.tokens == self.encoder.unknown_id))
            writer.stats.characters = (batch.characters + writer.stats.characters).tolist()
            for column, all_ends in ((SENTENCE_ENDS, batch.passage_ends), (WORD_ENDS, batch.word_ends)):
                if column in self.columns:
                    ends = np.unique(all_ends[all_ends > 0])
                    writer.extend(column, ends + start, ends.searchsorted(document_ends, side="right"))
            for column, values, ends in (
                (TARGET, batch.targets, batch.target_ends),
                (LABEL_NAME, batch.labels, batch.label_ends),
            ):
                if column in self.columns:
                    lengths = np.diff(ends, prepend=0)
                    writer.extend(column, values[np.repeat(is_kept, lengths)], np.cumsum(lengths[is_kept]))

    def _encode_batch(self, batch: list[Passage]) -> Encoded:
        lasts = [passage for passage in batch if passage.ends_document]
        targets = labels = np.empty(0, np.uint8), np.empty(0, np.int64)
        target_characters = [0, 0]
        if self._target_encoder is not None:
            translations = [passage.target or "" for passage in lasts]
            targets = _joined(self._target_ids(self._target_encoder, translations), self.columns[TARGET])
            target_characters = _count_characters(self._target_encoder, translations, *targets)
        if LABEL_NAME in self.columns:
            utf8 = [(passage.label or "").encode() for passage in lasts]
            labels = np.frombuffer(b"".join(utf8), np.uint8), np.cumsum(list(map(len, utf8)), dtype=np.int64)
        is_tagged = self._has_words and LABEL_NAME in self.columns
        rows, sentences, words = self._encode_tagged(batch) if is_tagged else self._encode_running(batch)
        tokens, ends = _joined(rows, self.columns[TOKENS])
        characters = _count_characters(self.encoder, [passage.text for passage in batch], tokens, ends)
        flags = np.array([passage.ends_document for passage in batch])
        sentence_ends, word_ends = _ends(ends, sentences), _ends(ends, words)
        if any(sentences):  # each sentence counts as a passage
            counts = np.array([len(breaks) + 1 for breaks in sentences])
            flags = np.isin(np.arange(counts.sum()), (counts.cumsum() - 1)[flags])
        counted = np.array([characters, target_characters], np.int64)
        return Encoded(tokens, sentence_ends, flags, *targets, *labels, word_ends, counted)

    def _target_ids(self, encoder: Encoder, targets: Sequence[str]) -> Rows:
        return encoder.ids(targets)

    def _encode_running(self, batch: list[Passage]) -> tuple[Rows, Rows, Rows]:
        """Each passage's ids, and where among them a sentence ends and where a word does."""
        listed = [p.before + p.text + p.after if isinstance(p, _InnerPassage) else p.text for p in batch]
        texts = list(map(self._as_text, listed))
        sentences = [_breaks(split_sentences(text)) if self._sentences else [] for text in texts]
        words = [_breaks(with_spaces(text.split(WORD_BREAK))) if self._has_words else [] for text in listed]
        positions = [sorted({*a, *b}) if a and b else a or b for a, b in zip(sentences, words, strict=True)]
        rows, counts = self.encoder.ids_and_counts(texts, positions)
        for n, passage in enumerate(batch):
            first = 0
            if isinstance(passage, _InnerPassage):
                first, rows[n] = self._without_context(passage, rows[n])
            if positions[n]:
                count_at = dict(zip(positions[n], counts[n], strict=True))
                for breaks in (sentences, words):
                    own = (count_at[position] - first for position in breaks[n])
                    breaks[n] = [count for count in own if 0 < count < len(rows[n])]
        return rows, sentences, words

    def _without_context(self, passage: _InnerPassage, ids: list[int]) -> tuple[int, list[int]]:
        """The number of tokens before the passage, and its own ids. It ends where the next passage will begin."""
        up_to_cut = passage.before + passage.text
        tail = _tail(up_to_cut) if passage.after else ""
        texts = list(map(self._as_text, (passage.before, tail, tail + passage.after)))
        before, tail_ids, across_cut = self.encoder.ids(texts)
        following = across_cut[len(tail_ids) :]
        end = len(ids) - len(following)
        if ids[end:] != following:  # within a word that is longer than the context
            (ids,) = self.encoder.ids([self._as_text(up_to_cut)])
            end = len(ids)
        return len(before), ids[len(before) : end]

    def _as_text(self, text: str) -> str:
        return running_text(text) if self._has_words else text

    def _encode_tagged(self, batch: list[Passage]) -> tuple[Rows, Rows, Rows]:
        """Word by word, since a tag needs a token of its own. A word without one becomes the unknown token."""
        sentences = [_as_tagged(passage.text.split(WORD_BREAK)) if passage.text else [] for passage in batch]
        ids = iter(self.encoder.ids(list(itertools.chain(*sentences))))
        words = [[next(ids) or [self.encoder.unknown_id or 0] for _ in sentence] for sentence in sentences]
        return [list(itertools.chain(*one)) for one in words], [[]] * len(batch), list(map(_breaks, words))


def _as_tagged(words: list[str]) -> list[str]:
    """As in `" ".join(words)`. A sentence in a script without spaces is read as with `is_split_into_words`."""
    if 2 * sum(is_unspaced(word[:1]) for word in words) > len(words):
        return words
    return [words[0], *(f" {word}" for word in words[1:])]


def _breaks(parts: Sequence[Sequence]) -> list[int]:
    return list(itertools.accumulate(map(len, parts[:-1])))


def _ends(ends: np.ndarray, breaks: Rows) -> np.ndarray:
    """Each row's breaks and its end, counted from the start of the first row."""
    starts = np.repeat(ends - np.diff(ends, prepend=0), list(map(len, breaks)))
    return np.sort(np.concatenate([ends, starts + np.fromiter(itertools.chain(*breaks), np.int64)]))


def _count_characters(encoder: Encoder, texts: Sequence[str], tokens: np.ndarray, ends: np.ndarray) -> list[int]:
    """About how many characters the known tokens stand for, and how many the unknown ones."""
    if encoder.unknown_id is None or not len(tokens):
        return [0, 0]
    known, unknown = (
        np.diff(np.concatenate([[0], values.cumsum()])[ends], prepend=0)
        for values in (encoder.lengths[tokens], tokens == encoder.unknown_id)
    )
    lost = (
        min(
            max(len("".join(texts[n].split())) - known[n], unknown[n]), _BLOB_CHARACTERS + _UNKNOWN_PER_KNOWN * known[n]
        )
        for n in np.flatnonzero(unknown).tolist()
    )
    return [int(known.sum()), int(sum(lost))]


def _id_type(tokenizer: transformers.PreTrainedTokenizerBase) -> type:
    return np.uint16 if max(tokenizer.get_vocab().values()) < 1 << 16 else np.uint32


def batches_of(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in _with_context(passages):
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _with_context(passages: Iterable[Passage]) -> Iterator[Passage]:
    before, remaining = "", iter(passages)
    passage = next(remaining, None)
    while passage is not None:
        if passage.ends_document and not before:
            yield passage
            passage = next(remaining, None)
            continue
        inner, passage = _InnerPassage(*passage), next(remaining, None)
        inner.before = before
        inner.after = "" if inner.ends_document or passage is None else passage.text[:_CONTEXT_CHARACTERS]
        before = "" if inner.ends_document else _tail(before + inner.text)
        yield inner


def _tail(text: str) -> str:
    return text[-_CONTEXT_CHARACTERS:]


def _joined(rows: Rows, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    ids = array.array("I")
    for row in rows:
        ids.fromlist(row)
    return np.frombuffer(ids, np.uint32).astype(dtype), np.cumsum(list(map(len, rows)), dtype=np.int64)
