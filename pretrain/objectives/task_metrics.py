"""Metrics of a task's predictions. The libraries are imported lazily, since most runs never need them."""

import re
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

_ENTITY_TAG = re.compile(r"O|[BIMELSU]([-_].+)?")

Entity = tuple[str, int, int]
"""Its type, its first word, and the word after its last."""


def class_metrics(labels: np.ndarray, predictions: np.ndarray, num_classes: int) -> dict[str, float]:
    """F1 is that of class 1 if there are two classes, and else the mean over the classes that occur."""
    from sklearn import metrics

    average = "binary" if num_classes == 2 else "macro"
    with warnings.catch_warnings(action="ignore"):  # about a model that always predicts one class
        return {
            "accuracy": float(metrics.accuracy_score(labels, predictions)),
            "f1": float(metrics.f1_score(labels, predictions, average=average, zero_division=0)),
            "matthews": float(metrics.matthews_corrcoef(labels, predictions)),
        }


def regression_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """NaN if either side is constant."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):
        return {
            "spearman": float(stats.spearmanr(labels, predictions).statistic),
            "pearson": float(stats.pearsonr(labels, predictions).statistic) if len(labels) > 1 else np.nan,
        }


def entity_metrics(labels: Sequence[str], predictions: Sequence[str], starts: set[int]) -> dict[str, float]:
    """An entity counts only with the right type and both ends. `starts` are the first words of the sentences."""
    true, predicted = (entities(tags, starts) for tags in (labels, predictions))
    totals = {"f1": (len(true) + len(predicted)) / 2, "precision": len(predicted), "recall": len(true)}
    return {name: len(true & predicted) / (total or 1) for name, total in totals.items()}


def marks_entities(tags: Iterable[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, tags))


def entities(tags: Sequence[str], starts: set[int]) -> set[Entity]:
    """Entities as conlleval reads them, so an I after an O starts one too. BIOES, BILOU and BMES are read alike."""
    found: set[Entity] = set()
    begin: int | None = None
    for at, tag in enumerate([*tags, "O"]):
        if begin is not None:
            before = tags[at - 1]
            if at in starts or before[0] in "ELSU" or tag[0] in "OBSU" or tag[2:] != before[2:]:
                found.add((before[2:], begin, at))
                begin = None
        if begin is None and tag != "O":
            begin = at
    return found
