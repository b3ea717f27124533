"""One attempt at a job: start its ranks, watch them until all have exited, and find the root cause of a failure."""

import itertools
import json
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pretrain.cluster.agent_links import AgentLink, AgentLinks
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import dump_experiment
from pretrain.distributed.timeouts import hang_seconds, silence_limit
from pretrain.errors import INTERRUPTED, UserError, echo
from pretrain.rank_status import LostContact, RankUnresponsive
from pretrain.training.stop_requests import StopRequests

# After the first failure, the root cause may still be on its way from another host.
_SECONDS_TO_HEAR_OTHERS = 3
_SECONDS_BETWEEN_PINGS = 5
_TAIL_LINES = 11


@dataclass(frozen=True)
class JobLayout:
    """The ranks on each node of a job. Another supervisor may start some of the nodes."""

    slots: Sequence[int]
    address: str
    port: int
    first_node: int = 0

    @classmethod
    def of(cls, links: Sequence[AgentLink], address: str | None, port: int | None) -> "JobLayout":
        remote = [link for link in links if not link.host.is_local]
        if len(links) == 1 or not remote:
            reachable = "127.0.0.1"
        else:  # the first host's address on the route that ssh took
            reachable = remote[0].info["supervisor_address" if links[0].host.is_local else "address"]
        slots = [link.host.slots or link.info["gpus"] or 1 for link in links]
        return cls(slots, address or reachable, port or links[0].info["port"])

    def ranks_of(self, node: int) -> range:
        return range(sum(self.slots[:node]), sum(self.slots[: node + 1]))


@dataclass(frozen=True)
class RankExit:
    rank: int
    host: str
    how: str
    status: int | None = None
    """None if the rank died without reporting one."""
    error_type: str = ""
    error: str = ""

    @property
    def blame(self) -> int:
        """The exit with the most blame explains how the job ended."""
        # Ranks that are interrupted before they have connected lose contact too, so an interrupt outranks that.
        by_type = {LostContact.__name__: 1, RankUnresponsive.__name__: 3}
        return 0 if self.status == 0 else 2 if self.status == INTERRUPTED else by_type.get(self.error_type, 4)


class Attempt:
    def __init__(
        self,
        links: AgentLinks,
        layout: JobLayout,
        on_output: Callable[[int, str], None] = lambda rank, text: None,
        on_message: Callable[[Any], None] | None = None,
    ) -> None:
        """The first rank's output is printed, unless the caller follows the ranks' messages instead."""
        self._links, self._layout, self._on_output, self._on_message = links, layout, on_output, on_message
        self._nodes = dict(zip(links.answering, itertools.count(layout.first_node)))
        self._running = {rank: link for link, node in self._nodes.items() for rank in layout.ranks_of(node)}
        self._shown_rank = None if on_message else min(self._running)
        self._tails: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_TAIL_LINES))
        self._exits: list[RankExit] = []

    def run(self, command: Sequence[str], experiment: Experiment, stop: StopRequests) -> tuple[int, str]:
        """The job's exit status, and the cause of a failure unless that has been printed already."""
        job = {"do": "start", "command": command, "experiment": dump_experiment(experiment), **vars(self._layout)}
        job["silence_limit"] = silence_limit(hang_seconds(experiment.hang_timeout))
        for link, node in self._nodes.items():
            link.send(job | {"node": node, "ranks": list(self._layout.ranks_of(node))})
        sent, deadline, next_ping = None, float("inf"), 0.0
        while self._running and time.monotonic() < deadline and not stop.is_insisting:
            request = "stop" if stop.reason else "continue"
            if request != sent or time.monotonic() > next_ping:
                sent, next_ping = request, time.monotonic() + _SECONDS_BETWEEN_PINGS
                for link in self._nodes:
                    link.send({"do": request})
            self._handle_event()
            if any(end.status not in (0, INTERRUPTED) for end in self._exits):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_HEAR_OTHERS)
        self._links.close()
        self._running = {}  # we killed the remaining ranks, so their loss is no failure
        while self._handle_event():
            pass
        return (INTERRUPTED, "") if stop.is_insisting else self._root_cause()

    def _handle_event(self) -> bool:
        try:
            link, kind, event = self._links.events.get(timeout=0.1)
        except queue.Empty:
            return False
        if kind == "output":
            self._tails[event["rank"]].extend(event["text"].splitlines())
            self._on_output(event["rank"], event["text"])
            if event["rank"] == self._shown_rank:
                echo(event["text"].rstrip("\n"))
        elif kind == "message" and self._on_message:
            for line in event["text"].split("\n")[:-1]:
                self._on_message(json.loads(line))
        elif kind == "exit":
            self._running.pop(event["rank"], None)
            self._on_output(event["rank"], f"[rank {event['rank']} on {link.host.name} {event['how']}]\n")
            self._exits.append(RankExit(host=link.host.name, **event))
        elif kind == "closed":
            for rank in [rank for rank, its_link in self._running.items() if its_link is link]:
                del self._running[rank]
                self._exits.append(RankExit(rank, link.host.name, f"was lost with its host: {link.last_output}"))
        return True

    def _root_cause(self) -> tuple[int, str]:
        cause = max(self._exits, key=lambda end: (end.blame, end.status is None, end.rank == self._shown_rank))
        status, is_shown = 1 if cause.status is None else cause.status, cause.rank == self._shown_rank
        if cause.error_type == RankUnresponsive.__name__:
            return status, cause.error
        if status in (0, INTERRUPTED) or (status == UserError.exit_status and is_shown):
            return status, ""
        details = [] if is_shown else cause.error.splitlines() or self._tails[cause.rank]
        return status, "\n  ".join([f"rank {cause.rank} on {cause.host} {cause.how}.", *details])
