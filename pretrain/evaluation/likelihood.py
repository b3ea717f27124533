"""Pseudo-likelihood: each token of a sample is masked and predicted in a sequence of its own.

That favours a fine vocabulary, since the other pieces of a word give the masked one away. So bits per byte also
masks the rest of the word: the pieces' probabilities then multiply to that of the whole word.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pretrain.build.inputs import Inputs
from pretrain.data.stream.order import Permutation
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.masked_copies import MaskedCopies
from pretrain.evaluation.text_samples import sample_pieces, tokenize
from pretrain.models.batch import Example
from pretrain.objectives.examples import Examples
from pretrain.objectives.texts.base import wrap
from pretrain.tokenization.encoders import encoder_of

_BYTES_PER_TOKEN = 4
_BITS_PER_LOST_BYTE = 8


class PseudoLikelihood:
    def __init__(self, evaluator: Evaluator, inputs: Inputs, sample_bytes: int) -> None:
        self._evaluator, self._inputs, self._sample_bytes = evaluator, inputs, sample_bytes
        self._vocabulary = inputs.vocabulary

    def of_text(self, texts: Iterable[str]) -> dict[str, float]:
        """What the tokenizer loses costs the model nothing, so it is charged as if it were spelt out."""
        pieces, encoder = sample_pieces(texts, self._sample_bytes), encoder_of(self._inputs.tokenizer)
        encoded = [tokenize(encoder, piece) for piece in pieces]
        width = self._inputs.objective.max_length - 1 - self._vocabulary.has_start
        windows = (one.ids[start : start + width] for one in encoded for start in range(0, len(one.ids), width))
        words = self._copies([Example(wrap(self._vocabulary, window)) for window in windows]).within_word()
        is_last = words.ends == words.begins + 1  # for a word's last piece the two ways of masking are the same
        last, earlier = self._loss(words.select(is_last)), words.select(~is_last)
        by_token = last + self._loss(replace(earlier, ends=earlier.begins + 1))
        size = sum(len(piece.encode()) for piece in pieces)
        unknown, altered = sum(one.unknown_bytes for one in encoded), sum(one.altered_bytes for one in encoded)
        bits = (last + self._loss(earlier)) / math.log(2) + _BITS_PER_LOST_BYTE * (unknown + altered)
        return {
            "pseudo_perplexity": _perplexity(by_token, len(words)),
            "bits_per_byte": bits / size,
            "unknown_share": unknown / size,
            "altered_share": altered / size,
            "sample_bytes": size,
        }

    def of_examples(self, examples: Examples) -> dict[str, float]:
        """For tokens whose text is not available."""
        rows, tokens = [], 0
        for row in _restored(examples):
            if tokens * _BYTES_PER_TOKEN >= self._sample_bytes:
                break
            rows.append(row)
            tokens += int(np.count_nonzero(~self._vocabulary.is_special[row.input_ids]))
        return {"pseudo_perplexity": _perplexity(self._loss(self._copies(rows)), tokens)}

    def _copies(self, rows: Sequence[Example]) -> MaskedCopies:
        """The unknown token is a special one, so the model gets no credit for predicting it."""
        return MaskedCopies.of(self._vocabulary, rows, self._vocabulary.is_special)

    def _loss(self, copies: MaskedCopies) -> float:
        return float(self._evaluator.losses(copies).sum())


def _restored(examples: Examples) -> Iterator[Example]:
    """Shuffled, and without their masks."""
    order = Permutation(len(examples), "sample")
    for example in (examples.build(order[turn], 0) for turn in range(len(examples))):
        ids, (positions, labels) = example.input_ids.copy(), example.targets["mlm"]
        ids[positions] = labels
        yield Example(ids, {}, example.second_segment)


def _perplexity(loss: float, count: int) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss / count)) if count else math.nan
