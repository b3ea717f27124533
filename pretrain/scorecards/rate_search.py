"""Choosing a learning rate from a grid. The state of a search follows from the validation scores alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_FACTOR = 3
_MOST_ADDED = 3

Rank = tuple[float, ...]
"""The highest wins. It is empty for a rate that has diverged."""


@dataclass(frozen=True)
class Search:
    rates: list[float]
    """The grid so far, ascending."""
    untried: list[float]
    best: float | None
    """Of those that have been tried. None if they have all diverged."""

    @property
    def is_at_edge(self) -> bool:
        return len(self.rates) > 1 and self.best in (self.rates[0], self.rates[-1])


def search_among(rates: Sequence[float], rank_of: Callable[[float], Rank | None]) -> Search:
    """`rank_of` gives None for a rate that has not been tried."""
    ranks = {rate: rank_of(rate) for rate in sorted(set(rates))}
    usable = {rate: rank for rate, rank in ranks.items() if rank}
    best = max(usable, key=usable.__getitem__, default=None)
    return Search(list(ranks), [rate for rate, rank in ranks.items() if rank is None], best)


def search_around(centre: float, rank_of: Callable[[float], Rank | None]) -> Search:
    """It begins with the centre and its two neighbours, and goes on past an edge at which the best one lies."""
    lowest, highest = -1, 1
    while True:
        search = search_among([float(f"{centre * _FACTOR**n:.2g}") for n in range(lowest, highest + 1)], rank_of)
        if search.untried or (search.best and not search.is_at_edge) or len(search.rates) == 3 + _MOST_ADDED:
            return search
        if search.best == search.rates[-1]:
            highest += 1
        else:
            lowest -= 1
