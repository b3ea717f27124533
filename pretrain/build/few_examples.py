"""Training on some of a table's records. Their numbers and the seed decide, so every model gets the same ones."""

import logging
from collections import Counter

import numpy as np

from pretrain.config.experiment import DataConfig, Experiment
from pretrain.data.readers.columns import listed
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_of
from pretrain.data.store.source import Source
from pretrain.data.stream.draws import keys_of
from pretrain.data.stream.validation_split import merged
from pretrain.errors import UserError
from pretrain.objectives import objective_of
from pretrain.objectives.base import Objective
from pretrain.objectives.task import Task

log = logging.getLogger(__name__)


def draw_settings(data: DataConfig) -> dict[str, int]:
    """The one that is set, if any."""
    settings = {"data.examples_per_class": data.examples_per_class, "data.max_examples": data.max_examples}
    return {key: count for key, count in settings.items() if count}


def check_draw(experiment: Experiment, has_phases: bool) -> None:
    data, objective, name = experiment.data, objective_of(experiment.objective), experiment.objective.name
    for key in draw_settings(data):
        if data.examples_per_class and data.max_examples:
            problem = "Both data.examples_per_class and data.max_examples are set."
            raise UserError(problem, f"Keep one: `--{key} null` unsets it.")
        if not objective.needs.column:
            problem = f"{key} draws records with a label or a target, but {name} trains on running text."
            raise UserError(problem, "Use data.max_tokens to train on less of it.")
        if data.examples_per_class and not (issubclass(objective, Task) and objective.has_record_classes):
            raise UserError(f"{key} is set, but a record of {name} has no class.", "Use data.max_examples.")
        if data.weights or data.temperature:
            problem = f"{key} draws from all of data.train, but data.weights or data.temperature mixes its entries."
            raise UserError(problem, "Unset one of them.")
        if has_phases:
            raise UserError(f"{key} cannot be combined with phases.", "Train on those records in a run of its own.")


def draw_records(source: Source, left_out: np.ndarray, data: DataConfig, objective: Objective, seed: int) -> Corpus:
    """Of those outside the spans `left_out`. A smaller draw with the same seed is a part of a larger one."""
    if source.corpus.is_preprocessed:
        (key,) = draw_settings(data)
        raise UserError(f"{key} is set, but {source.name} holds preprocessed examples.", "Give it the table itself.")
    corpus = source.corpus
    lengths = np.concatenate(list(corpus.document_lengths())).astype(np.int64)
    begins, ends = lengths.cumsum() - lengths, lengths.cumsum()
    records = np.flatnonzero(left_out[:, 0].searchsorted(ends) == left_out[:, 1].searchsorted(begins, side="right"))
    records = records[keys_of("records", seed, records, np.zeros_like(records)).argsort(kind="stable")]
    if data.examples_per_class:
        assert isinstance(objective, Task)
        records = _first_of_each_class(source, records, objective, data.examples_per_class)
    elif len(records) < (data.max_examples or 0):
        log.warning(
            "data.max_examples is %d, but %s has only %d to train on", data.max_examples, source.name, len(records)
        )
    records = records[: data.max_examples]
    return corpus.select(merged(np.stack([begins[records], ends[records]], axis=1)).tolist())


def _first_of_each_class(source: Source, records: np.ndarray, task: Task, count: int) -> np.ndarray:
    """A record is taken while one of its classes needs more. Those without any class count as one more class."""
    taken, counts = [], Counter[int]()
    for record in records.tolist():
        classes = task.class_ids(label_of(*source.corpus.locate(record))) or [-1]
        if any(counts[number] < count for number in classes):
            taken.append(record)
            counts.update(classes)
    if short := [name for name, number in task.classes.items() if counts[number] < count]:
        log.warning(
            "data.examples_per_class is %d, but %s has fewer to train on for %d of its classes: %s, with %s",
            *(
                count,
                source.name,
                len(short),
                listed(short),
                ", ".join(str(counts[task.classes[n]]) for n in short[:10]),
            ),
        )
    return np.array(taken)
