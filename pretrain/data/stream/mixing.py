"""Mixing several streams into one. A position's source depends only on that position."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pretrain.data.stream.order import Stream

_PARTS = math.lcm(*range(1, 17)) * 10**4
"""Has many divisors, so that simple ratios stay exact."""


class Mixture:
    """Each source takes its fraction of the positions that the sources before it left, at even intervals.

    The sources' examples are numbered one source after another. An epoch is as long as one epoch of each together.
    The positions are dealt out in blocks, so that a batch of that size has one source.
    """

    def __init__(self, streams: Sequence[Stream], weights: Sequence[float], block: int = 1) -> None:
        self.streams, self._block = streams, block
        # Integers, so that every machine rounds a position the same way.
        self._parts = [max(1, round(weight / max(weights) * _PARTS)) for weight in weights]
        self._remaining = list(itertools.accumulate(reversed(self._parts)))[::-1]
        self._starts = np.array([0, *itertools.accumulate(map(len, streams))])
        self._epoch_size = sum(stream.position_after(1) for stream in streams)

    @classmethod
    def by_temperature(cls, streams: Sequence[Stream], temperature: float, block: int = 1) -> "Mixture":
        sizes = [stream.position_after(1) for stream in streams]
        return cls(streams, [(size / max(sizes)) ** (1 / temperature) for size in sizes], block)

    @property
    def fractions(self) -> list[float]:
        return [parts / self._remaining[0] for parts in self._parts]

    def at(self, position: int) -> tuple[int, int]:
        """The example at a position, and its source's epoch."""
        (example,), (epoch,) = self.take(np.array([position]))
        return int(example), int(epoch)

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for positions that are less than a billion apart, in one pass over the sources."""
        if not len(positions):
            return positions, positions
        # A position times a source's parts may exceed 64 bits, so the arrays hold distances from the first position.
        positions, in_block = np.divmod(positions, self._block)
        first, firsts = int(positions.min()), []
        distances = positions - first
        assert distances.max() < 10**9
        taken, rests = np.empty((2, len(self._parts), len(positions)), np.int64)
        for source, (parts, remaining) in enumerate(zip(self._parts, self._remaining, strict=True)):
            before, rest = divmod(first * parts, remaining)
            np.divmod(distances * parts + rest, remaining, taken[source], rests[source])
            first -= before
            distances -= taken[source]
            firsts.append(before)
        sources = (rests >= np.subtract(self._remaining, self._parts)[:, None]).argmax(0)
        own_positions = (np.array(firsts)[sources] + taken[sources, np.arange(len(positions))]) * self._block + in_block
        examples, epochs = Stream.each([self.streams[source] for source in sources.tolist()], own_positions)
        return self._starts[sources] + examples, epochs

    def source_of(self, examples: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(examples, "right") - 1

    def source_epochs_at(self, position: int) -> list[float]:
        return list(map(Stream.epochs_at, self.streams, self.source_positions(position)))

    def source_positions(self, position: int) -> list[int]:
        """How many of the examples before a position each source gave."""
        blocks, rest = divmod(position, self._block)
        before, after = self._source_blocks(blocks), self._source_blocks(blocks + 1)
        return [whole * self._block + (begun - whole) * rest for whole, begun in zip(before, after, strict=True)]

    def epochs_at(self, position: int) -> float:
        return position / self._epoch_size

    def position_after(self, epochs: float) -> int:
        return math.ceil(round(epochs * self._epoch_size, 6))

    def _source_blocks(self, blocks: int) -> list[int]:
        taken = []
        for parts, remaining in zip(self._parts, self._remaining, strict=True):
            taken.append(blocks * parts // remaining)
            blocks -= taken[-1]
        return taken


Order = Stream | Mixture


def mix(streams: Sequence[Stream], weights: Sequence[float] | None, temperature: float | None, block: int = 1) -> Order:
    if len(streams) == 1:
        return streams[0]
    return Mixture(streams, weights, block) if weights else Mixture.by_temperature(streams, temperature or 1.0, block)
