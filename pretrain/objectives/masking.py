"""Choosing the tokens to predict, and hiding them."""

import numpy as np

from pretrain.config import ObjectiveConfig
from pretrain.data.order import derive_seed
from pretrain.data.tokenizer import Vocabulary
from pretrain.models.batch import Targets


class Masker:
    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._ordinary_ids = np.flatnonzero(~vocabulary.is_special)

    def __call__(self, input_ids: np.ndarray, *keys: int) -> tuple[np.ndarray, Targets[np.ndarray]]:
        """The corrupted ids, and the original ones where they are to be predicted. The keys decide the draws."""
        draws = np.random.default_rng(derive_seed("mask", *keys))
        candidates = np.flatnonzero(~self._vocabulary.is_special[input_ids])
        budget = max(1, round(self._config.mask_rate * len(input_ids))) if self._config.mask_rate else 0
        positions = np.sort(candidates[draws.random(len(candidates)).argsort()[:budget]])
        rolls, picks = draws.random((2, len(positions)))
        labels = input_ids[positions]
        random_ids = self._ordinary_ids[(picks * len(self._ordinary_ids)).astype(np.int64)]
        shown = np.where(rolls < self._config.mask_share + self._config.random_share, random_ids, labels)
        corrupted = input_ids.copy()
        corrupted[positions] = np.where(rolls < self._config.mask_share, self._vocabulary.mask_id, shown)
        return corrupted, Targets(positions, labels)
