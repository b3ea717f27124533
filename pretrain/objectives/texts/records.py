"""A text for each record of a table, with its label, its second text or its translation. Long ones are truncated."""

from dataclasses import replace

import numpy as np

from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import TARGET
from pretrain.objectives.texts.base import Text, Texts, wrap
from pretrain.tokenization.tokenizer import Vocabulary


class RecordTexts(Texts):
    is_one_sequence = True
    """Whether the second text is a second segment. Otherwise it is a decoder's target."""

    def prepare(self) -> None:
        objective, corpus = self.objective, self.corpus
        self._has_labels = objective.needs.column == "label"
        self._width = objective.max_length - 1 - objective.vocabulary.has_start
        self._target_width = objective.max_length - 1 - objective.target_vocabulary.has_start
        tokens = corpus.num_tokens + sum(shard.layout[TARGET]["count"] for shard in corpus.shards)
        self.tokens_per_epoch = min(tokens + 3 * len(self), 2 * objective.max_length * len(self))

    def count_cut(self) -> int:
        """The number of records that are truncated."""
        count, separators = 0, self.objective.vocabulary.pair_separators
        for first, second in zip(self.corpus.document_lengths(), self.corpus.target_lengths(), strict=True):
            if self.is_one_sequence:
                is_cut = first + second + separators * ((second > 0) | (not self._has_labels)) > self._width
            else:
                is_cut = (first > self._width) | (second > self._target_width)
            count += int(np.sum(is_cut))
        return count

    def get(self, index: int, epoch: int) -> Text:
        objective, corpus = self.objective, self.corpus
        (begin, end), (shard, record) = corpus.document(index), corpus.locate(index)
        second = shard.record(record, TARGET)
        label = objective.label_value(label_of(shard, record)) if self._has_labels else None
        if not self.is_one_sequence:
            text = self.text_of([(begin, min(end, begin + self._width))])
            return replace(text, target=wrap(objective.target_vocabulary, second[: self._target_width]))
        text = record_text(
            objective.vocabulary, objective.max_length, corpus.tokens(begin, end), second, self._has_labels
        )
        return replace(text, label=label)


def record_text(
    vocabulary: Vocabulary, max_length: int, first: np.ndarray, second: np.ndarray, has_label: bool = True
) -> Text:
    """As `truncation=True` does it: the longer side is cut first, and then both."""
    budget = max_length - 1 - vocabulary.has_start
    if has_label and not len(second):
        return Text(wrap(vocabulary, first[:budget]))
    budget -= vocabulary.pair_separators
    gets_odd_token = len(first) > len(second) or not vocabulary.is_fast
    kept = min(len(first), max((budget + gets_odd_token) // 2, budget - len(second)))
    ids = wrap(vocabulary, first[:kept], second[: budget - kept])
    second_segment = vocabulary.has_start + kept + vocabulary.pair_separators
    return Text(ids, second_segment if vocabulary.marks_segments or not has_label else None)
