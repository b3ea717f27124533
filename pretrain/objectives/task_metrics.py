"""Metrics of a task's predictions. One that the labels leave undefined is NaN."""

import math
import re
import warnings
from collections.abc import Sequence

import numpy as np

from pretrain.objectives.classes import folded
from pretrain.objectives.entity_tags import entities

_OPPOSITES = {"0": "1", "-1": "1", "false": "true", "no": "yes", "neg": "pos", "negative": "positive", "ham": "spam"}
_NEGATION = r"(not|non|no|un|in|ir)[- ]?"


def positive_class(classes: Sequence[str]) -> int | None:
    """Of two classes, the one that the other denies. Their order says nothing, since it may be alphabetical."""
    names = list(map(folded, classes))
    for number, (name, other) in enumerate([names, names[::-1]] if len(names) == 2 else []):
        if _OPPOSITES.get(other) == name or re.fullmatch(_NEGATION + re.escape(name), other):
            return number
    return None


def class_metrics(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """F1 is that of the positive class if there is one, and else the mean over the classes that occur.

    Three counts for each class are enough, where a confusion matrix would grow with the square of the classes.
    """
    true, predicted, right = (
        np.bincount(ids, minlength=len(classes)).astype(float) / len(labels)
        for ids in (labels, predictions, labels[labels == predictions])
    )
    scored = true + predicted > 0
    if (positive := positive_class(classes)) is not None:
        scored &= np.arange(len(classes)) == positive
    f1 = 2 * right[scored] / (true + predicted)[scored]
    spread = math.sqrt((1 - true @ true) * (1 - predicted @ predicted))
    matthews = (right.sum() - true @ predicted) / spread if spread else 0.0
    return {
        "accuracy": float(np.mean(labels == predictions)),
        "f1": float(f1.mean()) if len(f1) else math.nan,
        "matthews": float(matthews) if np.count_nonzero(true) > 1 else math.nan,
    }


def multilabel_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Both have a row of flags for each record. `macro_f1` is the mean over the classes that occur in either."""
    right, flagged = (labels & predictions).sum(0), labels.sum(0) + predictions.sum(0)
    occurs = flagged > 0
    return {
        "micro_f1": float(2 * right.sum() / flagged.sum()) if occurs.any() else math.nan,
        "macro_f1": float(np.mean(2 * right[occurs] / flagged[occurs])) if occurs.any() else math.nan,
        "accuracy": float(np.mean((labels == predictions).all(1))),
    }


def regression_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """NaN if either side is constant."""
    from scipy import stats  # slow to import, and most runs never need it

    with warnings.catch_warnings(action="ignore"):
        return {
            "spearman": float(stats.spearmanr(labels, predictions).statistic),
            "pearson": float(stats.pearsonr(labels, predictions).statistic) if len(labels) > 1 else np.nan,
        }


def entity_metrics(labels: Sequence[str], predictions: Sequence[str], starts: set[int]) -> dict[str, float]:
    """An entity counts only with the right type and both ends. `starts` are the first words of the sentences.

    As in seqeval, a share of no entities is 0.
    """
    true, predicted = (entities(tags, starts) for tags in (labels, predictions))
    totals = {"f1": (len(true) + len(predicted)) / 2, "precision": len(predicted), "recall": len(true)}
    return {name: len(true & predicted) / (total or 1) for name, total in totals.items()}
