"""Exact match and F1, as SQuAD's evaluation script defines them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def answer_metrics(golds: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """A question without a gold answer is unanswerable, and "" is the right prediction for it."""
    scores = np.array([_best_scores(own, predicted) for own, predicted in zip(golds, predictions, strict=True)])
    has_answer = np.array(list(map(bool, golds)))
    metrics = dict(zip(("f1", "exact_match"), scores.mean(0).tolist(), strict=True))
    if has_answer.any() and not has_answer.all():
        metrics["has_answer_f1"], metrics["has_answer_exact_match"] = scores[has_answer].mean(0).tolist()
        metrics["no_answer_accuracy"] = float(scores[~has_answer, 1].mean())
    return metrics


def _best_scores(golds: Sequence[str], predicted: str) -> tuple[float, float]:
    words, accepted = _words(predicted), list(filter(None, map(_words, golds))) or [[]]
    return max(_f1(gold, words) for gold in accepted), float(words in accepted)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(gold: list[str], predicted: list[str]) -> float:
    return 2 * (Counter(gold) & Counter(predicted)).total() / (len(gold) + len(predicted)) if gold or predicted else 1.0
