"""Ready-made examples, with the masks that they came with or with fresh ones."""

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_of
from pretrain.data.store.shard import LABEL, MASKED_IDS, MASKED_POSITIONS, SECOND_SEGMENT, TARGET
from pretrain.errors import UserError
from pretrain.models.batch import Targets
from pretrain.objectives.base import Objective
from pretrain.objectives.texts.windows import Text


class StoredTexts:
    def __init__(self, objective: Objective, corpus: Corpus) -> None:
        self._corpus, self._classes = corpus, objective.classes
        self._is_fresh = objective.config.masks == "fresh"
        self.tokens_per_epoch: float = corpus.num_tokens
        name = objective.config.name
        if (longest := corpus.longest + min(0, objective.length_change or 0)) > objective.max_length:
            raise UserError(
                f"data.max_length is {objective.max_length}, but the ready-made examples have up to {longest} tokens.",
                f"Set data.max_length: {longest}.",
            )
        if not objective.reads_any_examples and any(shard.made_for != name for shard in corpus.shards):
            raise objective.refusal("examples that were made for it", "Give it text, or use objective.name: mlm.")
        if objective.label_kind and any(shard.layout[LABEL]["count"] < shard.records for shard in corpus.shards):
            raise objective.refusal("a label for each example, which these lack", "Use objective.name: mlm.")

    def __len__(self) -> int:
        return self._corpus.num_documents

    def length(self, index: int, epoch: int) -> int:
        begin, end = self._corpus.document(index)
        return end - begin

    def get(self, index: int, epoch: int) -> Text:
        shard, record = self._corpus.locate(index)
        shown = shard.record(record).astype(np.int64)
        masked = Targets(*(shard.record(record, column).astype(np.int64) for column in (MASKED_POSITIONS, MASKED_IDS)))
        ids = shown.copy()
        ids[masked.positions] = masked.labels
        second, label = (next(map(int, shard.record(record, column)), None) for column in (SECOND_SEGMENT, LABEL))
        has_masks = shard.layout[MASKED_IDS]["count"] and not self._is_fresh
        return Text(
            ids,
            second,
            label=self._classes[label_of(shard, record)] if self._classes else label,
            target=shard.record(record, TARGET).astype(np.int64) if TARGET in shard.layout else None,
            stored_mask=(shown, masked) if has_masks else None,
        )
