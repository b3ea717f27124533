"""Tokenizing files into the cache, a shard for each."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers

from pretrain.data import store
from pretrain.data.corpus import Corpus
from pretrain.data.readers import format_of, read_passages
from pretrain.data.readers.base import Passage, ReadOptions
from pretrain.data.sentences import split_sentences
from pretrain.data.store import SENTENCE_ENDS, TOKENS, Shard, ShardWriter
from pretrain.data.tokenizer import corpus_encoder
from pretrain.errors import UserError
from pretrain.storage.cache import Cache

_BATCH_CHARACTERS = 1 << 22
_BATCH_PASSAGES = 1 << 14
_SECONDS_BETWEEN_REPORTS = 10

log = logging.getLogger(__name__)


@dataclass
class _Encoded:
    tokens: np.ndarray
    passage_ends: np.ndarray
    ends_document: np.ndarray


class CorpusTokenizer:
    def __init__(
        self, tokenizer: transformers.PreTrainedTokenizerBase, options: ReadOptions, sentences: bool, cache: Cache
    ) -> None:
        self._encoder, encoder_digest = corpus_encoder(tokenizer)
        self._dtype = np.uint16 if max(tokenizer.get_vocab().values()) < 1 << 16 else np.uint32
        self._options, self._sentences, self._cache = options, sentences, cache
        self._key = [store.FORMAT, encoder_digest, vars(options), sentences]
        self._next_report = 0.0

    def corpus(self, files: Sequence[Path], key: str, rank: int = 0, num_ranks: int = 1) -> Corpus:
        """Ranks that share the cache each do their own files first, and then find the others' done."""
        for file in files[rank::num_ranks]:
            self.shard(file)
        shards = []
        for file in files:
            shards.append(self.shard(file))
            if not shards[-1].records:
                raise UserError(f"{key}: {file} holds no text.", "Remove it from the list, or fill it.")
        return Corpus.of(shards)

    def shard(self, file: Path) -> Shard:
        key = [*self._key, self._cache.content_digest(file), format_of(file)]
        return Shard(self._cache.get("shards", key, lambda draft: self._write(file, draft)))

    def _write(self, file: Path, draft: Path) -> None:
        passages = read_passages(file, self._options)
        columns = {TOKENS: self._dtype} | ({SENTENCE_ENDS: np.int64} if self._sentences else {})
        with ShardWriter(draft, columns) as writer:
            last_document_end = 0
            for batch in self._encode(_as_sentences(passages) if self._sentences else passages):
                self._report(file, writer.num_tokens)
                start = writer.num_tokens
                # np.unique drops documents and sentences that gave no token.
                document_ends = np.unique(batch.passage_ends[batch.ends_document])
                document_ends = document_ends[document_ends + start > last_document_end]
                last_document_end = int((document_ends + start).max(initial=last_document_end))
                writer.extend(TOKENS, batch.tokens, document_ends)
                if self._sentences:
                    ends = np.unique(batch.passage_ends[batch.passage_ends > 0])
                    writer.extend(SENTENCE_ENDS, ends + start, ends.searchsorted(document_ends, side="right"))

    def _encode(self, passages: Iterable[Passage]) -> Iterator[_Encoded]:
        """The tokenizer works on all cores and without the GIL, while this thread reads the next batch."""
        with ThreadPoolExecutor(2) as pool:
            running = []
            for batch in _batches(passages):
                running.append(pool.submit(self._encode_batch, batch))
                if len(running) > 1:
                    yield running.pop(0).result()
            yield from (job.result() for job in running)

    def _encode_batch(self, batch: list[Passage]) -> _Encoded:
        encodings = self._encoder.encode_batch_fast([passage.text for passage in batch], add_special_tokens=False)
        ends = np.cumsum([len(encoding) for encoding in encodings])
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        flags = np.array([passage.ends_document for passage in batch])
        return _Encoded(np.fromiter(ids, self._dtype, ends[-1]), ends, flags)

    def _report(self, file: Path, tokens: int) -> None:
        if time.monotonic() >= self._next_report:
            log.info("Tokenizing %s%s", file, f": {tokens:,} tokens so far" if tokens else "")
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS


def _as_sentences(passages: Iterable[Passage]) -> Iterator[Passage]:
    for text, ends_document in passages:
        *sentences, last = split_sentences(text) or [""]
        yield from (Passage(sentence, False) for sentence in sentences)
        yield Passage(last, ends_document)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
