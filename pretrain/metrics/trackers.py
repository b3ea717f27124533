"""Copying a run's metrics to Weights & Biases and MLflow. Neither can delay a step or end the run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pretrain.config.experiment import TrackingConfig
from pretrain.errors import brief
from pretrain.metrics.callback import Callback
from pretrain.metrics.tracker_services import SERVICES, Line, Outcome, Service, TrackedRun
from pretrain.runs.files import CONFIG, leaves, parse_settings
from pretrain.runs.folder import RunFolder
from pretrain.storage.shipped import optional_library

RETRY_SECONDS = 60.0
CLOSING_SECONDS = 30.0
_MOST_WAITING_LINES = 100_000
_LINES_AT_ONCE = 20

log = logging.getLogger(__name__)


def require_libraries(config: TrackingConfig) -> None:
    for name in SERVICES:
        if getattr(config, name):
            optional_library(name, f"tracking.{name}")


class Trackers(Callback):
    """It does nothing until `open`, which only the first rank calls."""

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self._senders: list[_Sender] = []

    def open(self, folder: RunFolder, starts: Mapping[str, Any]) -> None:
        for name, service in SERVICES.items():
            if project := getattr(self._config, name):
                run = TrackedRun(
                    id=starts["id"],
                    name=folder.name,
                    folder=folder.path,
                    settings=parse_settings(folder.config.read_bytes(), CONFIG),
                    start=dict(leaves(starts["starts"][-1])),
                )
                self._senders.append(_Sender(f"tracking.{name}", service, project, run))

    def on_log(self, metrics: Line) -> None:
        for sender in self._senders:
            sender.add(dict(metrics))

    on_evaluation = on_log

    def close(self, outcome: Outcome = "failed") -> None:
        senders, self._senders = self._senders, []
        deadline = time.monotonic() + CLOSING_SECONDS
        for sender in senders:
            sender.end(outcome)
        for sender in senders:
            sender.wait(deadline)


class _Sender:
    """A thread for one service. Lines wait while the service is down, and are sent when it is back."""

    def __init__(self, key: str, connect: Callable[[str, TrackedRun], Service], project: str, run: TrackedRun) -> None:
        self._key, self._connect = key, lambda: connect(project, run)
        self._service: Service | None = None
        self._waiting: deque[Line] = deque()
        self._outcome: Outcome | None = None
        self._has_work, self._is_ending = threading.Event(), threading.Event()
        self._is_complete = False
        self._thread = threading.Thread(target=self._work, name=key, daemon=True)
        self._thread.start()

    def add(self, line: Line) -> None:
        if len(self._waiting) < _MOST_WAITING_LINES:
            self._waiting.append(line)
        self._has_work.set()

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._is_ending.set()
        self._has_work.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if not self._is_complete:
            log.warning("%s has not received all metrics. metrics.jsonl has them all", self._key)

    def _work(self) -> None:
        is_failing = False
        while True:
            self._has_work.clear()
            outcome = self._outcome
            try:
                self._deliver(outcome)
                is_failing = False
            except Exception as error:  # noqa: BLE001  each client has errors of its own
                if not is_failing:
                    log.warning("%s failed, and will be tried again. The run continues. %s", self._key, brief(error))
                is_failing = True
            if outcome:
                return
            if is_failing:
                self._is_ending.wait(RETRY_SECONDS)
            else:
                self._has_work.wait()

    def _deliver(self, outcome: Outcome | None) -> None:
        self._service = self._service or self._connect()
        while lines := [self._waiting[number] for number in range(min(len(self._waiting), _LINES_AT_ONCE))]:
            self._service.send(lines)
            for _ in lines:
                self._waiting.popleft()
        if outcome:
            self._service.finish(outcome)
            self._is_complete = True
