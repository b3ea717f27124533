"""Evaluating at the start, at each `eval_every` and at the end, and ranking the steps by their scores."""

import logging
import math
import zlib
from collections.abc import Mapping

import numpy as np

from pretrain.build.batches import building_together
from pretrain.evaluation.embeddings import Embedder, embedding_metrics
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.minimal_pairs import pair_metrics
from pretrain.evaluation.probe import probe_accuracy
from pretrain.metrics.keys import PAIRS_ACCURACY, SOURCE_LOSS
from pretrain.models.batch import Example
from pretrain.training.callbacks.base import EveryRankCallback, Step
from pretrain.training.callbacks.checkpointing import Checkpointing
from pretrain.training.callbacks.metrics_logging import MetricsLogging
from pretrain.training.state import Run, TrainerState

_MOST_SOURCES_SHOWN = 8

log = logging.getLogger(__name__)


class Evaluation(EveryRankCallback):
    def __init__(
        self, run: Run, evaluator: Evaluator, state: TrainerState, logger: MetricsLogging, checkpointing: Checkpointing
    ) -> None:
        self._run, self._evaluator, self._state, self._logger = run, evaluator, state, logger
        self._checkpointing = checkpointing
        self._interval = run.timeline.intervals.evaluate
        scored = run.data.eval_sets, run.data.probe, run.inputs.pairs, run.inputs.embedding_sets
        self._is_enabled = bool(self._interval.amount and any(scored))
        self._metric = evaluator.task.main_metric if run.chooses_best and evaluator.task else None
        self._validation: str | None = None

    def on_train_begin(self) -> None:
        state, data = self._state, self._run.data
        if self._interval.amount and not data.eval_sets:
            log.warning(
                "There is no validation text, so no %s", "validation loss" if self._is_enabled else "evaluation"
            )
        if self._run.experiment.checkpoint.keep_best:
            self._validation = f"{self._metric or 'loss'} on {self._checksum():x}"
        self._forget_other_scores()
        if self._is_enabled and not state.progress.steps and not self._evaluator.task:  # a task's head is new
            self._evaluate()
        elif self._is_enabled and self._run.is_over(state.progress) and state.eval_loss is None:
            self._score()  # the last start ended before its final evaluation

    def on_step_accepted(self, step: Step) -> None:
        self._forget_other_scores()  # which a rollback may have loaded
        self._state.eval_loss = self._state.score = None

    def on_step_end(self, step: Step) -> None:
        if self._is_enabled and (step.is_last or step.completes(self._interval)):
            self._score()

    def _evaluate(self) -> dict[str, float]:
        data = self._run.data
        probed = {"probe_accuracy": probe_accuracy(self._evaluator, data.probe)} if data.probe else {}
        metrics = self._evaluator.metrics_of_sets(data.eval_sets) | probed
        if pairs := self._run.inputs.pairs:
            metrics[PAIRS_ACCURACY] = pair_metrics(self._evaluator, pairs)["accuracy"]
        if (sets := self._run.inputs.embedding_sets) and (embedding := self._run.model.embedding):
            found = embedding_metrics(Embedder(self._evaluator, self._run.inputs.tokenizer, embedding), sets)
            metrics |= {
                f"{kind}_{name}": v for kind in found for name, v in found[kind].items() if isinstance(v, float)
            }
        if metrics:
            log.info("Step %d, validation: %s", self._state.progress.steps, _shown(metrics))
        self._logger.log_evaluation(metrics)
        return metrics

    def _score(self) -> None:
        state = self._state
        if self._run.is_over(state.progress):
            self._checkpointing.save_before_scoring()
        metrics = self._evaluate()
        state.eval_loss = metrics.get("eval_loss")
        if (loss := state.finite_eval_loss) is None:
            return
        state.best_eval_loss = loss if state.best_eval_loss is None else min(loss, state.best_eval_loss)
        main = metrics.get(f"eval_{self._metric}", metrics.get("eval_accuracy", math.nan))
        score = [-main, loss] if self._metric else [loss]
        if self._validation and all(map(math.isfinite, score)):
            state.score = score
            if state.best_score is None or score < state.best_score:
                state.best_score, state.best_step = score, state.progress.steps

    def _forget_other_scores(self) -> None:
        state = self._state
        if state.validation != self._validation:
            if state.best_step and self._validation:
                log.info("The validation examples have changed, so step %d no longer counts as best", state.best_step)
            state.forget_best()
            state.validation = self._validation

    def _checksum(self) -> int:
        """Of the examples as the model gets them, so that it follows the text, the labels and the masks alike."""
        ranks, sets = self._run.ranks, self._run.data.eval_sets.values()
        with building_together(ranks):
            own = sum(_checksum(example) for one in sets for example in one.every(ranks.size, ranks.rank))
        return sum(ranks.gather(own))


def _shown(metrics: Mapping[str, float]) -> str:
    """Of a large mixture, only the sources with the lowest and the highest loss."""
    sources = sorted(filter(SOURCE_LOSS.fullmatch, metrics), key=metrics.__getitem__)
    hidden = set(sources[1:-1] if len(sources) > _MOST_SOURCES_SHOWN else ())
    shown = [
        f"{key.removeprefix('eval_').replace('_', ' ')} {metrics[key]:.4f}" for key in metrics if key not in hidden
    ]
    return ", ".join(shown) + f", and {len(hidden)} sources between these" * bool(hidden)


def _checksum(example: Example) -> int:
    arrays = [example.input_ids, *(part for targets in example.targets.values() for part in targets)]
    return zlib.crc32(b"".join(np.asarray(array, np.float64).tobytes() for array in arrays))
