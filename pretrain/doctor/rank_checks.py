"""Running a list of checks on all ranks, which report their progress to the supervisor."""

import io
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from pretrain.distributed import Ranks
from pretrain.distributed.watchdog import watched
from pretrain.doctor.results import Outcome
from pretrain.errors import PretrainError, RunFailed, brief
from pretrain.rank_status import report


@dataclass(frozen=True)
class RankCheck:
    name: str
    run: Callable[[], Outcome | None]
    """Every rank calls it, and it fails if it fails on any rank. A rank with nothing to compare returns None."""
    remedy: str
    """For when it crashes or hangs."""
    needs: Sequence[str] = ()
    """Earlier checks. If one of them failed, this one would only fail in the same way, and slowly."""
    timeout: float = 60


def run_checks(checks: Iterable[RankCheck], ranks: Ranks, done: Mapping[str, bool]) -> None:
    """`done` has the checks of earlier attempts, and whether each passed."""
    passed = dict(done)
    for check in (check for check in checks if check.name not in done):
        report("message", {"check": check.name, "remedy": check.remedy})
        try:
            with watched(ranks, check.timeout, lambda _: None):
                ranks.heartbeat.is_watched = True
                if failed := [name for name in check.needs if not passed.get(name, True)]:
                    finding, remedy = f"not run, since the check `{failed[0]}` failed", "Fix that first."
                else:
                    with redirect_stdout(io.StringIO()):  # a training log would bury the cause of a crash
                        finding, remedy = _worst(check.run(), ranks)
                if ranks.is_main:
                    report("message", {"check": check.name, "finding": finding, "remedy": remedy})
                ranks.gather(None)  # no rank may crash in the next check before this result is reported
        except PretrainError:
            raise
        except Exception as error:  # one line, since a traceback would bury the other results
            frame = traceback.extract_tb(error.__traceback__)[-1]
            file = "/".join(Path(frame.filename).parts[-2:])
            raise RunFailed(f"{type(error).__name__} at {file}:{frame.lineno}: {brief(error)}") from error
        passed[check.name] = not remedy


def _worst(local: Outcome | None, ranks: Ranks) -> Outcome:
    outcomes = {rank: outcome for rank, outcome in enumerate(ranks.gather(local)) if outcome}
    failed = [rank for rank, (_, remedy) in outcomes.items() if remedy]
    finding, remedy = outcomes[min(failed, default=0)]
    return f"{finding} ({ranks.name(failed)})" if 0 < len(failed) < len(outcomes) else finding, remedy
