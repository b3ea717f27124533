"""A text for each record of a table: with its label, its second text or its translation. Long ones are cut."""

from dataclasses import replace

import numpy as np

from pretrain.data.corpus import Corpus
from pretrain.data.labels import label_of
from pretrain.data.store import TARGET
from pretrain.objectives.base import Objective
from pretrain.objectives.texts import Text, text_of, wrap


class RecordTexts:
    def __init__(self, objective: Objective, corpus: Corpus, is_one_sequence: bool) -> None:
        """In one sequence, the second text is a second segment. Otherwise it is a decoder's target."""
        self._objective, self._corpus, self._is_one_sequence = objective, corpus, is_one_sequence
        seconds = sum(shard.layout[TARGET]["count"] for shard in corpus.shards)
        self.tokens_per_epoch: float = min(
            corpus.num_tokens + seconds + 3 * len(self), 2 * objective.max_length * len(self)
        )

    def __len__(self) -> int:
        return self._corpus.num_documents

    def length(self, index: int, epoch: int) -> int:
        return len(self.get(index, epoch).ids)

    def get(self, index: int, epoch: int) -> Text:
        objective, corpus = self._objective, self._corpus
        (begin, end), (shard, record) = corpus.document(index), corpus.locate(index)
        second, room = shard.record(record, TARGET), objective.max_length - 2
        label = objective.classes[label_of(shard, record)] if objective.needs_column == "label" else None
        if not self._is_one_sequence:
            text = text_of(corpus, objective.vocabulary, [(begin, min(end, begin + room))])
            return replace(text, target=wrap(objective.target_vocabulary, second[:room]))
        if label is not None and not len(second):
            return text_of(corpus, objective.vocabulary, [(begin, min(end, begin + room))], label)
        # The longer side gives way first.
        kept = min(end - begin, max((room - 1) // 2, room - 1 - len(second)))
        ids = wrap(objective.vocabulary, corpus.tokens(begin, begin + kept), second[: room - 1 - kept])
        return Text(np.asarray(ids), kept + 1 + objective.vocabulary.has_start, label)
