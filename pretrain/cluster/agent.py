"""The agent on each host: it has DeepSpeed's launcher start the ranks, reports on them, and leaves none behind.

It talks to the supervisor in JSON lines on stdin and stdout, so nothing passes through a shell or shows in `ps`.
When stdin closes, as it does when ssh or the supervisor dies, it stops its ranks.
"""

import base64
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pretrain.rank_status import FOLDER_VARIABLE, die_with_parent, first_report

MARK = "pretrain-agent "
"""Sets the agent's lines apart from what a login shell prints."""

_POLL_SECONDS = 0.1
_SECONDS_FOR_ABANDONED_RANKS = 30
# After a network outage, sshd may keep stdin open for hours.
_SECONDS_WITHOUT_SUPERVISOR = 60


def send(event: str, **fields: Any) -> None:
    with suppress(OSError):
        print(MARK + json.dumps([event, fields]), flush=True)


class LocalRanks:
    """This host's ranks. Their launcher leads a new process group, so that killing the group kills nothing else."""

    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._folder, self._silence_limit = folder, job["silence_limit"]
        self._running, self._signalled = set(job["ranks"]), set[int]()
        self._bytes_sent = Counter[Path]()
        self._stopped_for = dict.fromkeys(self._running, 0.0)
        (folder / "experiment.yaml").write_text(job["experiment"], encoding="utf-8")
        # The launcher overwrites CUDA_VISIBLE_DEVICES with a host's entry here. CUDA reads no further than a -1.
        layout: dict[str, list[Any]] = {str(node): list(range(slots)) for node, slots in enumerate(job["slots"])}
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            allowed = [device for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if device]
            layout[str(job["node"])] = (allowed + [-1] * len(job["ranks"]))[: len(job["ranks"])]
        command = [
            *(sys.executable, "-m", "deepspeed.launcher.launch", "--quiet", "--module", "--no_local_rank"),
            f"--world_info={base64.urlsafe_b64encode(json.dumps(layout).encode()).decode()}",
            *(f"--node_rank={job['node']}", f"--master_addr={job['address']}", f"--master_port={job['port']}"),
            *(f"--enable_each_rank_log={folder}", "pretrain", *job["command"], f"--config={folder}/experiment.yaml"),
        ]
        variables = {FOLDER_VARIABLE: str(folder), "PRETRAIN_RANKS_HAVE_LOGS": "1"}
        if job["command"][0] == "doctor":  # it must leave no files, but importing DeepSpeed creates these
            variables |= {f"{tool}_CACHE_DIR": str(folder / tool) for tool in ("TORCHINDUCTOR", "TRITON")}
            variables |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
        with (folder / "launcher.out").open("wb") as output:
            self._launcher = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | variables,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )

    def report(self) -> bool:
        """Send what is new to the supervisor. Returns False once every rank has exited."""
        # The launcher is not reaped here, so that its process group's id cannot be reused.
        launcher_ended = os.waitid(os.P_PID, self._launcher.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        for rank in sorted(self._running):
            state = self._state(rank)
            self._forward(rank, to_the_end=False)
            self._stopped_for[rank] = self._stopped_for[rank] + _POLL_SECONDS if state == "stopped" else 0.0
            if state == "gone":
                reported = first_report(self._folder, rank, "exit") or {}
                how = f"ended with status {reported['status']}" if reported else "was killed, or crashed"
                self._end(rank, how, **reported)
            elif self._stopped_for[rank] > self._silence_limit:
                self._end(rank, f"has been stopped by a signal for {self._silence_limit:g} s")
            elif launcher_ended:
                last_line = (self._folder / "launcher.out").read_text(errors="replace").splitlines()[-1:]
                self._end(rank, f"ended with DeepSpeed's launcher ({''.join(last_line)[-300:] or 'killed'})")
        return bool(self._running)

    def ask_to_stop(self) -> None:
        for rank in self._running - self._signalled:
            if process := self._process(rank):
                self._signalled.add(rank)
                with suppress(psutil.Error):
                    process.terminate()

    def kill(self) -> None:
        for rank in sorted(self._running):
            if self._state(rank) == "stopped":
                self._end(rank, "was stopped by a signal")
        os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()
        for rank in self._running:
            self._forward(rank, to_the_end=True)

    def _process(self, rank: int) -> psutil.Process | None:
        with suppress(psutil.Error, ProcessLookupError):
            if (pid := first_report(self._folder, rank, "pid")) and os.getpgid(pid) == self._launcher.pid:
                return psutil.Process(pid)
        return None

    def _state(self, rank: int) -> str:
        if first_report(self._folder, rank, "pid") is None:
            return "starting"
        with suppress(psutil.Error):
            if (process := self._process(rank)) and process.status() != psutil.STATUS_ZOMBIE:
                return "stopped" if process.status() == psutil.STATUS_STOPPED else "running"
        return "gone"

    def _forward(self, rank: int, to_the_end: bool) -> None:
        for event, pattern in {"output": f"*_rank{rank}.log", "message": f"{rank}.message"}.items():
            for path in self._folder.glob(pattern):
                with path.open("rb") as file:
                    file.seek(self._bytes_sent[path])
                    new = file.read()
                if new := new if to_the_end else new[: new.rfind(b"\n") + 1]:
                    self._bytes_sent[path] += len(new)
                    send(event, rank=rank, text=new.decode(errors="replace"))

    def _end(self, rank: int, how: str, **reported: Any) -> None:
        self._running.remove(rank)
        self._forward(rank, to_the_end=True)
        send("exit", rank=rank, how=how, **reported)


def introduce(greeting: dict[str, Any]) -> None:
    os.environ.update(greeting["variables"])
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    facts, gpus = {}, 0
    if greeting["inspect"]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.gettempdir()  # else the import leaves an empty folder there
        from pretrain.cluster.host_inspection import inspect_host

        facts = inspect_host(greeting["inspect"])
    if greeting["count_gpus"]:
        import torch

        gpus = torch.cuda.device_count()
    supervisor, _, address, _ = (os.environ.get("SSH_CONNECTION") or "- - - -").split()
    send("ready", address=address, supervisor_address=supervisor, port=port, gpus=gpus, facts=facts)


def serve() -> None:
    introduce(json.loads(sys.stdin.readline()))
    if not (line := sys.stdin.readline()) or (job := json.loads(line))["do"] != "start":
        return
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(json.loads(line)["do"])
        requests.put("abandoned")

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: requests.put("stop"))
    with tempfile.TemporaryDirectory(prefix="pretrain-") as folder:
        ranks, is_stopping, deadline, silence = LocalRanks(job, Path(folder)), False, float("inf"), 0.0
        threading.Thread(target=listen, daemon=True).start()
        try:
            while ranks.report() and time.monotonic() < deadline:
                try:
                    request, silence = requests.get(timeout=_POLL_SECONDS), 0.0
                except queue.Empty:
                    silence += _POLL_SECONDS
                    request = "abandoned" if silence > _SECONDS_WITHOUT_SUPERVISOR else "continue"
                is_stopping |= request != "continue"
                allowed = {"kill": 0, "abandoned": _SECONDS_FOR_ABANDONED_RANKS}.get(request, float("inf"))
                deadline = min(deadline, time.monotonic() + allowed)
                if is_stopping:
                    ranks.ask_to_stop()
        finally:
            ranks.kill()


if __name__ == "__main__":
    serve()
    os._exit(0)  # a thread may still be reading stdin
