"""Several sets of examples, numbered one set after another."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence

from pretrain.models.batch import Example
from pretrain.objectives.examples import Examples


class JoinedExamples:
    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.tokens_per_epoch = sum(part.tokens_per_epoch for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def length(self, index: int, epoch: int) -> int:
        part = bisect_right(self._starts, index) - 1
        return self.parts[part].length(index - self._starts[part], epoch)

    def build(self, index: int, epoch: int) -> Example:
        part = bisect_right(self._starts, index) - 1
        return self.parts[part].build(index - self._starts[part], epoch)
