"""Pairs in the token store. A record's tokens are the query's, and its target holds the positive and the negatives."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.tokenization.encoders import Encoder, Rows

if TYPE_CHECKING:
    import transformers


class PairEncoder(TextEncoder):
    """The separator token comes between the documents. No text is ever tokenized to it."""

    def __init__(self, tokenizer: "transformers.PreTrainedTokenizerBase", separator: int) -> None:
        super().__init__(tokenizer, sentences=False, target=tokenizer)
        self._separator = separator

    def _target_ids(self, encoder: Encoder, targets: Sequence[str]) -> Rows:
        groups = [target.split(WORD_BREAK) for target in targets]
        ids = iter(encoder.ids(list(itertools.chain(*groups))))
        return [[one for _ in group for one in (self._separator, *next(ids))][1:] for group in groups]


def documents_in(target: np.ndarray, separator: int) -> list[np.ndarray]:
    edges = [-1, *np.flatnonzero(target == separator).tolist(), len(target)]
    return [target[before + 1 : end] for before, end in itertools.pairwise(edges)]
