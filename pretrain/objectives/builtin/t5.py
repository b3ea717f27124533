"""Span corruption: each run of chosen tokens becomes a sentinel, and the decoder writes the runs out."""

import numpy as np
import transformers

from pretrain.models.batch import Example
from pretrain.objectives.builtin.seq2seq import SequenceToSequence
from pretrain.objectives.texts.windows import Text, wrap


class SpanCorruption(SequenceToSequence):
    default_model = "t5-tiny"
    needs_sentinels = True
    reads_any_examples = True
    default_masking = "span"

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        if len(self.vocabulary.sentinels) < 2:
            raise self.refusal(
                "sentinels (<extra_id_0>, <extra_id_1> and so on), which the tokenizer lacks",
                "Use T5's tokenizer, or leave tokenizer.name out to learn one.",
            )
        super().configure(config)

    def largest_example(self) -> Example:
        """Its targets are far shorter than `max_length`. At worst, each chosen token has a sentinel of its own."""
        chosen = round(self.highest_mask_rate * self.max_length) + 1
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
