"""Where a run's time goes, from its start to its exported model."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pretrain.build.intervals import Intervals
from pretrain.build.text_samples import SAMPLE_CHARACTERS
from pretrain.config.durations import Duration
from pretrain.config.experiment import DataConfig, Experiment
from pretrain.config.phases import phases_of
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.data.store.disk_space import fewest_tokens
from pretrain.data.stream.validation_split import MAX_TOKENS
from pretrain.errors import PretrainError
from pretrain.planning.budget.timing import Timing, has_extra_scores
from pretrain.storage.cache import Cache

_IMPORT_SECONDS = 10
_CLUSTER_START_SECONDS = 120
_SAVED_BYTES_PER_SECOND = 500e6
_EVALUATING_SHARE = 0.5
"""Of a training token's time. It has no backward pass, but its batches are built while the device waits."""
_PREPARING_FACTOR = 2
"""For the work that the estimate of tokenizing leaves out."""
_TOKENIZER_SECONDS_PER_CHARACTER = 0.4e-6
"""A WordPiece tokenizer took 22 seconds for 60 million characters, on one thread of an AMD EPYC."""
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class _Phase:
    experiment: Experiment
    share: float
    step_tokens: float
    validation_tokens: float
    timing: Timing

    def steps(self, tokens: float) -> int:
        return max(1, int(tokens * self.share / self.step_tokens))

    def seconds(self, tokens: float) -> dict[str, float]:
        steps, timing = self.steps(tokens), self.timing
        intervals = Intervals.of(replace(self.experiment, steps=steps), 1)
        totals = {"steps": steps, "tokens": steps * self.step_tokens, "seconds": steps * timing.step}

        def times(interval: Duration) -> float:
            return totals[interval.unit] // interval.amount if interval.amount else 0

        evaluations = times(intervals.evaluate) + 2 if intervals.evaluate.amount else 0
        evaluation = _EVALUATING_SHARE * timing.step * self.validation_tokens / self.step_tokens
        return {
            "starting": timing.start,
            "training": totals["seconds"],
            "evaluating": evaluations * (evaluation + timing.pause * has_extra_scores(self.experiment.data)),
            "saving": (times(intervals.save) + times(intervals.save_permanently) + 1) * timing.pause,
        }


@dataclass(frozen=True)
class TimeUse:
    """For any length of one experiment."""

    phases: Sequence[_Phase]
    preparing: float

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        plan: Mapping[str, Any],
        shares: Sequence[float],
        timings: Sequence[Timing],
        trains_tokenizer: bool,
    ) -> "TimeUse":
        """Without timings, the hardware is another machine's, whose data is prepared beforehand."""
        phases, plans = [], plan["phases"] or [plan]
        for number, (phase, own, share) in enumerate(zip(phases_of(experiment), plans, shares, strict=True)):
            assumed = Timing(0, _CLUSTER_START_SECONDS, 2 * own["checkpoint_bytes"] / _SAVED_BYTES_PER_SECOND)
            step = max(own["seconds_per_step"], own["host_seconds_per_step"] or 0)
            timing = replace(timings[number] if timings else assumed, step=step)
            validation = _validation_tokens(phase.experiment.data, own["tokens_per_epoch"] or math.inf)
            phases.append(_Phase(phase.experiment, share, own["tokens_per_step"], validation, timing))
        preparing: float = _PREPARING_FACTOR * (plan["tokenizing_seconds"] or 0)
        if trains_tokenizer and plans[0]["data"] != "counted":
            characters = min(SAMPLE_CHARACTERS, _CHARACTERS_PER_TOKEN * (plans[0]["tokens_per_epoch"] or math.inf))
            preparing += _TOKENIZER_SECONDS_PER_CHARACTER * characters
        return cls(phases, preparing if timings else 0.0)

    def steps(self, tokens: float) -> list[int]:
        return [phase.steps(tokens) for phase in self.phases]

    def seconds(self, tokens: float) -> dict[str, float]:
        parts = [phase.seconds(tokens) for phase in self.phases]
        total = {"preparing": self.preparing} | {name: sum(part[name] for part in parts) for name in parts[0]}
        return total | {"starting": total["starting"] + _IMPORT_SECONDS}

    def tokens_in(self, seconds: float) -> float:
        """The most, or 0."""
        low, high = 0.0, seconds / sum(one.share * one.timing.step / one.step_tokens for one in self.phases)
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if sum(self.seconds(middle).values()) <= seconds else (low, middle)
        return low

    def tokens_for(self, steps: int) -> float:
        return steps / sum(phase.share / phase.step_tokens for phase in self.phases)


def _validation_tokens(data: DataConfig, corpus_tokens: float) -> float:
    if data.eval:
        entries = [entry for one in named_sets(data.eval).values() for entry in one]
        with suppress(PretrainError):  # the files may be on another machine
            return 2 * fewest_tokens(find_files(entries, "data.eval", Cache(data.cache).folder))
        return MAX_TOKENS
    return min(MAX_TOKENS, data.holdout * corpus_tokens) if data.holdout else 0
