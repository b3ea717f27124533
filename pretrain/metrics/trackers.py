"""Copying a run's figures to Weights & Biases and MLflow. Neither can delay a step or end the run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Self

from pretrain.config.experiment import TrackingConfig
from pretrain.errors import brief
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


class Trackers:
    """It does nothing until `open`, which only the main rank calls."""

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self._couriers: list[_Courier] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close("failed")

    def open(self, folder: RunFolder, starts: Mapping[str, Any]) -> None:
        for name, service in SERVICES.items():
            if place := getattr(self._config, name):
                run = TrackedRun(
                    id=starts["id"],
                    name=folder.name,
                    folder=folder.path,
                    settings=parse_settings(folder.config.read_bytes(), CONFIG),
                    start=dict(leaves(starts["starts"][-1])),
                )
                self._couriers.append(_Courier(f"tracking.{name}", service, place, run))

    def on_log(self, metrics: Line) -> None:
        for courier in self._couriers:
            courier.add(dict(metrics))

    on_evaluation = on_log

    def on_checkpoint(self, location: str) -> None:
        pass

    def should_stop(self) -> bool:
        return False

    def close(self, outcome: Outcome) -> None:
        couriers, self._couriers = self._couriers, []
        deadline = time.monotonic() + CLOSING_SECONDS
        for courier in couriers:
            courier.end(outcome)
        for courier in couriers:
            courier.wait(deadline)


class _Courier:
    """A thread for one service. Lines wait while the service is away, and follow when it is back."""

    def __init__(self, key: str, connect: Callable[[str, TrackedRun], Service], place: str, run: TrackedRun) -> None:
        self._key, self._connect = key, lambda: connect(place, run)
        self._service: Service | None = None
        self._waiting: deque[Line] = deque()
        self._outcome: Outcome | None = None
        self._has_news, self._is_ending = threading.Event(), threading.Event()
        self._is_complete = False
        self._thread = threading.Thread(target=self._work, name=key, daemon=True)
        self._thread.start()

    def add(self, line: Line) -> None:
        if len(self._waiting) < _MOST_WAITING_LINES:
            self._waiting.append(line)
        self._has_news.set()

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._is_ending.set()
        self._has_news.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if not self._is_complete:
            log.warning("%s has not got all of the run. metrics.jsonl has every figure", self._key)

    def _work(self) -> None:
        is_failing = False
        while True:
            self._has_news.clear()
            outcome = self._outcome
            try:
                self._deliver(outcome)
                is_failing = False
            except Exception as error:  # noqa: BLE001  each client has errors of its own
                if not is_failing:
                    log.warning("%s failed, and will be tried again. The run goes on. %s", self._key, brief(error))
                is_failing = True
            if outcome:
                return
            if is_failing:
                self._is_ending.wait(RETRY_SECONDS)
            else:
                self._has_news.wait()

    def _deliver(self, outcome: Outcome | None) -> None:
        self._service = self._service or self._connect()
        while lines := [self._waiting[number] for number in range(min(len(self._waiting), _LINES_AT_ONCE))]:
            self._service.send(lines)
            for _ in lines:
                self._waiting.popleft()
        if outcome:
            self._service.finish(outcome)
            self._is_complete = True
