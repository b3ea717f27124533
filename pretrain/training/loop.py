"""The training loop."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pretrain.build.batches import StepBatch, StepBatches, building_together
from pretrain.build.intervals import Intervals
from pretrain.checkpoints.format import Checkpoint, RunState
from pretrain.checkpoints.history import CheckpointHistory
from pretrain.checkpoints.saving import CheckpointWriter
from pretrain.config.durations import Progress
from pretrain.config.experiment import Experiment
from pretrain.data.stream.order import derive_seed
from pretrain.distributed import Ranks
from pretrain.distributed.timeouts import hang_seconds
from pretrain.distributed.watchdog import is_launched
from pretrain.engine.engine import Engine
from pretrain.engine.model_transform import ModelTransform
from pretrain.errors import DataFailed
from pretrain.training.guard import DivergenceGuard
from pretrain.training.reporting import Reporter
from pretrain.training.stopping import StopRequests
from pretrain.training.timing import Timing

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Loop:
    experiment: Experiment
    identity: dict[str, Any]
    ranks: Ranks
    engine: Engine
    wrapper: ModelTransform
    schedule: Callable[[Progress], float]
    intervals: Intervals
    batches: StepBatches
    evaluate: Callable[[], dict[str, float]] | None
    evaluates_first: bool
    guard: DivergenceGuard
    reporter: Reporter
    timing: Timing
    history: CheckpointHistory
    saver: CheckpointWriter
    stop_requests: StopRequests
    progress: Progress = field(default_factory=Progress)
    saved_step: int | None = None
    eval_loss: float | None = None
    best_eval_loss: float | None = None
    _is_permanent: bool = False
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> str | None:
        """Train until the end, a request to stop or a failure of the data, and save. Returns why it stopped early."""
        self.reporter.start_from(self.progress, is_afresh=not self.progress.steps)
        if self.evaluate and self.evaluates_first and not self.progress.steps:
            self.reporter.evaluation(self.progress, self.evaluate())
        if self.experiment.guard.spike:
            self._save()  # something to roll back to
        try:
            reason = self._take_steps()
        except DataFailed:
            if self.progress.steps:
                self._save()
                self._finish_saving()
            raise
        self._save()
        self._finish_saving()
        return reason

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.engine.state.load_weights(checkpoint)
        self.wrapper.restore(checkpoint, state.progress.steps)
        self.restore_optimizer(checkpoint)
        self.guard.restore(state.guard)
        self.progress, self.eval_loss, self.best_eval_loss = state.progress, state.eval_loss, state.best_eval_loss

    def restore_optimizer(self, checkpoint: Checkpoint) -> None:
        self.engine.state.load_optimizer(checkpoint, checkpoint.state.updates)
        self.engine.updates = checkpoint.state.updates
        self.engine.loss_scale.restore(checkpoint.state.loss_scale)

    def state(self) -> RunState:
        return RunState(
            progress=self.progress,
            identity=self.identity,
            updates=self.engine.updates,
            next_lr=self.schedule(self.progress),
            loss_scale=self.engine.loss_scale.state(),
            guard=self.guard.state(),
            eval_loss=self.eval_loss,
            best_eval_loss=self.best_eval_loss,
        )

    def _take_steps(self) -> str | None:
        if self.intervals.length.is_over(self.progress) and self.eval_loss is None:
            self._end_step(self.progress, is_last=True)  # the last start ended before its final evaluation
        patience = hang_seconds(self.experiment.hang_timeout) if is_launched(self.ranks) else math.inf
        while not self.intervals.length.is_over(self.progress):
            with self.timing.of("data"):
                own_counts, is_ready = self.batches.label_counts(self.progress)
            request = self.stop_requests.reason or ("a callback" if self.reporter.is_stop_wanted() else None)
            flags = [bool(request), self._is_save_due_by_time(), self.saver.is_writing, not is_ready]
            *counts, must_stop, must_save, is_writing, must_wait = self.ranks.sum([*own_counts, *flags])
            if not is_writing:
                self._finish_saving()
            if must_stop:
                return next(filter(None, self.ranks.gather(request)))
            if must_save and not self.guard.is_failing:
                self._save()
            if must_wait:
                with building_together(self.ranks):
                    self.batches.check(patience)
            else:
                self._step(self.batches.take(), counts)
        return None

    def _step(self, batch: StepBatch, counts: list[float]) -> None:
        before, after, intervals = batch.before, batch.after, self.intervals
        is_last = intervals.length.is_over(after)
        is_logged = is_last or intervals.log.recurs_between(before, after)
        lr = self.schedule(before)
        self.wrapper.before_step(after.steps, self.engine.state)
        # Dropout follows from the seed and the step, so a checkpoint needs no generator's state.
        torch.manual_seed(derive_seed("dropout", self.experiment.seed, after.steps, self.ranks.rank))
        result = self.engine.step(batch.micro_batches, counts, lr, count_correct=is_logged)
        self.timing.end_step(after.steps, result.seconds)
        if self.guard.wants_rollback(after.steps, result, lr):
            self._roll_back(skip_to=after.position)
            return
        self.progress = after
        figures = self.wrapper.figures(self.engine.state) | self.timing.take_means() if is_logged else {}
        self.reporter.step(after, result, lr, self.guard.skipped, is_logged, figures)
        self._end_step(before, is_last)

    def _end_step(self, before: Progress, is_last: bool) -> None:
        after, intervals, loss = self.progress, self.intervals, None
        self.eval_loss, self._is_permanent = None, intervals.save_for_good.recurs_between(before, after)
        if self.evaluate and (is_last or intervals.evaluate.recurs_between(before, after)):
            loss = self.reporter.evaluation(after, self.evaluate())
        is_best = self._is_best(loss) and self.experiment.checkpoint.keep_best
        if is_last:
            self.guard.check_ending(after.steps, self.engine.updates, loss)
        is_due = intervals.save.recurs_between(before, after) and not self.guard.is_failing
        if is_best or is_due or self._is_permanent:
            self._save()

    def _is_best(self, loss: float | None) -> bool:
        """Takes note of this step's held-out loss."""
        self.eval_loss = loss if loss is not None and math.isfinite(loss) else None
        if self.eval_loss is None or (self.best_eval_loss is not None and self.eval_loss >= self.best_eval_loss):
            return False
        self.best_eval_loss = loss
        return True

    def _save(self) -> None:
        if self.saved_step != self.progress.steps:
            self._finish_saving()
            state = replace(self.state(), is_permanent=self._is_permanent)
            with self.timing.of("checkpoint"):
                self.reporter.before_checkpoint()
                slices = [*self.engine.state.slices(), *self.wrapper.slices()]
                # Weights that may have diverged must not push out good ones.
                self.saver.begin(slices, state, prunes=not self.guard.is_failing)
            self.saved_step, self.guard.rollbacks = self.progress.steps, 0
        self._saved_at = time.monotonic()

    def _finish_saving(self) -> None:
        with self.timing.of("checkpoint"):
            location = self.saver.finish()
        if location:
            self.reporter.checkpoint(location)

    def _is_save_due_by_time(self) -> bool:
        every = self.intervals.save
        return every.unit == "seconds" and 0 < every.amount <= time.monotonic() - self._saved_at

    def _roll_back(self, skip_to: int) -> None:
        self._finish_saving()
        checkpoint = self.history.open(self.saved_step or 0, self.ranks)
        self.restore(checkpoint)
        log.warning(
            "Back to step %d, without the %d examples since", self.progress.steps, skip_to - self.progress.position
        )
        self.progress = replace(self.progress, skipped_examples=skip_to - self.progress.examples)
        self.reporter.start_from(self.progress)
