"""Noticing that training has gone wrong."""

import logging
import math

from pretrain.config.experiment import GuardConfig
from pretrain.engine.engine import StepResult
from pretrain.errors import RunFailed

_MEAN_STEPS = 20
_LOWER_THE_RATE = "Lower optimizer.lr or the loss scale, or lengthen the warm-up."
_GO_ON = " The same output goes on from its newest checkpoint; remove that one to go back further."

log = logging.getLogger(__name__)


class DivergenceGuard:
    def __init__(self, config: GuardConfig, precision: str) -> None:
        self._config, self._precision = config, precision
        self.rollbacks = 0
        """Since the last checkpoint."""
        self.restore({})

    @property
    def is_failing(self) -> bool:
        return self._in_a_row > 0

    def check_ending(self, step: int, updates: int, held_out_loss: float | None) -> None:
        """A run that has diverged must not pass for a finished one."""
        causes = {
            "every step was skipped": not updates,
            f"its last {self._in_a_row} steps were not finite": self._in_a_row > 1,
            "its held-out loss is not finite": held_out_loss is not None and not math.isfinite(held_out_loss),
        }
        for cause in (cause for cause, holds in causes.items() if holds):
            raise RunFailed(f"The run reached step {step}, but {cause}, so it has no model.", _LOWER_THE_RATE + _GO_ON)

    def state(self) -> dict[str, float]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row, "mean": self._mean, "seen": self._seen}

    def restore(self, state: dict[str, float]) -> None:
        self.skipped = int(state.get("skipped", 0))
        self._in_a_row = int(state.get("in_a_row", 0))
        self._mean = state.get("mean", 0.0)
        self._seen = int(state.get("seen", 0))

    def wants_rollback(self, step: int, result: StepResult, lr: float) -> bool:
        """Takes note of a step. Raises if the run cannot be saved."""
        loss = result.scores.loss
        if result.skipped:
            self._note_skipped(step, result, lr)
            return False
        self._in_a_row = 0
        if self._config.spike and self._seen >= _MEAN_STEPS and loss > self._config.spike * self._mean:
            spike = f"The loss spiked to {loss:.3f} at step {step}, from a mean of {self._mean:.3f}"
            self.rollbacks += 1
            if self.rollbacks > self._config.max_rollbacks:
                raise RunFailed(
                    f"{spike}, after {self._config.max_rollbacks} rollbacks to the same checkpoint.",
                    "The data is not the cause. Lower optimizer.lr, or raise guard.spike, and run again.",
                )
            log.warning(spike)
            return True
        if any(result.scores.counts):
            self._seen += 1
            self._mean += (loss - self._mean) / min(self._seen, _MEAN_STEPS)
        return False

    def _note_skipped(self, step: int, result: StepResult, lr: float) -> None:
        self.skipped += 1
        if result.is_scale_search:
            log.info("Step %d was skipped: its gradients overflowed at loss scale %g", step, result.loss_scale)
            return
        scores = result.scores
        broken = [term for term, total in zip(scores.terms, scores.loss_sums, strict=True) if not math.isfinite(total)]
        what = f"the {' and '.join(broken)} loss" if broken else "the gradient"
        log.warning("Step %d was skipped: %s is not finite", step, what)
        self._in_a_row += 1
        if self._in_a_row >= self._config.max_skipped:
            if self._precision != "fp16":
                advice = _LOWER_THE_RATE
            elif broken:
                advice = "The activations exceed the range of fp16. Use bf16 or fp32, or lower optimizer.lr."
            else:
                advice = "Lower the loss scale, or make it dynamic with fp16.loss_scale: 0. Or use bf16."
            raise RunFailed(
                f"Stopped at step {step}: {what} was not finite for {self._in_a_row} steps in a row "
                f"({self._precision}, rate {lr:.3g}, loss scale {result.loss_scale:g}, "
                f"mean loss before them {self._mean:.3f}). None of them changed the weights.",
                advice + _GO_ON,
            )
