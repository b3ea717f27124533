"""Stores in which every token is unique, so that a test can tell where each one went."""

import numpy as np

from pretrain.data.corpus import Corpus
from pretrain.data.store import SENTENCE_ENDS, TOKENS, Shard, ShardWriter
from pretrain.data.tokenizer import Vocabulary

FIRST_ORDINARY = 5


def numbered_corpus(folder, lengths, shards=1, sentence=4):
    paths, first = [], FIRST_ORDINARY
    for number, group in enumerate(np.array_split(lengths, shards)):
        paths.append(folder / str(number))
        with ShardWriter(paths[-1], {TOKENS: np.uint32, SENTENCE_ENDS: np.int64}) as writer:
            for length in group:
                ends = writer.num_tokens + np.array([*range(sentence, length, sentence), length])
                writer.extend(SENTENCE_ENDS, ends, [len(ends)])
                writer.extend(TOKENS, np.arange(first, first + length), [length])
                first += length
    return Corpus.of([Shard(path) for path in paths])


def vocabulary_of(size):
    is_special = np.arange(size) < FIRST_ORDINARY
    return Vocabulary(size=size, cls_id=2, sep_id=3, mask_id=4, pad_id=0, is_special=is_special, fingerprint="")


def documents_of(corpus):
    return [corpus.tokens(*corpus.document(index)).tolist() for index in range(corpus.num_documents)]
