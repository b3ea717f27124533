"""From a file's passages to its shard."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import transformers
from tokenizers import Tokenizer

from pretrain.data.readers.base import Passage
from pretrain.data.sentences import split_sentences
from pretrain.data.store import SENTENCE_ENDS, TARGET, TOKENS, ShardWriter
from pretrain.data.tokenizer import corpus_encoder

_BATCH_CHARACTERS = 1 << 21
_BATCH_PASSAGES = 1 << 14


class Encoded(NamedTuple):
    """A batch of passages. Ends count from its start."""

    tokens: np.ndarray
    passage_ends: np.ndarray
    ends_document: np.ndarray
    targets: np.ndarray
    target_ends: np.ndarray
    """For each document that ends here, if documents have targets."""


class TextEncoder:
    def __init__(
        self,
        tokenizer: transformers.PreTrainedTokenizerBase,
        sentences: bool,
        target: transformers.PreTrainedTokenizerBase | None = None,
    ) -> None:
        self._encoder, encoder_digest = corpus_encoder(tokenizer)
        self._target_encoder: Tokenizer | None = None
        target_digest = None
        if target is not None:
            self._target_encoder, target_digest = corpus_encoder(target)
        self._sentences, self._unknown_id = sentences, tokenizer.unk_token_id
        self.key = [encoder_digest, target_digest, sentences]
        self.columns: dict[str, type] = {TOKENS: id_type(tokenizer)}
        self.columns |= {SENTENCE_ENDS: np.int64} if sentences else {}
        self.columns |= {TARGET: id_type(target)} if target is not None else {}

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
        """Documents and sentences that gave no token are dropped."""
        last_document_end = 0
        for batch in batches:
            start = writer.num_tokens
            document_ends = batch.passage_ends[batch.ends_document]
            is_kept = np.diff(document_ends + start, prepend=last_document_end) > 0
            document_ends = document_ends[is_kept]
            last_document_end = int((document_ends + start).max(initial=last_document_end))
            writer.extend(TOKENS, batch.tokens, document_ends)
            writer.notes.dropped += len(is_kept) - len(document_ends)
            writer.notes.unknown += int(np.count_nonzero(batch.tokens == self._unknown_id))
            if self._sentences:
                ends = np.unique(batch.passage_ends[batch.passage_ends > 0])
                writer.extend(SENTENCE_ENDS, ends + start, ends.searchsorted(document_ends, side="right"))
            if self._target_encoder is not None:
                lengths = np.diff(batch.target_ends, prepend=0)
                writer.extend(TARGET, batch.targets[np.repeat(is_kept, lengths)], np.cumsum(lengths[is_kept]))

    def _encode_batch(self, batch: list[Passage]) -> Encoded:
        batch = list(_as_sentences(batch)) if self._sentences else batch
        texts, flags, translations = zip(*batch, strict=True)
        targets = np.empty(0, np.uint32), np.empty(0, np.int64)
        if self._target_encoder is not None:
            targets = _ids(self._target_encoder, list(itertools.compress(translations, flags)), self.columns[TARGET])
        return Encoded(*_ids(self._encoder, list(texts), self.columns[TOKENS]), np.array(flags), *targets)


def id_type(tokenizer: transformers.PreTrainedTokenizerBase) -> type:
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
    ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
    return np.fromiter(ids, dtype, ends[-1] if texts else 0), ends


def _as_sentences(passages: Iterable[Passage]) -> Iterator[Passage]:
    for text, ends_document, target in passages:
        *sentences, last = split_sentences(text) or [""]
        yield from (Passage(sentence, False) for sentence in sentences)
        yield Passage(last, ends_document, target)
