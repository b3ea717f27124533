"""Span corruption: each run of chosen tokens becomes a sentinel, and the decoder writes the runs out."""

import numpy as np

from pretrain.models.batch import Example
from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.texts.base import Text, wrap


class SpanCorruption(SequenceToSequence):
    needs = DataNeeds(min_length=5, sentinels=True, accepts_any_preprocessed=True)
    default_model = "t5-tiny"
    default_masking = "span"

    def largest_example(self) -> Example:
        """Its targets are far shorter than `max_length`. At worst, each chosen token gets a sentinel."""
        chosen = round(self.masker.highest_rate * self.max_length) + 1
        return self.example(self.longest_text().ids, np.full(2 * chosen + 2, self.vocabulary.sep_id))

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        sentinels = self.vocabulary.sentinels
        positions = text.stored_mask[1].positions if text.stored_mask else self.masker.choose(text, rng)[0]
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if len(positions) else []
        runs = runs[: len(sentinels) - 1]  # the last sentinel closes the target
        source, is_kept, target = text.ids.copy(), np.ones(len(text.ids), bool), []
        for sentinel, run in zip(sentinels, runs, strict=False):
            source[run[0]], is_kept[run[1:]] = sentinel, False
            target += [sentinel, *text.ids[run]]
        return self.example(source[is_kept], wrap(self.vocabulary, [*target, sentinels[len(runs)]]))
