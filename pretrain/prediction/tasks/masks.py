"""The likeliest tokens for each mask token of a text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrain.checkpoints.state import RunState
from pretrain.errors import UserError
from pretrain.objectives.texts.base import wrap
from pretrain.prediction.output import numbers
from pretrain.prediction.records import Record, RecordFile
from pretrain.prediction.tasks.base import Predictor, Prepared

_CANDIDATES = 5


class Masks(Predictor):
    term = "mlm"

    def check(self, records: RecordFile, state: RunState | None) -> None:
        if not any(self.tokenizer.mask_token in record.text for record in records):
            raise UserError(
                f"The model is a masked LM, and no text of {records.file} has {self.tokenizer.mask_token}.",
                "Put that where a token is to be predicted. To predict labels, use `pretrain finetune` first.",
            )

    def prepare(self, records: Sequence[Record]) -> list[Prepared]:
        # The encoder of a corpus would read the mask token as ordinary text.
        rows = self.tokenizer([record.text for record in records], add_special_tokens=False, verbose=False)
        return [self._prepared(np.array(ids, np.int64)) for ids in rows["input_ids"]]

    def _prepared(self, ids: np.ndarray) -> Prepared:
        """In a text that is too long, each mask is predicted from the window around it."""
        vocabulary = self.vocabulary
        masks, width = np.flatnonzero(ids == vocabulary.mask_id), self.max_length - 1 - vocabulary.has_start
        begins = np.clip(masks - width // 2, 0, max(0, len(ids) - width))
        examples = [
            self.example(wrap(vocabulary, ids[at : at + width]), masks[begins == at] - at + vocabulary.has_start)
            for at in np.unique(begins)
        ]
        return Prepared(examples, is_empty=not len(ids), is_truncated=bool(examples) and len(ids) > width)

    def rows(self, logits: torch.Tensor) -> torch.Tensor:
        """A model may have more rows than the tokenizer has tokens."""
        probabilities = logits.softmax(-1)[:, : self.vocabulary.size]
        scores, ids = probabilities.topk(min(self.top_k or _CANDIDATES, self.vocabulary.size))
        return torch.stack([ids.float(), scores], dim=2)

    def fields(self, record: Record, prepared: Prepared, outputs: list[np.ndarray]) -> dict[str, Any]:
        def candidate(token: float, score: float) -> dict[str, Any]:
            return {"token": int(token), "token_str": self.tokenizer.decode([int(token)]), "score": score}

        masks = (mask[np.isfinite(mask[:, 1])] for window in outputs for mask in window)
        return {"masks": [[candidate(*pair) for pair in numbers(mask)] for mask in masks]}
