"""Timing the phases of a step without making the host wait for the device."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._ends: list[tuple[str, Any]] = []
        self.end("")

    def end(self, phase: str) -> None:
        if self._is_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self._ends.append((phase, event if self._is_cuda else time.perf_counter()))

    def seconds(self) -> dict[str, float]:
        """By phase. Call it once the step's results have reached the host."""
        totals: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(self._ends):
            totals[phase] += start.elapsed_time(end) / 1000 if self._is_cuda else end - start
        return dict(totals)
