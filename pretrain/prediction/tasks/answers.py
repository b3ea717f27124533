"""The span of a context that answers a question."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pretrain.objectives.builtin.qa import QuestionAnswering
from pretrain.prediction.output import numbers
from pretrain.prediction.records import Record
from pretrain.prediction.tasks.base import Predictor, Prepared
from pretrain.tokenization.encoders import Encoder, encoder_of


class Answers(Predictor):
    term = "span"
    objective: QuestionAnswering

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_of(self.tokenizer)

    def prepare(self, records: Sequence[Record]) -> list[Prepared]:
        windows = [self.objective.windows_of(record.second, record.text) for record in records]
        asked = self._encoder.ids([record.second for record in records])
        specials = self.vocabulary.has_start + self.vocabulary.pair_separators
        return [
            Prepared(
                own,
                is_empty=not (question and own[0].place.positions.stop > own[0].place.positions.start),
                is_truncated=specials + len(question) > own[0].place.positions.start,
            )
            for own, question in zip(windows, asked, strict=True)
        ]

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        return self.objective.predictions(logits)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        logits = np.concatenate(outputs)
        if not np.isfinite(logits).all():
            return dict.fromkeys(["answer", "start", "end", "score", "null_score"])
        (found,) = self.objective.answers(prepared.examples, logits)
        score, null_score = numbers(np.array([found.score, found.null_score]))
        return {"answer": found.text, "start": found.start, "end": found.end, "score": score, "null_score": null_score}
