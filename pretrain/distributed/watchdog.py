"""Ending a job in which a rank is gone or hangs, and naming that rank. A collective would wait for it forever.

Each rank posts a heartbeat in the job's store, and watches that of the next rank. Whoever finds a fault posts it, and
every rank then prints it and exits.
"""

import faulthandler
import itertools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from pretrain.distributed.ranks import Ranks
from pretrain.distributed.timeouts import silence_limit
from pretrain.errors import brief
from pretrain.rank_status import LostContact, RankUnresponsive, report_exit

_BEAT_SECONDS = 1.0
_VERDICT = "verdict"
# gloo and NCCL report a lost peer as a plain RuntimeError.
_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")

_watches = itertools.count()


def is_launched(ranks: Ranks) -> bool:
    """A single process without a launcher may be a notebook, or be paused in a debugger, so it has no time limit."""
    return ranks.size > 1 or "WORLD_SIZE" in os.environ


@contextmanager
def watched(ranks: Ranks, hang_timeout: float, note: Callable[[str], None]) -> Iterator[None]:
    """`note` gets the error message before the exit. A rank can count as hung only while its heartbeat `is_watched`."""
    watchdog = _Watchdog(ranks, hang_timeout, note) if is_launched(ranks) else None
    try:
        yield
    except RuntimeError as error:
        if not watchdog or not _GONE.search(str(error)):
            raise
        watchdog.give_way()
        reason = brief(error).rpartition("] ")[2].partition(". ")[0]
        raise LostContact(
            f"Lost contact with another rank, says {ranks.name([ranks.rank])}: {reason}.",
            "The rank that ended first knows the cause. The same command resumes from the last checkpoint.",
        ) from error
    finally:
        if watchdog:
            watchdog.stop()


class _Watchdog:
    def __init__(self, ranks: Ranks, hang_timeout: float, note: Callable[[str], None]) -> None:
        self._ranks, self._hang_timeout, self._note = ranks, hang_timeout, note
        self._silence = silence_limit(hang_timeout)
        # A connection of its own, since one that is waiting serves no other thread.
        connection = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._store = dist.PrefixStore(f"watch/{next(_watches)}", connection)
        self._store.set(str(ranks.rank), json.dumps([0, 0, 0]))
        ranks.gather(None)
        self._stopped = threading.Event()
        self._ending = threading.Lock()
        self._unanswered = 0
        # Two threads, since a call to a store whose host has frozen never returns.
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._time_the_store)]
        for thread in self._threads:
            thread.start()

    def give_way(self) -> None:
        """If the other rank exited because of a verdict, let that be printed first."""
        time.sleep(1.5 * _BEAT_SECONDS)
        with self._ending:
            pass

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(_BEAT_SECONDS)

    def _beats(self) -> Iterator[int]:
        """Time is counted in these, so that a job that is suspended as a whole does not find itself silent."""
        return itertools.takewhile(lambda _: not self._stopped.wait(_BEAT_SECONDS), itertools.count(1))

    def _beat(self) -> None:
        ranks, heartbeat, store = self._ranks, self._ranks.heartbeat, self._store
        neighbour = (ranks.rank + 1) % ranks.size
        last_work, worked_at, last_heard, heard_at = None, 0, None, 0
        with suppress(RuntimeError):  # the store is gone, which the other thread reports
            for beat in self._beats():
                if (work := (heartbeat.position, heartbeat.work)) != last_work or not heartbeat.is_watched:
                    last_work, worked_at = work, beat
                idle = (beat - worked_at) * _BEAT_SECONDS
                store.set(str(ranks.rank), json.dumps([beat, heartbeat.position, idle]))
                if (heard := store.get(str(neighbour))) != last_heard:
                    last_heard, heard_at = heard, beat
                if (beat - heard_at) * _BEAT_SECONDS > self._silence:
                    store.compare_set(_VERDICT, "", json.dumps([self._silent(neighbour), False]))
                elif idle > self._hang_timeout and (stuck := self._find_stuck()):
                    store.compare_set(_VERDICT, "", json.dumps([stuck, True]))
                self._unanswered = 0
                if store.check([_VERDICT]):
                    self._end(*json.loads(store.get(_VERDICT)))

    def _time_the_store(self) -> None:
        for _ in self._beats():
            self._unanswered += 1
            if self._unanswered * _BEAT_SECONDS > self._silence:
                self._end(self._silent(0))

    def _silent(self, rank: int) -> str:
        return f"No answer from {self._ranks.name([rank])} for {self._silence:g} s: it is dead, stopped or cut off."

    def _find_stuck(self) -> str | None:
        beats = [json.loads(beat) for beat in self._store.multi_get([str(rank) for rank in range(self._ranks.size)])]
        _, positions, idle_times = zip(*beats, strict=True)
        if min(idle_times) <= self._hang_timeout:
            return None
        behind = [rank for rank, position in enumerate(positions) if position == min(positions)]
        who = "all ranks hang at one point" if len(behind) == len(beats) > 1 else f"{self._ranks.name(behind)} hangs"
        return f"No progress for {self._hang_timeout:g} s: {who}."

    def _end(self, verdict: str, is_stuck: bool = False) -> None:
        self._ending.acquire()  # never released: one message is enough
        error = RankUnresponsive(verdict, "Run the command again to resume. hang_timeout sets the limit.")
        message = f"Error: {error}"
        with suppress(OSError, ValueError):
            report_exit(error.exit_status, error)
            if is_stuck:
                faulthandler.dump_traceback(sys.stderr)  # where it hangs
            self._note(message)
            print(message, file=sys.stderr, flush=True)
        time.sleep(2 * _BEAT_SECONDS)  # rank 0 holds the store, from which the others have yet to read this
        os._exit(error.exit_status)
