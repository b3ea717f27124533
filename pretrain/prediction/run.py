"""A prediction from its start to its end: the checks, the model, and the lines in their file."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from pretrain.build.length import length_limit, trained_length
from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import Experiment, ObjectiveConfig, TeacherConfig
from pretrain.distributed import Ranks
from pretrain.evaluation.loading import Loaded, finding_weights, load, start_evaluator
from pretrain.evaluation.trained_model import run_state, trained_objective
from pretrain.models.given import GivenModel
from pretrain.prediction.blocks import FLAGS, Block, predicted_blocks
from pretrain.prediction.output import checked_destination, writing_lines
from pretrain.prediction.records import RecordFile, one_file
from pretrain.prediction.tasks import predictor_for
from pretrain.storage.cache import Cache

_WARNINGS = {
    "empty": "have no text",
    "truncated": "are longer than {length:,} tokens, so the model read only a part",
    "not_finite": "got an output from the model that is not finite, and have null in its place",
    "error": "could not be read, and have no prediction",
}
_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    data: str
    output: str | None
    """None: the predictions are returned."""
    id_column: str | None = None
    top_k: int | None = None


def predict(
    experiment: Experiment, request: Request, finds_objective: bool, given: GivenModel | None = None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A summary, and the predictions unless they go to a file. Every rank calls this, and the first one writes."""
    experiment = replace(experiment, data=replace(experiment.data, train=[], eval=[], weights=None, temperature=None))
    with finding_weights(experiment) as (experiment, start, ranks), ExitStack() as output:
        with ranks.together():
            file = one_file(request.data, Cache(experiment.data.cache))
            if finds_objective:
                experiment.objective.name = trained_objective(start, given)
            if experiment.objective.name == "distill":  # the student predicts on its own
                experiment.objective, experiment.teacher = ObjectiveConfig(name="mlm"), TeacherConfig()
            predictor_class, append = predictor_for(experiment.objective.name), None
            if request.output is not None and ranks.is_main:
                append = output.enter_context(writing_lines(checked_destination(request.output, request.data)))
        loaded = _load(experiment, start, ranks, given)
        inputs = loaded.inputs
        predictor, files = predictor_class(inputs, request.top_k), inputs.files
        with ranks.together():  # a first pass, so that a mistake in the last record wastes no work
            records = RecordFile(file, files.options, files.cache, request.id_column, inputs.objective.classes)
            total = sum(1 for _ in records)
            predictor.check(records, run_state(start))
        ranks.require_same({"the number of records in --data": total}, "Give every host the same file.")
        log.info("Predicting %s records of %s (%s)", f"{total:,}", records.file, records.description)
        flags, predictions = Counter[str](), list[dict[str, Any]]()
        with start_evaluator(loaded, ranks) as evaluator:
            for block in _with_progress(predicted_blocks(records, predictor, evaluator), total):
                flags += block.flags
                with ranks.together():
                    if append:
                        append(block.lines)
                    elif request.output is None:
                        predictions += map(json.loads, block.lines)
        with ranks.together():
            output.close()
        for flag, count in flags.items():
            what = _WARNINGS[flag].format(length=predictor.max_length)
            log.warning('%s of %s records %s. They are marked "%s"', f"{count:,}", f"{total:,}", what, flag)
    summary = {"objective": experiment.objective.name, "output": request.output, "records": total}
    return summary | {flag: flags[flag] for flag in FLAGS}, predictions


def _load(experiment: Experiment, start: StartingPoint, ranks: Ranks, given: GivenModel | None) -> Loaded:
    """Without `data.max_length`, `evaluate` takes what its records need, up to a limit. That limit cuts them alike."""
    loaded = load(experiment, start, ranks, given)
    inputs = loaded.inputs
    if experiment.data.max_length is None:
        positions = length_limit(inputs.model_class, inputs.config)
        inputs.objective.max_length = inputs.length_limit or min(positions, trained_length(inputs.tokenizer, start))
    return loaded


def _with_progress(blocks: Iterable[Block], total: int) -> Iterator[Block]:
    done, began = 0, time.monotonic()
    logged = began
    for block in blocks:
        done += len(block.lines)
        if (now := time.monotonic()) >= logged + _SECONDS_BETWEEN_LINES:
            logged, left = now, timedelta(seconds=round((now - began) * (total - done) / done))
            log.info("Predicted %s of %s records, %s left", f"{done:,}", f"{total:,}", left)
        yield block
