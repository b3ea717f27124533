"""A class, several classes or a number for a text or a pair."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pretrain.checkpoints.state import RunState
from pretrain.data.readers.base import NO_COLUMN, passages_of
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.errors import UserError
from pretrain.objectives.task import Task
from pretrain.objectives.texts.records import record_text
from pretrain.prediction.output import numbers
from pretrain.prediction.records import Record, RecordFile
from pretrain.prediction.tasks.base import Predictor, Prepared, Tokens, tokenize
from pretrain.runs.single_texts import trained_on_pairs


class _PerSequence(Predictor):
    objective: Task

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, sentences=False, target=self.tokenizer, labels=True)

    def check(self, records: RecordFile, state: RunState | None) -> None:
        """The model would take either kind of record. `data.target_column` says that the other kind is meant."""
        takes_pairs = trained_on_pairs(state) if state else None
        if takes_pairs and not records.has_pairs and records.target_column != NO_COLUMN:
            raise UserError(
                f"The model was trained on pairs of texts, but {records.file} was read as single texts.",
                "Give it a column `text_pair`, or name its columns in data.text_column and data.target_column. To "
                f"predict single texts anyway, set data.target_column: {NO_COLUMN}.",
            )
        if takes_pairs is False and records.has_pairs and records.target_column is None:
            raise UserError(
                f"The model was trained on single texts, but {records.file} has pairs ({records.description}).",
                f"Set data.target_column: {NO_COLUMN}. To predict pairs anyway, name the second column there.",
            )

    def prepare(self, records: Sequence[Record]) -> list[Prepared]:
        passages = (passage for record in records for passage in passages_of(record.text, record.second))
        return list(map(self._prepared, tokenize(self._encoder, passages)))

    def _prepared(self, tokens: Tokens) -> Prepared:
        vocabulary, count = self.vocabulary, len(tokens.ids) + len(tokens.second)
        text = record_text(vocabulary, self.max_length, tokens.ids, tokens.second)
        specials = vocabulary.has_start + 1 + vocabulary.pair_separators * bool(len(tokens.second))
        example = self.example(text.ids, np.array([0]), text.second_segment)
        return Prepared([example], is_empty=not len(tokens.ids), is_truncated=count + specials > len(text.ids))

    def _by_class(self, probabilities: np.ndarray) -> dict[str, float]:
        """All in the order of the classes, or the `top_k` likeliest in theirs."""
        pairs = list(zip(self.objective.classes, numbers(probabilities), strict=True))
        return dict(sorted(pairs, key=lambda pair: -pair[1])[: self.top_k] if self.top_k else pairs)


class OneClass(_PerSequence):
    term = "cls"

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        """The class that the metrics count, followed by the probability of each."""
        return torch.cat([self.objective.predictions(logits)[:, None].float(), logits.softmax(-1)], dim=1)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        chosen, probabilities = int(outputs[0][0, 0]), outputs[0][0, 1:]
        label = list(self.objective.classes)[chosen] if np.isfinite(probabilities[chosen]) else None
        return {"label": label, "score": numbers(probabilities[chosen]), "probabilities": self._by_class(probabilities)}


class Number(_PerSequence):
    term = "regression"

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        return self.objective.predictions(logits)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        return {"score": numbers(outputs[0][0])}


class SeveralClasses(_PerSequence):
    term = "multilabel"

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.objective.predictions(logits).float(), logits.sigmoid()], dim=1)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        chosen, probabilities = outputs[0][0]
        labels = list(itertools.compress(self.objective.classes, chosen)) if np.isfinite(probabilities).all() else None
        return {"labels": labels, "probabilities": self._by_class(probabilities)}
