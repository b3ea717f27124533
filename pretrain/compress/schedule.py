"""When channels are marked, and how fast marked ones shrink."""

import math
from dataclasses import dataclass

from pretrain.compress.layout import Group
from pretrain.config.durations import Duration
from pretrain.config.experiment import CompressConfig
from pretrain.errors import UserError

ROUNDS = 16
ROUNDING = 1e-9
_FRACTION_OF_RUN = 0.5
_LONGEST_INTERVAL = 500


@dataclass(frozen=True)
class MaskSchedule:
    interval: float
    """Steps between rounds. Below 1, several rounds fall in one step."""
    shrinkage: float
    """What a marked channel's gate loses in each step."""

    @classmethod
    def of(cls, config: CompressConfig, steps: int) -> "MaskSchedule":
        if config.every is None:
            interval = min(_LONGEST_INTERVAL, _FRACTION_OF_RUN * steps / (ROUNDS + 1 / config.penalty))
        else:
            every = Duration.parse(config.every, "compress.every").within(Duration(steps, "steps"))
            if every.unit != "steps" or not every.amount:
                raise UserError(f"compress.every is {config.every!r}.", "Give steps, or a fraction of the run below 1.")
            interval = every.amount
        return cls(interval, min(1.0, config.penalty / interval))

    @property
    def last_round(self) -> int:
        return self._step_of(ROUNDS)

    def marked_at(self, step: int, group: Group) -> int:
        """How many channels are marked during that step."""
        rounds = sum(self._step_of(number) <= step for number in range(1, ROUNDS + 1))
        at_a_time = group.blocks * group.unit
        return (group.size - group.target) // at_a_time * rounds // ROUNDS * at_a_time

    def steps_to_close(self, gate: float) -> int:
        return math.ceil((gate - ROUNDING) / self.shrinkage)

    def _step_of(self, number: int) -> int:
        return max(1, math.ceil(number * self.interval - ROUNDING))
