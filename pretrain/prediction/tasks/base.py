"""What a kind of prediction provides: a record's examples, and its fields from the model's output for them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pretrain.build.inputs import Inputs
from pretrain.checkpoints.state import RunState
from pretrain.data.readers.base import Passage
from pretrain.data.store.tokenizing import TextEncoder, batches_of
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.packed import PackedModel
from pretrain.prediction.records import Record, RecordFile


class Prepared(NamedTuple):
    examples: Sequence[Example]
    is_empty: bool = False
    is_truncated: bool = False
    context: Any = None
    """What else `fields` needs."""


class Tokens(NamedTuple):
    ids: np.ndarray
    second: np.ndarray
    word_edges: np.ndarray
    """For tagging: each word's first token, and the end."""


class Predictor:
    term: str
    """The objective's loss term whose logits are read."""

    def __init__(self, inputs: Inputs, top_k: int | None) -> None:
        self.objective, self.vocabulary, self.tokenizer = inputs.objective, inputs.vocabulary, inputs.tokenizer
        self.max_length, self.top_k = inputs.objective.max_length, top_k

    def check(self, records: RecordFile, state: RunState | None) -> None:
        """Refuse a file that the task cannot use. It has been read once. `state` is that of the model's run."""

    def prepare(self, records: Sequence[Record]) -> list[Prepared]:
        raise NotImplementedError

    def outputs(self, model: PackedModel, batch: PackedBatch) -> list[np.ndarray]:
        """For each sequence, a row for each position of its targets."""
        logits = self.objective.head.predict(model, batch)[self.term]
        assert isinstance(logits, torch.Tensor)
        edges = batch.targets[self.term].positions.cpu().numpy().searchsorted(np.cumsum(batch.boundaries.lengths[:-1]))
        return np.split(self.rows(logits.float()).cpu().numpy(), edges)

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        """What is kept of the logits. It is not finite where they are not."""
        raise NotImplementedError

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        raise NotImplementedError

    def example(self, ids: np.ndarray, positions: np.ndarray, second_segment: int | None = None) -> Example:
        """A head computes logits only where there is a label, so each of the positions gets a placeholder."""
        return Example(ids, {self.term: Targets(positions, np.zeros_like(positions))}, second_segment)


def tokenize(encoder: TextEncoder, passages: Iterable[Passage]) -> list[Tokens]:
    """Each document's tokens, as a token store gets them. A store would drop the documents that have none."""
    documents, parts = [], []
    for batch in encoder.encode(batches_of(passages)):
        seconds, word_edges = iter(np.split(batch.targets, batch.target_ends)), np.union1d(batch.word_ends, [0])
        begin = 0
        for end, is_last in zip(batch.passage_ends.tolist(), batch.ends_document, strict=True):
            parts.append(batch.tokens[begin:end])
            if is_last:
                first, stop = word_edges.searchsorted([begin, end + 1])
                documents.append(Tokens(np.concatenate(parts), next(seconds), word_edges[first:stop] - begin))
                parts = []
            begin = end
    return documents
