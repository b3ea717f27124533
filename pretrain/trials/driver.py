"""Working through many trials: side by side with a worker on each GPU, or one after another in this process."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any

from pretrain.build.job import Job, join_job
from pretrain.config.durations import Duration
from pretrain.config.experiment import Experiment
from pretrain.distributed import Ranks
from pretrain.distributed.placement import Placement
from pretrain.engine.process_state import preserved_process
from pretrain.errors import Diverged, UserError, echo
from pretrain.training.run import run_experiment
from pretrain.training.state import Result
from pretrain.training.stop_requests import StopRequests
from pretrain.trials.trial import Outcome, Trial, Value, Work, attempt
from pretrain.trials.workers import Worker, local_gpus, worker_variables

OnOutcome = Callable[[Trial, Outcome[Any]], None]
Take = Callable[[], Trial | None]
"""Gives the next trial, or None if there is none until another has ended."""


def train_trial(trial: Trial) -> Result | None:
    result = run_experiment(trial.experiment, chooses_best=trial.chooses_best)
    return result if result.finished else None


@contextmanager
def driving(experiments: Sequence[Experiment], workers: int | None, isolates: bool = False) -> Iterator["Driver"]:
    """The experiments say which device is used. The first one's time limit is for all the trials together.

    With 0 `workers`, and under a launcher, the work is done in this process. None gives each GPU a worker. A single
    GPU gets one only if the driver `isolates` trials, since an error of CUDA leaves its process unusable.
    """
    started, first, is_launched = time.monotonic(), experiments[0], Placement.of(os.environ).size > 1
    limit = Duration.parse(first.time_limit or 0, "time_limit", allow_time=True).amount
    if is_launched and workers:
        problem = "--workers starts processes of its own, but a launcher has started ranks, which share each run."
        raise UserError(problem, "Start the command without a launcher, or leave the flag out.")
    gpus = [] if is_launched or all(one.device == "cpu" for one in experiments) else local_gpus()
    if workers is None:
        workers = len(gpus) if len(gpus) > 1 or isolates else 0
    variables = worker_variables(workers, gpus) if workers else []
    with preserved_process():
        with joined(first) as job:
            ranks = job.ranks
        with closing(Driver(ranks, variables, started + limit if limit else None)) as driver:
            yield driver


def joined(experiment: Experiment) -> AbstractContextManager[Job]:
    """For work between the trials. Alone, this process must take no memory on a GPU that a worker will use."""
    device = experiment.device if Placement.of(os.environ).size > 1 else None
    return join_job(device, experiment.hang_timeout, sys.stdout)


class Driver:
    """Under a launcher, every rank makes the same calls."""

    def __init__(self, ranks: Ranks, variables: Sequence[Mapping[str, str]], deadline: float | None) -> None:
        """`variables` has the environment of each worker. `deadline` is a reading of `time.monotonic`."""
        self.ranks, self._variables, self._deadline = ranks, variables, deadline
        self._workers: dict[int, Worker] = {}
        self.is_stopped = False
        """By a signal or the time limit. No further work begins."""

    def each(
        self,
        work: Work[Value],
        trials: Sequence[Trial],
        keeps_going: bool = False,
        on_outcome: OnOutcome = lambda trial, outcome: None,
    ) -> list[Outcome[Value]]:
        """In the trials' order. Unless it `keeps_going`, an error is raised, once the other trials have saved."""
        waiting, ended = iter(trials), dict[int, Outcome[Value]]()

        def note(trial: Trial, outcome: Outcome[Value]) -> None:
            ended[id(trial)] = outcome
            on_outcome(trial, outcome)

        self.as_they_come(work, lambda: next(waiting, None), keeps_going, note)
        outcomes = [ended.get(id(trial), Outcome()) for trial in trials]
        if not keeps_going and (errors := [outcome.error for outcome in outcomes if outcome.error]):
            raise errors[0]
        return outcomes

    def as_they_come(self, work: Work[Any], take: Take, keeps_going: bool, on_outcome: OnOutcome) -> None:
        """For trials that follow from the outcomes of others. It ends when none is at work and `take` gives none."""

        def end(trial: Trial, outcome: Outcome[Any]) -> None:
            self.is_stopped |= any(self.ranks.gather(outcome.is_stopping or bool(outcome.error and not keeps_going)))
            if outcome.error and keeps_going and self.ranks.is_main:
                echo(f"Error in {trial.name}: {outcome.error}", is_error=True)
            on_outcome(trial, outcome)

        if self._variables:
            return self._side_by_side(work, take, end)
        # Ranks can go on together only after a failure that all of them had at the same point.
        survives: type[Exception] = Exception if self.ranks.size == 1 else Diverged
        while not self.is_stopped and (trial := take()):
            end(trial, attempt(work, self._with_time_left(trial), survives if keeps_going else ()))

    def on_main_rank(self, function: Callable[[], Value]) -> Value:
        """Its value or its error, on every rank."""
        with self.ranks.together():
            value: Any = function() if self.ranks.is_main else None
        return self.ranks.broadcast(value)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _side_by_side(self, work: Work[Any], take: Take, end: OnOutcome) -> None:
        busy, may_have_more, stop = dict[int, Trial](), True, StopRequests(deadline=None)
        with stop.listening():
            while busy or (may_have_more and not self.is_stopped):
                self.is_stopped |= bool(stop.reason)
                for slot in range(len(self._variables)):
                    if slot not in busy and may_have_more and not self.is_stopped:
                        if trial := take():
                            busy[slot] = trial
                            self._idle_worker(slot).begin(work, self._with_time_left(trial))
                        may_have_more = bool(trial)
                Worker.wait([self._workers[slot] for slot in busy])
                for slot in list(busy):
                    worker = self._workers[slot]
                    if self.is_stopped:
                        worker.stop(at_once=stop.is_insisting)
                    if outcome := worker.outcome():
                        end(busy.pop(slot), outcome)
                        may_have_more = True
        self.is_stopped |= bool(stop.reason)

    def _idle_worker(self, slot: int) -> Worker:
        if slot in self._workers and not self._workers[slot].is_usable:
            self._workers.pop(slot).close()
        if slot not in self._workers:
            self._workers[slot] = Worker(self._variables[slot])
        return self._workers[slot]

    def _with_time_left(self, trial: Trial) -> Trial:
        if self._deadline is None:
            return trial
        left = self.ranks.broadcast(max(self._deadline - time.monotonic(), 0.001))  # 0 would mean no limit
        return replace(trial, experiment=replace(trial.experiment, time_limit=f"{left:.3f} seconds"))
