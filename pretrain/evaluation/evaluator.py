"""Scoring validation sets. Every rank takes a part, and gets the metrics of the whole."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch

from pretrain.build.batches import building_together, evaluation_batches
from pretrain.build.splitting import BatchSplitter
from pretrain.build.validation import MixedValidation
from pretrain.distributed import ALONE
from pretrain.engine.engine import Engine, Scores
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.optimized.filler import with_filler_labels
from pretrain.models.packed import PackedModel
from pretrain.objectives.cross_entropy import cross_entropies
from pretrain.objectives.examples import Examples
from pretrain.objectives.task import Task

Row = TypeVar("Row")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalOutput:
    scores: Scores
    examples: list[Example] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)
    """For a task: the predictions for each example's labels."""
    source_losses: dict[int, float] = field(default_factory=dict)
    """For a mixture, by the number of each source that has labels."""

    @classmethod
    def pooled(cls, parts: Sequence["EvalOutput"]) -> "EvalOutput":
        totals = np.sum([[part.scores.loss_sums, part.scores.correct, part.scores.counts] for part in parts], axis=0)
        return cls(
            Scores(parts[0].scores.terms, parts[0].scores.weights, *totals.tolist()),
            [example for part in parts for example in part.examples],
            [predictions for part in parts for predictions in part.predictions],
            {number: loss for part in parts for number, loss in part.source_losses.items()},
        )


class Evaluator:
    def __init__(self, engine: Engine, model: PackedModel, splitter: BatchSplitter) -> None:
        self.model, self.ranks, self.engine, self.splitter = model, splitter.ranks, engine, splitter
        self.objective = objective = splitter.objective
        self.task = objective if isinstance(objective, Task) and len(objective.terms) == 1 else None
        """The objective, if it has metrics of its predictions beside the loss."""

    def metrics_of_sets(self, sets: Mapping[str, Examples]) -> dict[str, float]:
        """For metrics.jsonl: `eval_loss` and so on over all the labels, and `eval_NAME_loss` for a named set's."""
        outputs = {name: self.run(examples) for name, examples in sets.items()}
        for name in [name for name, output in outputs.items() if not any(output.scores.counts)]:
            log.warning("The validation text%s has nothing to predict", f" {name}" * bool(name))
            del outputs[name]
        prefixed = {"eval_": EvalOutput.pooled(list(outputs.values()))} if outputs else {}
        prefixed |= {f"eval_{name}_": output for name, output in outputs.items() if name}
        return {prefix + key: value for prefix, one in prefixed.items() for key, value in self.metrics(one).items()}

    def metrics(self, output: EvalOutput) -> dict[str, float]:
        by_source = {f"source_{number}_loss": loss for number, loss in output.source_losses.items()}
        if not self.task:
            return output.scores.metrics() | by_source
        of_task = self.task.metrics(output.examples, np.concatenate(output.predictions))
        return {"loss": output.scores.loss} | of_task | by_source

    def run(self, examples: Examples) -> EvalOutput:
        if isinstance(examples, MixedValidation):  # the whole is the sum of its sources, so each is scored once
            parts = {number: self.run(part) for number, part in examples.by_source.items()}
            losses = {number: part.scores.loss for number, part in parts.items() if any(part.scores.counts)}
            return replace(EvalOutput.pooled(list(parts.values())), source_losses=losses)
        if self.task:
            return self._predict(self.task, examples)
        return EvalOutput(self.engine.evaluate(batch for _, batch in evaluation_batches(examples, self.splitter)))

    def for_each(self, examples: Examples, function: Callable[[PackedBatch], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """What a function of the model gives for each sequence of a batch, in the examples' order."""
        own: list[tuple[int, np.ndarray]] = []
        for indices, batch in evaluation_batches(examples, self.splitter):
            own += zip(indices, self.engine.apply(function, batch), strict=bool(indices))  # a filler has no index
        everyone = dict(itertools.chain(*self.ranks.gather(own)))
        return [everyone[index] for index in range(len(examples))]

    def for_own(self, examples: Sequence[Example], function: Callable[[PackedBatch], Sequence[Row]]) -> list[Row]:
        """The same for examples that only this rank has. All ranks call it, since ZeRO-3 communicates in each pass."""
        objective, splitter = self.objective, replace(self.splitter, ranks=ALONE, accumulation=None)
        divided = splitter.divide(np.array([example.length for example in examples])) if examples else []
        groups = [group.tolist() for group in divided if len(group)]
        groups += [[]] * (max(self.ranks.gather(len(groups))) - len(groups))
        outputs: dict[int, Row] = {}
        for group in groups:
            batch = PackedBatch.of([examples[index] for index in group] or [objective.filler()], objective.terms)
            outputs.update(zip(group, self.engine.apply(function, batch), strict=bool(group)))
        return [outputs[index] for index in range(len(examples))]

    def losses(self, examples: Examples) -> np.ndarray:
        """For each example, the cross-entropy of the first term's labels, summed in double precision."""
        totals = np.zeros(len(examples))
        for indices, batch in evaluation_batches(examples, self.splitter):
            of_labels = self.engine.apply(self._label_losses, batch).cpu().numpy()
            positions = batch.targets[self.objective.terms[0]].positions.numpy()
            owners = batch.boundaries.offsets.numpy().searchsorted(positions, "right") - 1
            totals[indices] = np.bincount(owners, of_labels[: len(owners)], len(indices))
        return self.ranks.sum_in_place(totals)

    def _label_losses(self, batch: PackedBatch) -> torch.Tensor:
        term = self.objective.terms[0]
        if "filler" in self.model.optimizations and self.objective.filled_term:
            batch = with_filler_labels(batch, term)
        logits = self.objective.head.predict(self.model, batch)[term]
        assert isinstance(logits, torch.Tensor)
        return cross_entropies(logits, batch.targets[term].labels)

    def _predict(self, task: Task, examples: Examples) -> EvalOutput:
        (term,), losses = task.terms, []

        def predict(batch: PackedBatch) -> list[np.ndarray]:
            logits, (positions, labels) = task.head.predict(self.model, batch)[term], batch.targets[term]
            assert isinstance(logits, torch.Tensor)
            losses.append(task.summed_loss(term, logits, labels).item())
            edges = positions.cpu().numpy().searchsorted(np.cumsum(batch.boundaries.lengths[:-1]))
            return np.split(task.predictions(logits).cpu().numpy(), edges)

        predictions = self.for_each(examples, predict)
        scores = Scores(task.terms, task.weights, self.ranks.sum([sum(losses)]), [0], [sum(map(len, predictions))])
        with building_together(self.ranks):
            return EvalOutput(scores, list(examples.every()), predictions)
