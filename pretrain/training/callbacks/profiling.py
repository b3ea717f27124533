"""Writing a torch.profiler trace of a few steps."""

import logging
from pathlib import Path

import torch

from pretrain.runs.files import PROFILE
from pretrain.storage.atomic import atomic
from pretrain.training.callbacks.base import EveryRankCallback, Step

_WARM_STEPS = 5

log = logging.getLogger(__name__)


class Profiling(EveryRankCallback):
    def __init__(self, run_folder: Path, steps: int) -> None:
        self._folder, self._steps, self._last_step = run_folder / PROFILE, steps, 0
        self._profiler: torch.profiler.profile | None = None

    def on_train_begin(self) -> None:
        if self._steps:
            schedule = torch.profiler.schedule(wait=_WARM_STEPS - 1, warmup=1, active=self._steps, repeat=1)
            self._profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=self._write, record_shapes=True)
            self._profiler.start()

    def on_step_end(self, step: Step) -> None:
        if self._profiler:
            self._last_step = step.after.steps
            self._profiler.step()

    def on_train_end(self) -> None:
        if self._profiler and self._profiler.step_num <= _WARM_STEPS:
            log.warning("No trace was written, since the first %d steps only warm up", _WARM_STEPS)

    def close(self) -> None:
        if self._profiler:
            self._profiler.stop()

    def _write(self, profiler: torch.profiler.profile) -> None:
        if profiler.step_num > _WARM_STEPS:
            trace = self._folder / f"step-{self._last_step}.json"
            with atomic(trace) as draft:
                self._folder.mkdir(exist_ok=True)
                profiler.export_chrome_trace(str(draft))
            log.info("The profiler's trace is in %s/%s", PROFILE, trace.name)
