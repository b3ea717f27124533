"""Turning steps and evaluations into figures, for the files, the console and the callbacks."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta

from pretrain.config.durations import Duration, Progress
from pretrain.data.stream.mixing import Mixture, Order
from pretrain.engine.engine import StepResult
from pretrain.metrics.console import Console
from pretrain.metrics.files import MetricsFiles
from pretrain.training.callbacks import Callback

_PACE_STEPS = 50

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        files: MetricsFiles | None,
        console: Console,
        callbacks: Sequence[Callback],
        length: Duration,
        order: Order,
        has_accuracy: bool = True,
    ) -> None:
        """Ranks other than the main one get no files and no callbacks."""
        self._files, self._console, self._callbacks = files, console, callbacks
        self._length, self._order, self._has_accuracy = length, order, has_accuracy
        self._recent: deque[tuple[float, Progress]] = deque(maxlen=_PACE_STEPS + 1)

    def start_from(self, progress: Progress, is_afresh: bool = False) -> None:
        """A run that starts afresh also forgets an earlier start's evaluation at step 0."""
        if self._files:
            self._files.rewind(-1 if is_afresh else progress.steps)
        self._restart_pace(progress)

    def step(
        self,
        progress: Progress,
        result: StepResult,
        lr: float,
        skipped_steps: int,
        is_logged: bool,
        more: dict[str, float],
    ) -> None:
        self._recent.append((time.monotonic(), progress))
        (then, earlier), (now, _) = self._recent[0], self._recent[-1]
        speed = (progress.tokens - earlier.tokens) / (now - then)
        done = min(1.0, self._length.fraction(progress))
        left = timedelta(seconds=round((now - then) * (1 - done) / (done - self._length.fraction(earlier))))
        of_total = f"/{self._length.amount:.0f}" if self._length.unit == "steps" else f" ({done:.0%})"
        status = f"step {progress.steps}{of_total}  loss {result.scores.loss:.3f}  {speed:,.0f} tokens/s  {left} left"
        self._console.show_progress(done, status)
        if not is_logged:
            return
        metrics = {
            "step": progress.steps,
            **(result.scores.metrics() if self._has_accuracy else {"loss": result.scores.loss}),
            "lr": lr,
            "grad_norm": result.grad_norm,
            "tokens": progress.tokens,
            "epoch": self._order.epochs_at(progress.position),
            **self._by_source(progress),
            **more,
            "tokens_per_second": speed,
            "loss_scale": result.loss_scale,
            "skipped_steps": skipped_steps,
            "time": time.time(),
        }
        log.info("%s  lr %.2e  gradient norm %.2f", status, lr, result.grad_norm, extra={"is_progress": True})
        if self._files:
            self._files.write(metrics)
        for callback in self._callbacks:
            callback.on_log(metrics)

    def evaluation(self, progress: Progress, figures: Mapping[str, float]) -> float | None:
        """Gives the held-out loss, if there is one."""
        if not progress.steps:
            self._restart_pace(progress)
        if not figures:
            return None
        shown = ", ".join(f"{name.removeprefix('eval_').replace('_', ' ')} {v:.4f}" for name, v in figures.items())
        log.info("Step %d, held out: %s", progress.steps, shown)
        metrics = {"step": progress.steps, **figures, "time": time.time()}
        if self._files:
            self._files.write(metrics)
        for callback in self._callbacks:
            callback.on_evaluation(metrics)
        return figures.get("eval_loss")

    def before_checkpoint(self) -> None:
        if self._files:
            self._files.sync()

    def checkpoint(self, location: str) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint(location)

    def is_stop_wanted(self) -> bool:
        return any(callback.should_stop() for callback in self._callbacks)

    def _restart_pace(self, progress: Progress) -> None:
        self._recent.clear()
        self._recent.append((time.monotonic(), progress))

    def _by_source(self, progress: Progress) -> dict[str, float]:
        if not isinstance(self._order, Mixture):
            return {}
        figures: dict[str, Sequence[float]] = {
            "tokens": progress.source_tokens,
            "epoch": self._order.source_epochs_at(progress.position),
        }
        return {f"source_{number}_{name}": value for name, row in figures.items() for number, value in enumerate(row)}
