"""Choosing the tokens to predict, and hiding them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from pretrain.config.experiment import ObjectiveConfig
from pretrain.models.batch import Targets
from pretrain.objectives.texts.windows import Text
from pretrain.objectives.words import WordFinder
from pretrain.tokenization.tokenizer import Vocabulary

scheduled_rate: ContextVar[float | None] = ContextVar("scheduled_rate", default=None)
"""The rate of the step, or of the held-out text, that this thread is building."""


@contextmanager
def masking_at(rate: float) -> Iterator[None]:
    token = scheduled_rate.set(rate)
    try:
        yield
    finally:
        scheduled_rate.reset(token)


class Masker:
    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary, unit: str) -> None:
        self._config, self._vocabulary, self._unit = config, vocabulary, unit
        self._ordinary_ids = np.flatnonzero(~vocabulary.is_special)
        self._find_words = WordFinder(vocabulary, config.segmenter) if unit == "word" else None
        chances = (1 - config.span_prob) ** np.arange(config.longest_span)
        self._span_chances = chances / chances.sum()

    def __call__(self, text: Text, rng: np.random.Generator) -> tuple[np.ndarray, Targets[np.ndarray]]:
        """The corrupted ids, and the original ones where they are to be predicted."""
        config = self._config
        positions, groups = self.choose(text, rng)
        rolls, picks = rng.random((2, len(positions)))
        if self._unit == "span":
            rolls = rolls[groups.searchsorted(groups)]  # one for each span
        labels = text.ids[positions]
        random_ids = self._ordinary_ids[(picks * len(self._ordinary_ids)).astype(np.int64)]
        shown = np.where(rolls < config.mask_share + config.random_share, random_ids, labels)
        corrupted = text.ids.copy()
        corrupted[positions] = np.where(rolls < config.mask_share, self._vocabulary.mask_id or 0, shown)
        return corrupted, Targets(positions, labels)

    def choose(self, text: Text, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Positions that ascend, and the number of the word or span that each belongs to."""
        rate = self._config.mask_rate if (scheduled := scheduled_rate.get()) is None else scheduled
        budget = min(max(1, round(rate * len(text.ids))), self._config.max_predictions or len(text.ids)) if rate else 0
        candidates = np.flatnonzero(~self._vocabulary.is_special[text.ids])
        if self._unit == "token":
            positions = np.sort(candidates[rng.random(len(candidates)).argsort()[:budget]])
            return positions, positions
        starts = self._group_starts(text, rng)[candidates] | (np.diff(candidates, prepend=-2) > 1)
        groups = starts.cumsum() - 1
        sizes = np.bincount(groups)
        taken = np.zeros(len(sizes), np.int64)
        for group in rng.permutation(len(sizes)).tolist():
            # A word that would overshoot is passed over. Spans would all come out short that way, so the last is cut.
            taken[group] = sizes[group] if sizes[group] <= budget else budget * (self._unit == "span")
            if not (budget := budget - taken[group]):
                break
        is_chosen = np.arange(len(groups)) - groups.searchsorted(groups) < taken[groups]
        return candidates[is_chosen], groups[is_chosen]

    def _group_starts(self, text: Text, rng: np.random.Generator) -> np.ndarray:
        if self._find_words:
            return self._find_words(text.ids) if text.word_starts is None else text.word_starts
        edges = 1 + (1 + rng.choice(len(self._span_chances), len(text.ids), p=self._span_chances)).cumsum()
        return np.isin(np.arange(len(text.ids)), edges)
