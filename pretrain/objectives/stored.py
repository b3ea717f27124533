"""Ready-made examples, with the masks that they came with or with fresh ones."""

from collections.abc import Sequence

import numpy as np

from pretrain.data.corpus import Corpus
from pretrain.data.store import LABEL, MASKED_IDS, MASKED_POSITIONS, SECOND_SEGMENT
from pretrain.errors import UserError
from pretrain.models.batch import Example, Targets
from pretrain.objectives.base import Objective
from pretrain.objectives.masking import Masker


class StoredExamples:
    def __init__(self, objective: Objective, corpus: Corpus, seed: int) -> None:
        self._corpus, self._seed = corpus, seed
        self._mask = Masker(objective.config, objective.vocabulary)
        self._is_fresh = objective.config.masks == "fresh"
        self._label_terms: Sequence[str] = [term for term in objective.terms if term != "mlm"]
        self.tokens_per_epoch: float = corpus.num_tokens
        if corpus.longest > objective.max_length:
            raise UserError(
                f"data.max_length is {objective.max_length}, but the ready-made examples have up to "
                f"{corpus.longest} tokens.",
                f"Set data.max_length: {corpus.longest}.",
            )
        if self._label_terms and any(shard.layout[LABEL]["count"] < shard.records for shard in corpus.shards):
            raise UserError(
                f"objective.name: {objective.config.name} needs a label for each example, which these lack.",
                "Use objective.name: mlm.",
            )

    def __len__(self) -> int:
        return self._corpus.num_documents

    def length(self, index: int, epoch: int) -> int:
        begin, end = self._corpus.document(index)
        return end - begin

    def build(self, index: int, epoch: int) -> Example:
        shard, record = self._corpus.locate(index)
        input_ids = shard.record(record).astype(np.int64)
        masked = Targets(*(shard.record(record, column).astype(np.int64) for column in (MASKED_POSITIONS, MASKED_IDS)))
        if self._is_fresh or not shard.notes.predictions:
            input_ids[masked.positions] = masked.labels
            input_ids, masked = self._mask(input_ids, self._seed, index, epoch)
        labels = {
            term: Targets(np.array([0]), shard.record(record, LABEL).astype(np.int64)) for term in self._label_terms
        }
        second = shard.record(record, SECOND_SEGMENT)
        return Example(input_ids, {"mlm": masked, **labels}, int(second[0]) if len(second) else None)
