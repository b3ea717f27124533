"""Where a step's time goes: seconds by phase for the metrics, and the profiler's trace."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from pretrain.runs.files import PROFILE
from pretrain.storage.atomic import atomic

_PHASES = ("data", "forward", "backward", "optimizer", "checkpoint")
_WARM_STEPS = 5

log = logging.getLogger(__name__)


class Timing:
    def __init__(self, folder: Path, traced_steps: int) -> None:
        self._folder, self._traced_steps = folder / PROFILE, traced_steps
        self._seconds, self._steps, self._last_step = dict.fromkeys(_PHASES, 0.0), 0, 0
        self._profiler: torch.profiler.profile | None = None

    @contextmanager
    def of(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began

    def end_step(self, step: int, seconds: Mapping[str, float]) -> None:
        for phase, spent in seconds.items():
            self._seconds[phase] += spent
        self._steps, self._last_step = self._steps + 1, step
        if self._profiler:
            self._profiler.step()

    def take_means(self) -> dict[str, float]:
        """For a step, since they were last taken."""
        means = {f"{phase}_seconds": spent / self._steps for phase, spent in self._seconds.items()}
        self._seconds, self._steps = dict.fromkeys(_PHASES, 0.0), 0
        return means

    @contextmanager
    def tracing(self) -> Iterator[None]:
        if not self._traced_steps:
            yield
            return
        schedule = torch.profiler.schedule(wait=_WARM_STEPS - 1, warmup=1, active=self._traced_steps, repeat=1)
        self._profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=self._write, record_shapes=True)
        with self._profiler:
            yield
        if self._profiler.step_num <= _WARM_STEPS:
            log.warning("No trace was written, since the first %d steps only warm up", _WARM_STEPS)

    def _write(self, profiler: torch.profiler.profile) -> None:
        if profiler.step_num > _WARM_STEPS:
            trace = self._folder / f"step-{self._last_step}.json"
            with atomic(trace) as draft:
                self._folder.mkdir(exist_ok=True)
                profiler.export_chrome_trace(str(draft))
            log.info("The profiler's trace is in %s/%s", PROFILE, trace.name)
