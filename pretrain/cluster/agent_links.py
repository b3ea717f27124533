"""The supervisor's side of the agents: a child process for this host, and ssh for any other."""

import json
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from pretrain.cluster.agent import MARK
from pretrain.cluster.hostfile import Host
from pretrain.errors import UserError
from pretrain.storage.text import read_text

Event = tuple["AgentLink", str, dict[str, Any]]

_SSH = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=5", "-oServerAliveCountMax=6"]
_SSH_FAILED = 255
_SECONDS_TO_ANSWER = 120
_SECONDS_TO_END = 10

# Of the environment variables that are forwarded to the agents.
_PREFIXES = tuple(
    """
    AWS_ AZURE_ CUBLAS_ CUDA_ DS_ FI_ FSSPEC_ GLOO_ GOOGLE_ HF_ MKL_ NCCL_ OMP_ PRETRAIN_ PYTHON PYTORCH_ RAYON_
    TOKENIZERS_ TORCH_ TRANSFORMERS_ UCX_ LD_LIBRARY_PATH XDG_CACHE_HOME SSL_CERT_ REQUESTS_CA_BUNDLE
    WANDB_ MLFLOW_ DATABRICKS_ HTTP_PROXY HTTPS_PROXY NO_PROXY
    """.split()
)
_HOST_SPECIFIC = {"CUDA_VISIBLE_DEVICES", "WANDB_SERVICE"}
_ENV_FILE = ".deepspeed_env"


class AgentLink:
    def __init__(self, host: Host, greeting: dict[str, Any], events: "queue.SimpleQueue[Event]") -> None:
        self.host = host
        self.info: dict[str, Any] = {}
        """What the agent said about its host. Empty if it did not answer."""
        self._noise: deque[str] = deque(maxlen=3)
        # In a new session, so that Ctrl-C reaches only the supervisor, which stops the ranks cleanly.
        self._process: Any = subprocess.Popen(
            _command(host), stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, errors="replace", start_new_session=True
        )
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        self.send(greeting)

    @property
    def last_output(self) -> str:
        return " ".join(self._noise)[-400:] or "no answer"

    @property
    def remedy(self) -> str:
        """For a host that did not answer."""
        if not self.host.is_local and (self._process.poll() in (None, _SSH_FAILED) or not shutil.which("ssh")):
            return f"`ssh {self.host.name} true` must work without a prompt."
        return f"Each host needs the folder {Path.cwd()}, and pretrain installed for {sys.executable}."

    def send(self, message: dict[str, Any]) -> None:
        with suppress(OSError, ValueError):  # a dead agent is reported as an event
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def hang_up(self) -> None:
        self.send({"do": "kill"})
        with suppress(OSError):
            self._process.stdin.close()

    def await_end(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.wait()

    def _listen(self, events: "queue.SimpleQueue[Event]") -> None:
        for line in self._process.stdout:
            noise, is_event, message = line.partition(MARK)
            if is_event and message.endswith("}]\n"):
                kind, fields = json.loads(message)
                events.put((self, kind, fields))
            elif noise.strip():
                self._noise.append(noise.strip())
        self._process.wait()
        events.put((self, "closed", {}))


class AgentLinks:
    """Agents on all hosts. Closing the links ends the agents and their ranks."""

    def __init__(self, hosts: Sequence[Host], wants_gpus: bool, inspect: str | None = None) -> None:
        """Returns once each host has answered or failed to. `inspect` is an experiment for the doctor to check."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        greeting = {"variables": forwarded_variables(), "inspect": inspect}
        self.all = [AgentLink(h, greeting | {"count_gpus": wants_gpus and not h.slots}, self.events) for h in hosts]
        waiting, deadline = set(self.all), time.monotonic() + _SECONDS_TO_ANSWER
        with suppress(queue.Empty):
            while waiting:
                link, kind, event = self.events.get(timeout=max(0, deadline - time.monotonic()))
                link.info = event if kind == "ready" else {}
                waiting.discard(link)
        self.answering = [link for link in self.all if link.info]

    def close(self) -> None:
        for link in self.all:
            link.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_END
        for link in self.all:
            link.await_end(deadline)


def forwarded_variables() -> dict[str, str]:
    """The libraries' variables, overridden by `.deepspeed_env` in the home folder and then in the working folder."""
    variables = {k: v for k, v in os.environ.items() if k.upper().startswith(_PREFIXES) and k not in _HOST_SPECIFIC}
    for path in filter(Path.is_file, (Path.home() / _ENV_FILE, Path(_ENV_FILE))):
        for number, line in enumerate(map(str.strip, read_text(path).split("\n")), start=1):
            if match := re.fullmatch(r"""(?:export +)?(\w+)=(["']?)(.*)\2""", line):
                variables[match[1]] = match[3]
            elif line and not line.startswith("#"):
                raise UserError(f"{path}, line {number} is not a variable.", "Write NAME=value.")
    return variables


def _command(host: Host) -> list[str]:
    agent = [sys.executable, "-m", "pretrain.cluster.agent"]
    if host.is_local:
        return agent
    paths = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
    remote = f"cd {shlex.quote(str(Path.cwd()))} && exec env {shlex.join([*paths, *agent])}"
    return ["/usr/bin/env", *_SSH, "--", host.name, remote]  # through env, a missing ssh is an ordinary failure
