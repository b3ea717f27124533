"""Tokenizing a file's passages, and writing them to a shard."""

import array
import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import transformers
from tokenizers import Tokenizer

from pretrain.data.readers.base import WORD_BREAK, Passage
from pretrain.data.store.sentences import split_sentences
from pretrain.data.store.shard import LABEL_NAME, SENTENCE_ENDS, TARGET, TOKENS, WORD_ENDS, ShardWriter
from pretrain.tokenization.tokenizer import corpus_encoder

_BATCH_CHARACTERS = 1 << 19
_BATCH_PASSAGES = 1 << 12
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH")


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


class TextEncoder:
    def __init__(
        self,
        tokenizer: transformers.PreTrainedTokenizerBase,
        sentences: bool,
        target: transformers.PreTrainedTokenizerBase | None = None,
        labels: bool = False,
        words: bool = False,
    ) -> None:
        self._encoder, encoder_digest = corpus_encoder(tokenizer)
        self._target_encoder: Tokenizer | None
        self._target_encoder, target_digest = (None, None) if target is None else corpus_encoder(target)
        self._sentences, self._unknown_id = sentences, tokenizer.unk_token_id
        self.target_size = None if target is None else max(target.get_vocab().values()) + 1
        self.key = [encoder_digest, target_digest, sentences]
        self.columns: dict[str, type] = {TOKENS: _id_type(tokenizer)}
        self.columns |= {SENTENCE_ENDS: np.int64} if sentences else {}
        self.columns |= {TARGET: _id_type(target)} if target is not None else {}
        self.columns |= {LABEL_NAME: np.uint8} if labels else {}
        self.columns |= {WORD_ENDS: np.int64} if words else {}

    def encode(self, batches: Iterable[list[Passage]]) -> Iterator[Encoded]:
        """The tokenizer works on all cores and without the GIL, while this thread reads the next batch."""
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
            writer.stats.unknown += int(np.count_nonzero(batch.tokens == self._unknown_id))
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
        batch = list(_as_sentences(batch)) if self._sentences else batch
        texts, flags, translations, names = zip(*batch, strict=True)
        targets = labels = np.empty(0, np.uint8), np.empty(0, np.int64)
        if self._target_encoder is not None:
            targets = _ids(self._target_encoder, list(itertools.compress(translations, flags)), self.columns[TARGET])
        if LABEL_NAME in self.columns:
            utf8 = [name.encode() for name in itertools.compress(names, flags)]
            labels = (
                np.frombuffer(b"".join(utf8), np.uint8),
                np.cumsum([len(name) for name in utf8], dtype=np.int64),
            )
        if WORD_ENDS not in self.columns:
            tokens, ends = _ids(self._encoder, list(texts), self.columns[TOKENS])
            return Encoded(tokens, ends, np.array(flags), *targets, *labels, ends[:0])
        words = [text.split(WORD_BREAK) for text in texts]
        if LABEL_NAME in self.columns:
            tokens, ends = self._encode_tagged(words)
        else:
            tokens, ends = _ids(self._encoder, list(itertools.chain(*words)), self.columns[TOKENS])
        return Encoded(tokens, ends[np.cumsum(list(map(len, words))) - 1], np.array(flags), *targets, *labels, ends)

    def _encode_tagged(self, sentences: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Tokenize words as in running text. A word without a token becomes the unknown token, to keep its tag."""
        spaced = [_after_space(word) if n else word for words in sentences for n, word in enumerate(words)]
        tokens, ends = _ids(self._encoder, spaced, self.columns[TOKENS])
        has_tag = np.repeat([words != [""] for words in sentences], list(map(len, sentences)))
        is_lost = has_tag & (np.diff(ends, prepend=0) == 0)
        return np.insert(tokens, ends[is_lost], self._unknown_id or 0), ends + is_lost.cumsum()


def _after_space(word: str) -> str:
    """Chinese and Japanese have no spaces between words."""
    return word if word and unicodedata.name(word[0], "").startswith(_UNSPACED) else f" {word}"


def _id_type(tokenizer: transformers.PreTrainedTokenizerBase) -> type:
    return np.uint16 if max(tokenizer.get_vocab().values()) < 1 << 16 else np.uint32


def batches_of(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _ids(encoder: Tokenizer, texts: list[str], dtype: type) -> tuple[np.ndarray, np.ndarray]:
    encodings = encoder.encode_batch_fast(texts, add_special_tokens=False)
    ends = np.fromiter(map(len, encodings), np.int64, len(encodings)).cumsum()
    ids = array.array("I")
    for encoding in encodings:
        ids.fromlist(encoding.ids)
    return np.frombuffer(ids, np.uint32).astype(dtype), ends


def _as_sentences(passages: Iterable[Passage]) -> Iterator[Passage]:
    for passage in passages:
        *sentences, last = split_sentences(passage.text) or [""]
        yield from (Passage(sentence, False) for sentence in sentences)
        yield passage._replace(text=last)
