"""Checks that all ranks run together, and their supervisor.

After an exception, the other ranks may be inside a collective and a GPU may be unusable. So a check that crashes ends
the ranks, and the supervisor starts new ones for the checks that are left.
"""

import io
import json
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.cluster.agent_links import AgentLink, AgentLinks
from pretrain.cluster.attempt import Attempt, Layout
from pretrain.cluster.rank_logs import RankLogs
from pretrain.config.experiment import DataConfig, Experiment
from pretrain.distributed import Ranks
from pretrain.distributed.watchdog import watched
from pretrain.doctor.report import Outcome, Report
from pretrain.errors import PretrainError, RunFailed, brief
from pretrain.training.stop_requests import StopRequests

_MARK = "pretrain-check "
_BETWEEN_CHECKS = {
    "check": "ranks",
    "remedy": "Every host must be able to import torch and deepspeed, and to reach the others on any TCP port.",
}


@dataclass(frozen=True)
class JointCheck:
    name: str
    run: Callable[[], Outcome]
    """Every rank calls it, and the main rank's outcome counts."""
    remedy: str
    """For when it crashes or hangs."""
    needs: Sequence[str] = ()
    """Earlier checks. If one of them failed, this one would only fail in the same way, and slowly."""
    seconds: float = 60
    """The job is ended if it takes longer."""


def run_checks(checks: Iterable[JointCheck], ranks: Ranks, done: Mapping[str, bool]) -> None:
    """On every rank. `done` has the checks of earlier starts, and whether each passed."""
    passed = dict(done)
    for check in (check for check in checks if check.name not in done):
        _tell(check=check.name, remedy=check.remedy)
        with _without_traceback(), watched(ranks, check.seconds, lambda _: None):
            ranks.heartbeat.is_watched = True
            if failed := [name for name in check.needs if not passed.get(name, True)]:
                outcome = f"not run, since the check `{failed[0]}` failed", "Fix that first."
            else:
                with redirect_stdout(io.StringIO()):
                    outcome = check.run()
            finding, remedy = ranks.gather(outcome)[0]
            if ranks.is_main:
                _tell(check=check.name, finding=finding, remedy=remedy)
            ranks.gather(None)  # no rank may crash in the next check before this one is told
        passed[check.name] = not remedy


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except PretrainError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "/".join(Path(frame.filename).parts[-2:])
        raise RunFailed(f"{type(error).__name__} at {place}:{frame.lineno}: {brief(error)}") from error


def _tell(**fields: str) -> None:
    # One write, so that no library's output lands inside the line.
    sys.stdout.write(f"{_MARK}{json.dumps(fields)}\n")
    sys.stdout.flush()


def supervise(
    command: Sequence[str],
    experiment: Experiment,
    links: AgentLinks,
    address: str | None,
    port: int | None,
    report: Report,
) -> None:
    """Have the hosts run `command`, which calls `run_checks`, until each check has an outcome."""
    layout = Layout.of(links.all, address, port)
    hosts = [replace(link.host, slots=slots) for link, slots in zip(links.all, layout.slots, strict=True)]
    done: dict[str, bool] = {}
    with tempfile.TemporaryDirectory(prefix="pretrain-") as folder:
        while True:
            done_before = len(done)
            with closing(links):
                if absent := next((link for link in links.all if not link.ready), None):
                    return report.add(absent.host.name, "reachable", absent.last_words, absent.remedy)
                logs = RankLogs(Experiment(data=DataConfig(cache=folder)))
                attempt = _Examination(links, Layout.of(links.all, address, port), logs, report, done)
                with redirect_stderr(io.StringIO()) as verdict:
                    status = attempt.run([*command, f"--done={json.dumps(done)}"], experiment, StopRequests(None))
            if not status:
                return None
            check = attempt.unfinished or _BETWEEN_CHECKS
            cause = [line for line in verdict.getvalue().splitlines() if line.strip() and folder not in line]
            finding = "\n".join(cause).removeprefix("Error: ") or "the ranks were stopped by a signal"
            report.add(None, check["check"], finding, check["remedy"])
            if attempt.unfinished:
                done[check["check"]] = False
            if len(done) == done_before:  # they did not even start
                return None
            links = AgentLinks(hosts, wants_gpus=False)


class _Examination(Attempt):
    """Takes the checks out of the ranks' output, and shows none of the rest."""

    def __init__(
        self, links: AgentLinks, layout: Layout, logs: RankLogs, report: Report, done: dict[str, bool]
    ) -> None:
        super().__init__(links, links.all, layout, logs)
        self._shown_rank = -1
        self._report, self._done = report, done
        self._begun: dict[str, dict[str, str]] = {}

    @property
    def unfinished(self) -> dict[str, str] | None:
        return next((check for name, check in self._begun.items() if name not in self._done), None)

    def _handle(self, link: AgentLink, event: dict[str, Any]) -> None:
        if event["event"] == "output":
            lines = [line.partition(_MARK) for line in event["text"].split("\n")]
            for told in (json.loads(message) for _, _, message in lines if message.endswith("}")):
                if "finding" in told:
                    self._done[told["check"]] = not told["remedy"]
                    self._report.add(None, **told)
                else:
                    self._begun[told["check"]] = told
            event = event | {"text": "".join(f"{other}\n" for other, _, _ in lines if other)}
        super()._handle(link, event)
