"""Pairs in the token store. A record's tokens are the query's, and its target holds the positive and the negatives."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.shard import TARGET
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.tokenization.encoders import Encoder, Rows

if TYPE_CHECKING:
    import transformers

_RECORDS_AT_A_TIME = 4096


class PairEncoder(TextEncoder):
    """The separator token comes between the documents. No text is ever tokenized to it."""

    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerBase", separator: int) -> None:
        super().__init__(tokenizer, sentences=False, target=tokenizer)
        self._separator = separator

    def _target_ids(self, encoder: Encoder, targets: Sequence[str]) -> Rows:
        groups = [target.split(WORD_BREAK) for target in targets]
        ids = iter(encoder.ids(list(itertools.chain(*groups))))
        return [[one for _ in group for one in (self._separator, *next(ids))][1:] for group in groups]


def longest_document(corpus: Corpus, separator: int, enough: int) -> int:
    """The tokens of the longest positive or negative. The search ends at one that has `enough`."""
    longest = 0
    for part in corpus.parts:
        for first in range(part.first, part.stop, _RECORDS_AT_A_TIME):
            offsets = part.shard.offsets(TARGET)[first : min(first + _RECORDS_AT_A_TIME, part.stop) + 1]
            if longest < min(enough, np.diff(offsets).max()):
                tokens = part.shard.values(TARGET)[int(offsets[0]) : int(offsets[-1])]
                tokens = np.insert(tokens, (offsets - offsets[0]).astype(np.int64), separator)
                longest = max(longest, int(np.diff(np.flatnonzero(tokens == separator)).max()) - 1)
    return longest


def documents_in(target: np.ndarray, separator: int) -> list[np.ndarray]:
    edges = [-1, *np.flatnonzero(target == separator).tolist(), len(target)]
    return [target[before + 1 : end] for before, end in itertools.pairwise(edges)]
