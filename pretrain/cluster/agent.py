"""What runs on each host: it has DeepSpeed's launcher start the ranks, reports on them, and leaves none behind.

It reads JSON lines from its input and writes them to its output, so nothing passes through a shell or shows in `ps`.
When its input ends, as it does when ssh or the supervisor dies, it stops its ranks.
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
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pretrain.cluster.rank_status import FOLDER_VARIABLE, die_with_parent, read_note

MARK = "pretrain-agent "
"""Sets the agent's lines apart from what a login shell prints."""

_POLL_SECONDS = 0.1
_SECONDS_FOR_ABANDONED_RANKS = 30
# After a cut in the network, sshd may keep the input open for hours.
_SECONDS_WITHOUT_SUPERVISOR = 60


def send(event: str, **fields: Any) -> None:
    with suppress(OSError):
        print(MARK + json.dumps({"event": event, **fields}), flush=True)


class Ranks:
    """The launcher leads a process group of its own, so that ending the group ends nothing else."""

    def __init__(self, order: dict[str, Any], folder: Path) -> None:
        self._folder, self._silence_limit = folder, order["silence_limit"]
        self._running, self._signalled = set(order["ranks"]), set[int]()
        self._read_up_to = dict.fromkeys(self._running, 0)
        self._stopped_for = dict.fromkeys(self._running, 0.0)
        (folder / "experiment.yaml").write_text(order["experiment"], encoding="utf-8")
        # The launcher overwrites CUDA_VISIBLE_DEVICES with a host's entry here. CUDA reads no further than a -1.
        layout: dict[str, list[Any]] = {str(node): list(range(slots)) for node, slots in enumerate(order["slots"])}
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            allowed = [device for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if device]
            layout[str(order["node"])] = (allowed + [-1] * len(order["ranks"]))[: len(order["ranks"])]
        command = [
            *(sys.executable, "-m", "deepspeed.launcher.launch", "--quiet", "--module", "--no_local_rank"),
            f"--world_info={base64.urlsafe_b64encode(json.dumps(layout).encode()).decode()}",
            *(f"--node_rank={order['node']}", f"--master_addr={order['address']}", f"--master_port={order['port']}"),
            *(f"--enable_each_rank_log={folder}", "pretrain", *order["command"], f"--config={folder}/experiment.yaml"),
        ]
        variables = {FOLDER_VARIABLE: str(folder), "PRETRAIN_RANKS_HAVE_LOGS": "1"}
        if order["command"][0] == "doctor":  # it leaves nothing behind, but importing DeepSpeed makes these files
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
        """Send what is new. False once every rank has ended."""
        # Asked without collecting it, so that its group's number cannot pass to another process.
        launcher_ended = os.waitid(os.P_PID, self._launcher.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        for rank in sorted(self._running):
            state = self._state(rank)
            self._send_output(rank, to_the_end=state == "gone")
            self._stopped_for[rank] = self._stopped_for[rank] + _POLL_SECONDS if state == "stopped" else 0.0
            if state == "gone":
                self._end(rank, read_note(self._folder, "status", rank), "was killed, or crashed")
            elif self._stopped_for[rank] > self._silence_limit:
                self._end(rank, None, f"has been stopped by a signal for {self._silence_limit:g} s")
            elif launcher_ended:
                said = (self._folder / "launcher.out").read_text(errors="replace").splitlines()[-1:]
                self._end(rank, None, f"ended with DeepSpeed's launcher ({''.join(said)[-300:] or 'killed'})")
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
                self._end(rank, None, "was stopped by a signal")
        os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()
        for rank in self._running:
            self._send_output(rank, to_the_end=True)

    def _process(self, rank: int) -> psutil.Process | None:
        with suppress(psutil.Error, ProcessLookupError):
            if (pid := read_note(self._folder, "pid", rank)) and os.getpgid(pid) == self._launcher.pid:
                return psutil.Process(pid)
        return None

    def _state(self, rank: int) -> str:
        if read_note(self._folder, "pid", rank) is None:
            return "starting"
        with suppress(psutil.Error):
            if (process := self._process(rank)) and process.status() != psutil.STATUS_ZOMBIE:
                return "stopped" if process.status() == psutil.STATUS_STOPPED else "running"
        return "gone"

    def _send_output(self, rank: int, to_the_end: bool) -> None:
        for path in self._folder.glob(f"*_rank{rank}.log"):
            with path.open("rb") as file:
                file.seek(self._read_up_to[rank])
                new = file.read()
            if new := new if to_the_end else new[: new.rfind(b"\n") + 1]:
                self._read_up_to[rank] += len(new)
                send("output", rank=rank, text=new.decode(errors="replace"))

    def _end(self, rank: int, status: int | None, otherwise: str) -> None:
        self._running.remove(rank)
        self._send_output(rank, to_the_end=True)
        send("ended", rank=rank, status=status, how=otherwise if status is None else f"ended with status {status}")


def introduce(greeting: dict[str, Any]) -> None:
    os.environ.update(greeting["variables"])
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    facts = {}
    if greeting["inspect"]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.gettempdir()  # else the import leaves an empty folder there
        from pretrain.cluster.host_inspection import inspect_host

        facts = inspect_host(greeting["inspect"])
    gpus = 0
    if greeting["count_gpus"]:
        import torch

        gpus = torch.cuda.device_count()
    supervisor, _, own, _ = (os.environ.get("SSH_CONNECTION") or "- - - -").split()
    send("ready", address=own, supervisor_address=supervisor, port=port, gpus=gpus, facts=facts)


def serve() -> None:
    introduce(json.loads(sys.stdin.readline()))
    if not (line := sys.stdin.readline()) or (order := json.loads(line))["do"] != "start":
        return
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            orders.put(json.loads(line)["do"])
        orders.put("abandoned")

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: orders.put("stop"))
    with tempfile.TemporaryDirectory(prefix="pretrain-") as folder:
        ranks, is_stopping, deadline, silence = Ranks(order, Path(folder)), False, float("inf"), 0.0
        threading.Thread(target=listen, daemon=True).start()
        try:
            while ranks.report() and time.monotonic() < deadline:
                try:
                    wish, silence = orders.get(timeout=_POLL_SECONDS), 0.0
                except queue.Empty:
                    silence += _POLL_SECONDS
                    wish = "abandoned" if silence > _SECONDS_WITHOUT_SUPERVISOR else "go on"
                is_stopping |= wish != "go on"
                allowed = {"kill": 0, "abandoned": _SECONDS_FOR_ABANDONED_RANKS}.get(wish, float("inf"))
                deadline = min(deadline, time.monotonic() + allowed)
                if is_stopping:
                    ranks.ask_to_stop()
        finally:
            ranks.kill()


if __name__ == "__main__":
    serve()
    os._exit(0)  # a thread may still be reading the input
