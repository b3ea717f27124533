"""One start of a job's ranks, watched until they have all ended."""

import itertools
import queue
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pretrain.cluster.agent_links import AgentLink, AgentLinks
from pretrain.cluster.rank_logs import RankLogs
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import dump_experiment
from pretrain.distributed.timeouts import hang_seconds, silence_limit
from pretrain.errors import INTERRUPTED, LOST_CONTACT, WATCHDOG_REMEDY, redact
from pretrain.training.stop_requests import StopRequests

# After the first failure, the time for its cause to come in from the other hosts.
_SECONDS_TO_HEAR_OTHERS = 3
_SECONDS_BETWEEN_GREETINGS = 5


@dataclass(frozen=True)
class Layout:
    """The whole job. Another supervisor may start some of its nodes."""

    slots: Sequence[int]
    address: str
    port: int
    first_node: int = 0

    @classmethod
    def of(cls, links: Sequence[AgentLink], address: str | None, port: int | None) -> "Layout":
        answers = [link.ready or {} for link in links]
        remote = [answer for link, answer in zip(links, answers, strict=True) if not link.host.is_local]
        if len(links) == 1 or not remote:
            reachable = "127.0.0.1"
        else:  # the first host's address on the way that ssh took
            reachable = remote[0]["supervisor_address" if links[0].host.is_local else "address"]
        slots = [link.host.slots or answer["gpus"] or 1 for link, answer in zip(links, answers, strict=True)]
        return cls(slots, address or reachable, port or answers[0]["port"])

    def ranks_of(self, node: int) -> range:
        return range(sum(self.slots[:node]), sum(self.slots[: node + 1]))


@dataclass(frozen=True)
class Ending:
    rank: int
    host: str
    status: int | None
    how: str

    @property
    def is_failure(self) -> bool:
        return self.status not in (0, INTERRUPTED)


def say(text: str, is_error: bool = False) -> None:
    with suppress(OSError):
        print(redact(text), file=sys.stderr if is_error else sys.stdout, flush=True)


class Attempt:
    def __init__(self, links: AgentLinks, chosen: Sequence[AgentLink], layout: Layout, logs: RankLogs) -> None:
        self._links, self._layout, self._logs = links, layout, logs
        self._nodes = dict(zip(chosen, itertools.count(layout.first_node)))
        self._running = {rank: link for link, node in self._nodes.items() for rank in layout.ranks_of(node)}
        self._shown_rank = min(self._running)
        self._endings: list[Ending] = []

    def run(self, command: Sequence[str], experiment: Experiment, stop: StopRequests) -> int:
        """The job's exit status."""
        layout = self._layout
        order: dict[str, Any] = {
            "do": "start",
            "command": command,
            "experiment": dump_experiment(experiment),
            "slots": layout.slots,
        }
        order |= {"address": layout.address, "port": layout.port}
        order |= {"silence_limit": silence_limit(hang_seconds(experiment.hang_timeout))}
        for link, node in self._nodes.items():
            link.send(order | {"node": node, "ranks": list(layout.ranks_of(node))})
        has_asked, deadline, next_greeting = False, float("inf"), 0.0
        while self._running and time.monotonic() < deadline and not stop.is_insisting:
            if time.monotonic() > next_greeting:
                next_greeting = time.monotonic() + _SECONDS_BETWEEN_GREETINGS
                for link in self._nodes:
                    link.send({"do": "go on"})
            self._take_event(timeout=0.1)
            if stop.reason and not has_asked:
                has_asked = True
                for link in self._nodes:
                    link.send({"do": "stop"})
            if any(ending.is_failure for ending in self._endings):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_HEAR_OTHERS)
        self._links.close()
        self._running = {}  # those left were ended from here, which is no news
        while self._take_event(timeout=0.1):
            pass
        self._logs.close()
        return INTERRUPTED if stop.is_insisting else self._verdict()

    def _take_event(self, timeout: float) -> bool:
        try:
            link, event = self._links.events.get(timeout=timeout)
        except queue.Empty:
            return False
        self._handle(link, event)
        return True

    def _handle(self, link: AgentLink, event: dict[str, Any]) -> None:
        if event["event"] == "output":
            self._logs.write(event["rank"], event["text"])
            if event["rank"] == self._shown_rank:
                say(event["text"].rstrip("\n"))
        elif event["event"] == "ended":
            self._running.pop(event["rank"], None)
            self._logs.write(event["rank"], f"[rank {event['rank']} on {link.host.name} {event['how']}]\n")
            self._endings.append(Ending(event["rank"], link.host.name, event["status"], event["how"]))
        elif event["event"] == "closed":
            for rank in [rank for rank, its_link in self._running.items() if its_link is link]:
                del self._running[rank]
                self._endings.append(Ending(rank, link.host.name, None, f"was lost with its host: {link.last_words}"))

    def _verdict(self) -> int:
        failures = [ending for ending in self._endings if ending.is_failure]
        gave_up = [ending for ending in failures if WATCHDOG_REMEDY in self._logs.tail(ending.rank)]
        causes = [e for e in failures if e not in gave_up and LOST_CONTACT not in self._logs.tail(e.rank)]
        if gave_up and not causes:
            verdict = [line for line in self._logs.tail(gave_up[0].rank).splitlines() if line.startswith("Error: ")]
            say("\n".join([*verdict[-1:], f"The ranks' logs are in {self._logs.location}."]), is_error=True)
            return 1
        # Ranks that were stopped before they had met find each other gone.
        if not causes and any(ending.status == INTERRUPTED for ending in self._endings):
            return INTERRUPTED
        if not failures:
            return 0
        cause = min(causes or failures, key=lambda ending: (ending.status is not None, ending.rank != self._shown_rank))
        words = self._logs.tail(cause.rank).rpartition("\n")[0] if cause.rank != self._shown_rank else ""
        if cause.status == 2 and not words:
            return cause.status  # its message is on the screen
        lines = [
            f"Error: rank {cause.rank} on {cause.host} {cause.how}.",
            *(f"  {line}" for line in words.splitlines()),
        ]
        say("\n".join([*lines, f"The ranks' logs are in {self._logs.location}."]), is_error=True)
        return cause.status or 1
