"""Evaluating at the start, at each `eval_every` and at the end."""

import logging
import math

from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.probe import probe_accuracy
from pretrain.training.callbacks.base import EveryRankCallback, Step
from pretrain.training.callbacks.metrics_logging import MetricsLogging
from pretrain.training.state import Run, TrainerState

log = logging.getLogger(__name__)


class Evaluation(EveryRankCallback):
    def __init__(self, run: Run, evaluator: Evaluator, state: TrainerState, logger: MetricsLogging) -> None:
        self._run, self._evaluator, self._state, self._logger = run, evaluator, state, logger
        self._interval = run.timeline.intervals.evaluate
        self._is_enabled = bool(self._interval.amount and (run.data.eval_sets or run.data.probe))

    def on_train_begin(self) -> None:
        state, data = self._state, self._run.data
        if self._interval.amount and not data.eval_sets:
            log.warning("There is no validation text, so no %s", "validation loss" if data.probe else "evaluation")
        if self._is_enabled and not state.progress.steps and not self._evaluator.task:  # a task's head is new
            self._evaluate()
        elif self._is_enabled and self._run.is_over(state.progress) and state.eval_loss is None:
            self._track_best(self._evaluate())  # the last start ended before its final evaluation

    def on_step_end(self, step: Step) -> None:
        self._state.eval_loss, self._state.is_best = None, False
        if self._is_enabled and (step.is_last or step.completes(self._interval)):
            self._track_best(self._evaluate())

    def _evaluate(self) -> float | None:
        data = self._run.data
        probed = {"probe_accuracy": probe_accuracy(self._evaluator, data.probe)} if data.probe else {}
        metrics = self._evaluator.metrics_of_sets(data.eval_sets) | probed
        self._logger.log_evaluation(metrics)
        return metrics.get("eval_loss")

    def _track_best(self, loss: float | None) -> None:
        state = self._state
        state.eval_loss = loss
        state.is_best = loss is not None and loss < (math.inf if state.best_eval_loss is None else state.best_eval_loss)
        if state.is_best:
            state.best_eval_loss = loss
