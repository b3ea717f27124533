"""Showing the model to a user's callbacks, and logging the metrics that they return."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from pretrain.engine.engine import Engine
from pretrain.errors import RunFailed, UserError
from pretrain.metrics.callback import Callback, measures
from pretrain.metrics.keys import PAIRS_ACCURACY
from pretrain.runs.files import PHASES
from pretrain.training.callbacks.base import EveryRankCallback, Step, Vote
from pretrain.training.plain_model import PlainModel
from pretrain.training.state import Run

_OUR_KEYS = re.compile(
    r"step|phase|time|lr|grad_norm|tokens|epoch|tokens_per_second|loss_scale|skipped_steps|eval_.*|source_\d+_.*"
    f"|{PAIRS_ACCURACY}|similarity_(spearman|pearson)|retrieval_\\w+_at_10?"
)


class Measuring(EveryRankCallback):
    """The model that trains is packed, and ZeRO may have divided it. So callbacks get a plain one with its weights."""

    def __init__(self, run: Run, engine: Engine, callbacks: Sequence[Callback]) -> None:
        self._run, self._engine, self._plain = run, engine, PlainModel(run)
        self._callbacks = list(filter(measures, callbacks))
        self._intervals = run.ranks.broadcast([callback.measure_every for callback in self._callbacks])
        self._due: set[int] = set()
        self._failure: Exception | None = None
        """It is raised only once the run has stopped and saved, so that a mistake in a callback costs no training."""

    def vote(self) -> Vote:
        return Vote.STOP if self._failure else Vote.NOTHING

    def on_step_end(self, step: Step) -> None:
        steps, ranks = step.after.steps, self._run.ranks
        self._due |= {number for number, every in enumerate(self._intervals) if step.is_last or not steps % every}
        if not (self._due and step.is_logged):
            return
        due, self._due = sorted(self._due), set()
        weights = self._engine.state.gather_weights()
        try:
            for callback in (self._callbacks[number] for number in due if ranks.is_main):
                returned = callback.on_measure(self._plain.holding(weights), self._plain.tokenizer, steps)
                taken = {*step.result.scores.metrics(), *step.extra_metrics, *(f"{part}_seconds" for part in PHASES)}
                step.extra_metrics.update(_checked(returned, f"{type(callback).__name__}.on_measure", taken))
        except Exception as error:  # noqa: BLE001  `close` raises it
            self._failure = error
        if ranks.broadcast(self._failure is not None) and not ranks.is_main:
            self._failure = RunFailed("A callback's on_measure failed on the first rank.", "See that rank's error.")

    def close(self) -> None:
        if self._failure:
            raise self._failure


def _checked(returned: Any, method: str, taken: Container[str]) -> dict[str, float]:
    remedy = 'Return numbers by name, as in {"weight_norm": 1.5}, or None.'
    if not isinstance(returned, Mapping | None):
        raise UserError(f"{method} returned a {type(returned).__name__}.", remedy)
    metrics = {}
    for name, value in (returned or {}).items():
        if not isinstance(name, str) or name in taken or _OUR_KEYS.fullmatch(name):
            raise UserError(f"{method} returned {name!r}, which cannot name a metric of its own.", "Rename it.")
        try:
            metrics[name] = float(value.detach() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{method} returned a {type(value).__name__} as {name}.", remedy) from None
    return metrics
