"""Scoring held-out sets. Every rank takes a share, and gets the figures of the whole."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pretrain.build.batches import BatchSplitter, building_together, evaluation_batches
from pretrain.engine.engine import Engine, Scores
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.objectives.examples import Examples
from pretrain.objectives.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    examples: list[Example] = field(default_factory=list)
    guesses: list[np.ndarray] = field(default_factory=list)
    """For a task: those for each example's labels."""

    @classmethod
    def pooled(cls, parts: Sequence["Outcome"]) -> "Outcome":
        totals = np.sum([[part.scores.loss_sums, part.scores.correct, part.scores.counts] for part in parts], axis=0)
        return cls(
            Scores(parts[0].scores.terms, parts[0].scores.weights, *totals.tolist()),
            [example for part in parts for example in part.examples],
            [guesses for part in parts for guesses in part.guesses],
        )


class Evaluator:
    def __init__(self, engine: Engine, model: PackedModel, splitter: BatchSplitter) -> None:
        self.model, self.ranks, self._engine, self._division = model, splitter.ranks, engine, splitter
        objective = splitter.objective
        self.task = objective if isinstance(objective, Task) and len(objective.terms) == 1 else None
        """The objective, if its guesses are judged as well as its loss."""

    def line(self, sets: Mapping[str, Examples]) -> dict[str, float]:
        """For metrics.jsonl: `eval_loss` and so on over all the labels, and `eval_NAME_loss` for a named set's."""
        outcomes = {name: self.outcome(examples) for name, examples in sets.items()}
        for name in [name for name, outcome in outcomes.items() if not any(outcome.scores.counts)]:
            log.warning("The held-out text%s has nothing to predict", f" {name}" * bool(name))
            del outcomes[name]
        prefixed = {"eval_": Outcome.pooled(list(outcomes.values()))} if outcomes else {}
        prefixed |= {f"eval_{name}_": outcome for name, outcome in outcomes.items() if name}
        return {prefix + key: value for prefix, one in prefixed.items() for key, value in self.figures(one).items()}

    def figures(self, outcome: Outcome) -> dict[str, float]:
        if not self.task:
            return outcome.scores.metrics()
        return {"loss": outcome.scores.loss} | self.task.figures(outcome.examples, np.concatenate(outcome.guesses))

    def outcome(self, examples: Examples) -> Outcome:
        if self.task:
            return self._judge(self.task, examples)
        return Outcome(self._engine.evaluate(batch for _, batch in evaluation_batches(examples, self._division)))

    def for_each(self, examples: Examples, function: Callable[[PackedBatch], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """What a function of the model gives for each sequence of a batch, in the examples' order."""
        own: list[tuple[int, np.ndarray]] = []
        for numbers, batch in evaluation_batches(examples, self._division):
            own += zip(numbers, self._engine.apply(function, batch), strict=bool(numbers))  # a filler has no number
        everyone = dict(itertools.chain(*self.ranks.gather(own)))
        return [everyone[number] for number in range(len(examples))]

    def _judge(self, task: Task, examples: Examples) -> Outcome:
        (term,), losses = task.terms, []

        def guess(batch: PackedBatch) -> list[np.ndarray]:
            logits, (positions, labels) = task.predict(self.model, batch)[term], batch.targets[term]
            assert isinstance(logits, torch.Tensor)
            losses.append(task.summed_loss(term, logits, labels).item())
            edges = positions.cpu().numpy().searchsorted(np.cumsum(batch.boundaries.lengths[:-1]))
            return np.split(task.guesses(logits).cpu().numpy(), edges)

        guesses = self.for_each(examples, guess)
        scores = Scores(task.terms, task.weights, self.ranks.sum([sum(losses)]), [0], [sum(map(len, guesses))])
        with building_together(self.ranks):
            return Outcome(scores, [examples.build(index, 0) for index in range(len(examples))], guesses)
