"""Turning steps and evaluations into metrics. Every rank computes them, and the first one writes them."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from pretrain.config.durations import Progress
from pretrain.data.stream.mixing import Mixture
from pretrain.engine.engine import Engine
from pretrain.metrics.callback import Callback
from pretrain.metrics.files import MetricsFiles
from pretrain.runs.files import PHASES
from pretrain.training.callbacks.base import EveryRankCallback, Step
from pretrain.training.state import Run, TrainerState

_THROUGHPUT_STEPS = 50
_LONGEST_SECONDS = timedelta.max.days * 86400

log = logging.getLogger(__name__)


class MetricsLogging(EveryRankCallback):
    def __init__(self, run: Run, engine: Engine, state: TrainerState, callbacks: Sequence[Callback]) -> None:
        self._run, self._engine, self._state, self._callbacks = run, engine, state, callbacks
        self._files = MetricsFiles(run.folder.path) if run.ranks.is_main else None
        self._recent: deque[tuple[float, Progress]] = deque(maxlen=_THROUGHPUT_STEPS + 1)
        self._timed_steps = 0

    def on_train_begin(self) -> None:
        self.rewind(self._state.progress.steps or -1)  # a fresh start also drops an earlier evaluation at step 0

    def on_step_end(self, step: Step) -> None:
        progress, result = step.after, step.result
        for part, seconds in result.seconds.items():
            self._state.seconds[part] += seconds
        self._timed_steps += 1
        self._state.unlogged.add(result.scores)
        means = self._state.unlogged.take() if step.is_logged else {}
        throughput, status = self._show_progress(step, means.get("loss", result.scores.loss))
        if not step.is_logged:
            return
        has_accuracy = self._run.inputs.objective.needs.label_kind not in ("number", "classes")
        metrics = {
            **self._place(),
            **(result.scores.metrics() if has_accuracy else {"loss": result.scores.loss}),
            **means,
            "lr": step.lr,
            "grad_norm": result.grad_norm,
            "tokens": progress.tokens,
            "epoch": self._run.data.order.epochs_at(progress.position),
            **self._by_source(progress),
            **step.extra_metrics,
            **self._run.model.transform.metrics(self._engine.state),
            **{f"{part}_seconds": self._state.seconds.pop(part, 0.0) / self._timed_steps for part in PHASES},
            "tokens_per_second": throughput,
            "loss_scale": result.loss_scale,
            "skipped_steps": self._state.skipped_steps,
            "time": time.time(),
        }
        self._timed_steps = 0
        log.info("%s  lr %.2e  gradient norm %.2f", status, step.lr, result.grad_norm, extra={"is_progress": True})
        if self._files:
            self._files.write(metrics)
        for callback in self._callbacks:
            callback.on_log(metrics)

    def close(self) -> None:
        self._run.console.hide_progress()

    def log_evaluation(self, results: Mapping[str, float]) -> None:
        step = self._state.progress.steps
        if not step:
            self._restart_clock()
        if not results:
            return
        metrics = {**self._place(), **results, "time": time.time()}
        if self._files:
            self._files.write(metrics)
        for callback in self._callbacks:
            callback.on_evaluation(metrics)

    def rewind(self, step: int) -> None:
        """Drop what was logged after a step, since the run is about to repeat it."""
        if self._files:
            self._files.rewind(step)
        self._restart_clock()

    def flush(self) -> None:
        if self._files:
            self._files.sync()

    def _place(self) -> dict[str, Any]:
        """What every line begins with."""
        name = self._run.phase.name
        return {"step": self._state.progress.steps} | ({"phase": name} if name else {})

    def _restart_clock(self) -> None:
        self._recent.clear()
        self._recent.append((time.monotonic(), self._state.progress.in_phase))

    def _show_progress(self, step: Step, loss: float) -> tuple[float, str]:
        """Of the phase, since the speed of later ones is not known yet."""
        progress, length, now = step.after.in_phase, self._run.timeline.intervals.length, time.monotonic()
        self._recent.append((now, progress))
        then, earlier = self._recent[0]
        throughput, done = (progress.tokens - earlier.tokens) / (now - then), min(1.0, length.fraction(progress))
        windows_left = (length.amount - length.elapsed(progress)) / (length.elapsed(progress) - length.elapsed(earlier))
        left = timedelta(seconds=round(min(max(0.0, (now - then) * windows_left), _LONGEST_SECONDS)))
        steps, phase = step.after.steps, self._run.phase
        of_total = f"/{steps - progress.steps + length.amount:.0f}" if length.unit == "steps" else f" ({done:.0%})"
        status = f"step {steps}{of_total}  loss {loss:.3f}  {throughput:,.0f} tokens/s  {left} left"
        status += f" in phase {phase.name} ({phase.number + 1} of {phase.count})" if phase.name else ""
        self._run.console.show_progress(done, status)
        return throughput, status

    def _by_source(self, progress: Progress) -> dict[str, float]:
        if not isinstance(order := self._run.data.order, Mixture):
            return {}
        columns: dict[str, Sequence[float]] = {
            "tokens": progress.source_tokens,
            "epoch": order.source_epochs_at(progress.position),
        }
        return {f"source_{number}_{name}": value for name, row in columns.items() for number, value in enumerate(row)}
