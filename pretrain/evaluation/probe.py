"""A linear probe: how well a classifier does on the model's mean states, with the model left as it is."""

import math
import warnings

import numpy as np

from pretrain.build.batches import building_together
from pretrain.data.stream.order import Permutation
from pretrain.evaluation.evaluator import Evaluator
from pretrain.models.batch import Example
from pretrain.models.embedding import pooled_states
from pretrain.objectives.examples import Examples, ListedExamples

_MOST_RECORDS = 4096
_TEST_FRACTION = 0.25


def probe_accuracy(evaluator: Evaluator, examples: Examples) -> float:
    """Ridge regression has a closed form, so the probe needs no learning rate, no seed and little time."""
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    with building_together(evaluator.ranks):
        chosen = _different_texts(examples)
    labels = np.concatenate([example.targets["cls"].labels for example in chosen])
    unlabelled = ListedExamples([Example(example.input_ids, {}, example.second_segment) for example in chosen])
    means = evaluator.for_each(
        unlabelled, lambda batch: list(pooled_states(evaluator.model, batch, "mean").cpu().numpy())
    )
    states = np.stack(means, dtype=float)
    scored = int(_TEST_FRACTION * len(chosen))
    if not evaluator.ranks.is_main or not scored or not np.isfinite(states).all():
        return math.nan  # only the first rank reports
    with warnings.catch_warnings(action="ignore"):  # about classes with few records
        classifier = make_pipeline(StandardScaler(), RidgeClassifier()).fit(states[scored:], labels[scored:])
        return float(classifier.score(states[:scored], labels[:scored]))


def _different_texts(examples: Examples) -> list[Example]:
    """In a fixed random order. Copies are left out, or the probe would be scored on texts that it was fitted on."""
    chosen: dict[bytes, Example] = {}
    order = Permutation(len(examples), "probe")
    for turn in range(len(examples)):
        example = examples.build(order[turn], 0)
        chosen.setdefault(example.input_ids.tobytes(), example)
        if len(chosen) == _MOST_RECORDS:
            break
    return list(chosen.values())
