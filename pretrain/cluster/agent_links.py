"""The supervisor's side of the agents: a child process for this host, and ssh for any other."""

import json
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.cluster.agent import MARK
from pretrain.cluster.environment import carried_variables
from pretrain.cluster.hostfile import Host

Event = tuple["AgentLink", dict[str, Any]]

_SSH = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=5", "-oServerAliveCountMax=6"]
_SSH_FAILED = 255
_SECONDS_TO_ANSWER = 120
_SECONDS_TO_END = 10


class AgentLink:
    def __init__(self, host: Host, greeting: dict[str, Any], events: "queue.SimpleQueue[Event]") -> None:
        self.host = host
        self.ready: dict[str, Any] | None = None
        """The agent's introduction."""
        self._noise: deque[str] = deque(maxlen=3)
        self._process: subprocess.Popen[str] | None = None
        try:
            # In a session of its own, so that Ctrl-C reaches only the supervisor, which stops the ranks in order.
            self._process = subprocess.Popen(
                _command(host),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self._noise.append(f"cannot run {error.filename}: {error.strerror}")
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        self.send(greeting)

    @property
    def last_words(self) -> str:
        return " ".join(self._noise)[-400:] or "no answer"

    @property
    def remedy(self) -> str:
        """For a host that did not introduce itself."""
        if not self.host.is_local and (not self._process or self._process.poll() in (None, _SSH_FAILED)):
            return f"`ssh {self.host.name} true` must work without asking anything."
        return f"Each host needs the folder {Path.cwd()}, and pretrain installed for {sys.executable}."

    def send(self, message: dict[str, Any]) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # its end is reported as an event
                print(json.dumps(message), file=self._process.stdin, flush=True)

    def hang_up(self) -> None:
        self.send({"do": "kill"})
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def await_end(self, deadline: float) -> None:
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
            self._process.kill()
            self._process.wait()

    def _listen(self, events: "queue.SimpleQueue[Event]") -> None:
        for line in self._process.stdout if self._process and self._process.stdout else ():
            noise, is_event, message = line.partition(MARK)
            if is_event and message.endswith("}\n"):
                events.put((self, json.loads(message)))
            elif noise.strip():
                self._noise.append(noise.strip())
        if self._process:
            self._process.wait()
        events.put((self, {"event": "closed"}))


class AgentLinks:
    """Agents on all hosts. Closing ends them, with their ranks."""

    def __init__(self, hosts: Sequence[Host], wants_gpus: bool, inspect: str | None = None) -> None:
        """Returns once each host has answered or failed to. `inspect` is an experiment for the doctor to check."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        greeting = {"variables": carried_variables(), "inspect": inspect}
        self.all = [AgentLink(h, greeting | {"count_gpus": wants_gpus and not h.slots}, self.events) for h in hosts]
        waiting, deadline = set(self.all), time.monotonic() + _SECONDS_TO_ANSWER
        with suppress(queue.Empty):
            while waiting:
                link, event = self.events.get(timeout=max(0, deadline - time.monotonic()))
                link.ready = event if event["event"] == "ready" else None
                waiting.discard(link)

    def close(self) -> None:
        for link in self.all:
            link.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_END
        for link in self.all:
            link.await_end(deadline)


def _command(host: Host) -> list[str]:
    agent = [sys.executable, "-m", "pretrain.cluster.agent"]
    if host.is_local:
        return agent
    paths = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
    return [*_SSH, "--", host.name, f"cd {shlex.quote(str(Path.cwd()))} && exec env {shlex.join([*paths, *agent])}"]
