"""Copies of sequences, in each of which one token is masked and predicted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.objectives.examples import Examples
from pretrain.objectives.words import WordFinder
from pretrain.tokenization.tokenizer import Vocabulary

TERM = "mlm"


@dataclass(frozen=True)
class MaskedCopies(Examples):
    """Places count in `ids`. A copy hides the tokens from its `begin` up to its `end`, and predicts the first."""

    vocabulary: Vocabulary
    ids: np.ndarray
    """The sequences, one after another."""
    offsets: np.ndarray
    first_segments: np.ndarray
    sequences: np.ndarray
    """For each copy, the sequence that it is of."""
    begins: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, vocabulary: Vocabulary, sequences: Sequence[Example], is_skipped: np.ndarray) -> "MaskedCopies":
        """One for each token, except for the ids that `is_skipped` flags."""
        ids = np.concatenate([np.empty(0, np.int64), *(one.input_ids for one in sequences)])
        offsets = np.cumsum([0, *(one.length for one in sequences)])
        firsts = np.array([one.length if one.second_segment is None else one.second_segment for one in sequences])
        begins = np.flatnonzero(~is_skipped[ids])
        return cls(vocabulary, ids, offsets, firsts, offsets.searchsorted(begins, "right") - 1, begins, begins + 1)

    def within_word(self) -> "MaskedCopies":
        """Each also hides the later tokens of its word, which would give the predicted one away."""
        starts = np.append(np.flatnonzero(WordFinder(self.vocabulary, None)(self.ids)), len(self.ids))
        return replace(self, ends=starts[starts.searchsorted(self.begins, "right")])

    def select(self, is_kept: np.ndarray) -> "MaskedCopies":
        return replace(self, sequences=self.sequences[is_kept], begins=self.begins[is_kept], ends=self.ends[is_kept])

    def __len__(self) -> int:
        return len(self.begins)

    def lengths(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return self.offsets[self.sequences[indices] + 1] - self.offsets[self.sequences[indices]]

    def pack(self, indices: np.ndarray, epochs: np.ndarray, terms: Sequence[str]) -> PackedBatch:
        sequences, begins, lengths = self.sequences[indices], self.begins[indices], self.lengths(indices, epochs)
        shifts = self.offsets[sequences] - (lengths.cumsum() - lengths)  # from the packed row to `ids`
        places = np.arange(lengths.sum()) + shifts.repeat(lengths)
        is_hidden = (begins.repeat(lengths) <= places) & (places < self.ends[indices].repeat(lengths))
        shown = self.ids[places]
        shown[is_hidden] = self.vocabulary.mask_id
        targets = dict.fromkeys(terms, Targets(begins[:0], begins[:0]))
        targets[TERM] = Targets(begins - shifts, self.ids[begins])
        return PackedBatch.of_row(shown, lengths.tolist(), self.first_segments[sequences].tolist(), targets)
