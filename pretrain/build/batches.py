"""From the example stream to this rank's micro-batches. Every rank computes the same split by itself."""

import heapq
import math
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from pretrain.build.data import Data
from pretrain.build.intervals import Intervals
from pretrain.config.durations import Progress
from pretrain.config.experiment import BatchConfig
from pretrain.data.stream.mixing import Mixture
from pretrain.distributed import Ranks
from pretrain.errors import DataFailed, PretrainError, RunFailed, brief
from pretrain.models.batch import PackedBatch
from pretrain.objectives.base import Objective
from pretrain.objectives.examples import Examples

_EVAL_EXAMPLES_PER_RANK = 1024
_POLL_SECONDS = 1


class ExampleRef(NamedTuple):
    length: int
    example: int
    epoch: int


@dataclass(frozen=True)
class BatchSplitter:
    ranks: Ranks
    objective: Objective
    micro_tokens: int
    accumulation: int | None = None
    """Micro-batches per rank. None: as few as keep each within `micro_tokens`."""
    is_packed: bool = True

    def local_groups(self, refs: Sequence[ExampleRef]) -> list[list[ExampleRef]]:
        return self.divide(refs)[self.ranks.rank :: self.ranks.size]

    def pack(self, examples: Examples, group: Sequence[ExampleRef]) -> PackedBatch:
        built = [examples.build(ref.example, ref.epoch) for ref in group] or [self.objective.filler()]
        return PackedBatch.of(built, self.objective.terms)

    def divide(self, refs: Sequence[ExampleRef]) -> list[list[ExampleRef]]:
        """As many groups for each rank, each sorted by length."""
        longest_first = sorted(refs, reverse=True)
        total = sum(ref.length for ref in refs)
        rounds = self.accumulation or math.ceil(total / (self.ranks.size * self.micro_tokens))
        while True:
            groups = (_balanced if self.is_packed else _by_length)(longest_first, rounds * self.ranks.size)
            if self.accumulation or all(len(group) < 2 or self.tokens(group) <= self.micro_tokens for group in groups):
                return groups
            rounds += 1 + rounds // 16

    def tokens(self, group: Sequence[ExampleRef]) -> int:
        """With its padding, if the model needs any."""
        return sum(ref.length for ref in group) if self.is_packed else group[0].length * len(group)


def _balanced(longest_first: list[ExampleRef], count: int) -> list[list[ExampleRef]]:
    groups: list[list[ExampleRef]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for ref in longest_first:
        load, lightest = loads[0]
        groups[lightest].append(ref)
        heapq.heapreplace(loads, (load + ref.length, lightest))
    return groups


def _by_length(longest_first: list[ExampleRef], count: int) -> list[list[ExampleRef]]:
    """For a model that needs padding: neighbours in length stay together."""
    groups: list[list[ExampleRef]] = [[] for _ in range(count)]
    total, placed = sum(ref.length for ref in longest_first), 0
    for ref in longest_first:
        groups[placed * count // total].append(ref)
        placed += ref.length
    return groups


@contextmanager
def building_together(ranks: Ranks) -> Iterator[None]:
    """Whatever goes wrong in the block on one rank, all raise DataFailed."""
    with ranks.together():
        try:
            yield
        except PretrainError as error:
            raise DataFailed(error.problem, error.remedy) from error
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise DataFailed(
                f"Building a batch failed at {place.filename}:{place.lineno}: {type(error).__name__}: {brief(error)}",
                "Fix the cause, then run the same command.",
            ) from error


def evaluation_batches(examples: Examples, splitter: BatchSplitter) -> Iterator[tuple[list[int], PackedBatch]]:
    """This rank's part of all the examples. Each batch comes with the indices of those in it."""
    block = _EVAL_EXAMPLES_PER_RANK * splitter.ranks.size
    for first in range(0, len(examples), block):
        with building_together(splitter.ranks):  # ahead of the forward passes, in which ZeRO-3 communicates
            refs = [ExampleRef(examples.length(i, 0), i, 0) for i in range(first, min(first + block, len(examples)))]
            groups = replace(splitter, accumulation=None).local_groups(refs)
            built = [([ref.example for ref in group], splitter.pack(examples, group)) for group in groups]
        yield from built


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[PackedBatch]
    label_counts: list[int]
    """For each term, on this rank."""
    before: Progress
    after: Progress


class StepBatches:
    """Builds the next step's batch while this one runs, and waits for it for `timeout_seconds` at most."""

    def __init__(
        self, data: Data, config: BatchConfig, intervals: Intervals, splitter: BatchSplitter, timeout_seconds: float
    ) -> None:
        self._examples, self._order = data.train_examples, data.order
        self._config, self._intervals, self._splitter, self._timeout_seconds = (
            config,
            intervals,
            splitter,
            timeout_seconds,
        )
        self._after: Progress | None = None
        self._ahead: Future[StepBatch] | None = None
        self._seconds_waited = 0
        self._is_closed = False

    def label_counts(self, done: Progress) -> tuple[list[int], bool]:
        """Of the batch that follows `done`, and whether that is ready. It waits for a second at most."""
        ahead = self._ahead if self._ahead and self._after == done else self._begin(done)
        if wait([ahead], _POLL_SECONDS).done and not ahead.exception():
            return ahead.result().label_counts, True
        self._seconds_waited += _POLL_SECONDS
        return [0] * len(self._splitter.objective.terms), False

    def raise_if_failed(self) -> None:
        """On all ranks, if building the batch has failed or taken too long on any."""
        with building_together(self._splitter.ranks):
            if self._ahead and self._ahead.done():
                self._ahead.result()
            elif self._seconds_waited > self._timeout_seconds:
                raise RunFailed(
                    f"The next batch was not built in {self._timeout_seconds:g} s.",
                    "Check the disk that holds data.cache, then run the same command. hang_timeout sets the limit.",
                )

    def take(self) -> StepBatch:
        """The batch that is ready."""
        assert self._ahead
        batch = self._ahead.result(timeout=0)
        if not self._intervals.length.is_over(batch.after):
            self._begin(batch.after)
        return batch

    def close(self) -> None:
        self._is_closed = True
        wait(filter(None, [self._ahead]), _POLL_SECONDS)

    def _begin(self, done: Progress) -> Future[StepBatch]:
        former, outcome = self._ahead, Future[StepBatch]()

        def build() -> None:
            wait(filter(None, [former]))  # after a rollback it may still be at work, and the order is not thread-safe
            try:
                outcome.set_result(self._make(done))
            except BaseException as error:  # noqa: BLE001
                outcome.set_exception(error)

        self._after, self._ahead, self._seconds_waited = done, outcome, 0
        # A pool would wait at exit for a thread whose disk never answers.
        threading.Thread(target=build, name="batches", daemon=True).start()
        return outcome

    def _make(self, done: Progress) -> StepBatch:
        with self._splitter.objective.masker.at(self._intervals.length.fraction(done)):
            refs = self._select(done)
            micro_batches = [self._splitter.pack(self._examples, group) for group in self._splitter.local_groups(refs)]
        counts = [sum(len(b.targets[term].labels) for b in micro_batches) for term in self._splitter.objective.terms]
        tokens = done.tokens + sum(ref.length for ref in refs)
        after = replace(done, steps=done.steps + 1, examples=done.examples + len(refs), tokens=tokens)
        after = replace(after, source_tokens=self._source_tokens(done, refs))
        return StepBatch(micro_batches, counts, done, after)

    def _source_tokens(self, done: Progress, refs: Sequence[ExampleRef]) -> list[int]:
        if not isinstance(self._order, Mixture):
            return []
        tokens = list(done.source_tokens) or [0] * len(self._order.streams)
        for ref in refs:
            tokens[self._order.source_of(ref.example)] += ref.length
        return tokens

    def _select(self, done: Progress) -> list[ExampleRef]:
        config, length = self._config, self._intervals.length
        fraction = 1 - (1 - config.ramp_from) * (1 - min(1.0, self._intervals.ramp.fraction(done)))
        most_tokens = config.tokens * fraction if config.tokens else math.inf
        most_sequences = max(1, round(config.sequences * fraction)) if config.sequences else math.inf
        if length.unit == "examples":
            most_sequences = min(most_sequences, length.amount - done.examples)
        refs: list[ExampleRef] = []
        tokens = 0
        while len(refs) < most_sequences:
            if self._is_closed:
                raise CancelledError
            example, epoch = self._order.at(done.position + len(refs))
            ref = ExampleRef(self._examples.length(example, epoch), example, epoch)
            tokens += ref.length
            if refs and tokens > most_tokens:
                break
            refs.append(ref)
        return refs
