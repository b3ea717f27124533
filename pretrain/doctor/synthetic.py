"""A synthetic corpus and vocabulary, for training without the network. Each word is one token."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PAD, _, CLS, SEP, MASK = range(len(SPECIAL_TOKENS))
BERT_VOCAB_SIZE = 30522


def write_vocabulary(file: Path, size: int) -> Path:
    file.write_text("\n".join([*SPECIAL_TOKENS, *map(_word, range(len(SPECIAL_TOKENS), size))]) + "\n")
    return file


def make_texts(lengths: Sequence[int] | np.ndarray, vocab_size: int) -> list[np.ndarray]:
    """Token ids from a fixed seed. Their frequencies follow Zipf's law, so a model has something to learn."""
    weights = 1 / np.arange(1, vocab_size - len(SPECIAL_TOKENS) + 1)
    ids = np.random.default_rng(0).choice(len(weights), sum(lengths), p=weights / weights.sum())
    return np.split(ids + len(SPECIAL_TOKENS), np.cumsum(lengths)[:-1])


def spell(ids: np.ndarray) -> str:
    return " ".join(map(_word, ids.tolist()))


def write_documents(file: Path, documents: Iterable[str]) -> Path:
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return file


def _word(token_id: int) -> str:
    return f"w{token_id}"
