"""A text for each record of a table: with its label, its second text or its translation. Long ones are cut."""

from dataclasses import replace

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import TARGET
from pretrain.objectives.base import Objective
from pretrain.objectives.task import Task
from pretrain.objectives.texts.windows import Text, text_of, wrap


class RecordTexts:
    def __init__(self, objective: Objective, corpus: Corpus, is_one_sequence: bool) -> None:
        """In one sequence, the second text is a second segment. Otherwise it is a decoder's target."""
        self._objective, self._corpus, self._is_one_sequence = objective, corpus, is_one_sequence
        # A classifier's pairs are laid out as its tokenizer will lay them out for the exported model.
        self._task = objective if isinstance(objective, Task) else None
        self._separators = objective.vocabulary.pair_separators if self._task else 1
        self._has_segments = objective.vocabulary.marks_segments or not self._task
        seconds = sum(shard.layout[TARGET]["count"] for shard in corpus.shards)
        self.tokens_per_epoch: float = min(
            corpus.num_tokens + seconds + 3 * len(self), 2 * objective.max_length * len(self)
        )

    def __len__(self) -> int:
        return self._corpus.num_documents

    def count_cut(self) -> int:
        """The records that do not fit."""
        count, room = 0, self._objective.max_length - 2
        for first, second in zip(self._corpus.document_lengths(), self._corpus.target_lengths(), strict=True):
            together = first + second + self._separators * ((second > 0) | (self._task is None))
            count += int(np.sum((together if self._is_one_sequence else np.maximum(first, second)) > room))
        return count

    def length(self, index: int, epoch: int) -> int:
        return len(self.get(index, epoch).ids)

    def get(self, index: int, epoch: int) -> Text:
        objective, corpus = self._objective, self._corpus
        (begin, end), (shard, record) = corpus.document(index), corpus.locate(index)
        second, room = shard.record(record, TARGET), objective.max_length - 2
        label = self._task.label_id(label_of(shard, record)) if self._task else None
        if not self._is_one_sequence:
            text = text_of(corpus, objective.vocabulary, [(begin, min(end, begin + room))])
            return replace(text, target=wrap(objective.target_vocabulary, second[:room]))
        if label is not None and not len(second):
            return text_of(corpus, objective.vocabulary, [(begin, min(end, begin + room))], label)
        # The longer side gives way first.
        vocabulary, room = objective.vocabulary, room - self._separators
        kept = min(end - begin, max(room // 2, room - len(second)))
        between: list[list[int]] = [[]] * (self._separators - 1)
        ids = wrap(vocabulary, corpus.tokens(begin, begin + kept), *between, second[: room - kept])
        return Text(ids, kept + self._separators + vocabulary.has_start if self._has_segments else None, label)
