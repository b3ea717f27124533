"""Stopping all ranks at one step, when a signal, the time limit or a user's callback asks one of them to."""

import logging
from collections.abc import Sequence

from pretrain.metrics.callback import Callback
from pretrain.training.callbacks.base import EveryRankCallback, Vote
from pretrain.training.state import Run, TrainerState

log = logging.getLogger(__name__)


class Stopping(EveryRankCallback):
    def __init__(self, run: Run, state: TrainerState, callbacks: Sequence[Callback]) -> None:
        self._run, self._state, self._callbacks = run, state, callbacks
        self._own_reason: str | None = None

    def vote(self) -> Vote:
        self._own_reason = self._run.stop_requests.reason
        if not self._own_reason and any(callback.should_stop() for callback in self._callbacks):
            self._own_reason = "a callback"
        return Vote.STOP if self._own_reason else Vote.NOTHING

    def on_votes(self, votes: Vote) -> None:
        if Vote.STOP in votes:
            self._state.stop_reason = next(filter(None, self._run.ranks.gather(self._own_reason)), "a callback")

    def on_train_end(self) -> None:
        if reason := self._state.stop_reason:
            log.info("Stopped at step %d by %s. The same command resumes the run.", self._state.progress.steps, reason)
