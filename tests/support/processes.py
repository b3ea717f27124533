"""Real processes: under the deepspeed launcher, or forked from a server that has done the slow imports."""

import json
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

from tests.support.worker import train_all
from tests.support.workspace import ROOT

BIN = Path(sys.executable).parent
PATIENCE = 900

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(command, **options):
    """Output and errors come back together. Whatever the command started ends with it."""
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    with subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **options) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired as error:
            os.killpg(process.pid, signal.SIGKILL)
            error.add_note((error.output or b"")[-6000:].decode(errors="replace"))
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def deepspeed(folder, ranks, *arguments):
    hostfile = folder / "hosts"
    hostfile.write_text(f"localhost slots={ranks}\n")
    address = ["--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return run([BIN / "deepspeed", "--hostfile", hostfile, *address, *arguments])


def train_on_two_ranks(folder, jobs):
    job = Job(folder, ["--help"], ranks=2, prepare=partial(train_all, jobs))
    assert job.statuses() == [0, 0], job.output[-6000:]


def train_under_deepspeed(folder, jobs):
    """The same under the launcher, where four processes do the slow imports first."""
    listing = folder / "jobs.json"
    listing.write_text(json.dumps(jobs))
    done = deepspeed(folder, 2, "--module", "tests.support.worker", listing)
    assert done.returncode == 0, done.stdout[-6000:]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.0005)


def _be_the_command(arguments, environment, log, limits, prepare):
    from pretrain.main import run

    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for limit, value in limits.items():
        resource.setrlimit(limit, (value, value))
    if prepare:
        prepare()
    sys.argv = ["pretrain", *arguments]
    run()


class Job:
    """The command line, running on some ranks."""

    def __init__(self, folder, arguments, ranks=1, limits=None, variables=None, absent=(), prepare=None):
        """`arguments` and `variables` may be functions of the rank. `prepare` runs first in each process."""
        self._log = folder / f"{uuid.uuid4().hex}.log"
        self._log.touch()
        launcher = {"WORLD_SIZE": ranks, "LOCAL_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.processes = []
        for rank in set(range(ranks)) - set(absent):
            own = launcher | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            own |= variables(rank) if callable(variables) else variables or {}
            command = arguments(rank) if callable(arguments) else arguments
            details = command, {name: str(value) for name, value in own.items()}, self._log, limits or {}, prepare
            self.processes.append(_forks.Process(target=_be_the_command, args=details, daemon=True))
            self.processes[-1].start()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def wait_for(self, condition):
        wait_until(lambda: condition() or not self.is_running)

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.statuses()

    def statuses(self):
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]


def steps_logged(output):
    path = output / "metrics.jsonl"
    return path.read_bytes().count(b'"grad_norm"') if path.exists() else 0
