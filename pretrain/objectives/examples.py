"""An epoch's examples: an objective's texts, corrupted."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pretrain.data.stream.order import derive_seed
from pretrain.errors import UserError
from pretrain.models.batch import Example
from pretrain.objectives.base import Objective
from pretrain.objectives.masking import masking_at
from pretrain.objectives.texts.windows import Texts


class Examples(Protocol):
    """Each is a function of the seed, its index and the epoch alone."""

    tokens_per_epoch: float
    """An estimate, for the summary."""

    def __len__(self) -> int: ...

    def length(self, index: int, epoch: int) -> int:
        """Every rank asks this for the whole batch, to divide it, and then builds its own share."""

    def build(self, index: int, epoch: int) -> Example: ...


class CorruptedTexts:
    def __init__(self, objective: Objective, texts: Texts, seed: int) -> None:
        self._objective, self._texts, self._seed = objective, texts, seed
        self._is_static = objective.config.masks == "static"
        self.tokens_per_epoch = texts.tokens_per_epoch
        if len(texts):
            self._check(self.build(0, 0))

    def __len__(self) -> int:
        return len(self._texts)

    def length(self, index: int, epoch: int) -> int:
        if self._objective.length_change is None:
            return self.build(index, epoch).length
        return self._texts.length(index, 0 if self._is_static else epoch) + self._objective.length_change

    def build(self, index: int, epoch: int) -> Example:
        epoch = 0 if self._is_static else epoch
        rng = np.random.default_rng(derive_seed("mask", self._seed, index, epoch))
        return self._objective.corrupt(self._texts.get(index, epoch), rng)

    def _check(self, example: Example) -> None:
        """A user's objective whose names do not match would train on nothing, in silence."""
        objective = self._objective
        keys = set(example.targets) if isinstance(example, Example) else set()
        if not keys or not keys <= {*objective.terms, *objective.carried}:
            raise UserError(
                f"objective.name: {objective.config.name} gave targets for {sorted(keys)}, not {objective.terms}.",
                "Key the targets by the names in `terms`.",
            )


class HeldOutTexts(CorruptedTexts):
    """Masked at a rate of their own."""

    def build(self, index: int, epoch: int) -> Example:
        with masking_at(self._objective.config.eval_mask_rate):
            return super().build(index, epoch)


class ListedExamples:
    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples
        self.tokens_per_epoch: float = sum(example.length for example in examples)

    def __len__(self) -> int:
        return len(self._examples)

    def length(self, index: int, epoch: int) -> int:
        return self._examples[index].length

    def build(self, index: int, epoch: int) -> Example:
        return self._examples[index]
