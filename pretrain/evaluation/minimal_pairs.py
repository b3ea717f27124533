"""Zero-shot minimal pairs: a pair is right if its good sentence is more likely than its bad one."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from pretrain.build.pair_tokens import PairTokens, is_masked_lm
from pretrain.evaluation.evaluator import Evaluator
from pretrain.evaluation.masked_copies import MaskedCopies
from pretrain.models.batch import Example, Targets
from pretrain.objectives.examples import ListedExamples
from pretrain.objectives.texts.base import wrap

Scoring = Literal["pll", "within_word"]
"""Salazar et al.'s pseudo-log-likelihood, or Kauf and Ivanova's, which also masks the later tokens of a word."""

log = logging.getLogger(__name__)


def pair_scores(evaluator: Evaluator, tokens: PairTokens, scoring: Scoring = "pll") -> np.ndarray:
    """[pairs, 2]: the summed log-probabilities of the good and the bad sentence.

    Sentences with the same tokens share one score, so that rounding cannot decide between them.
    """
    vocabulary = evaluator.objective.vocabulary
    if is_masked_lm(type(evaluator.objective)):
        # The unknown token is scored too, or a sentence would gain from a word that the model cannot read.
        is_added = np.isin(np.arange(vocabulary.size), [vocabulary.cls_id, vocabulary.sep_id])
        copies = MaskedCopies.of(vocabulary, [Example(wrap(vocabulary, ids)) for ids in tokens.sentences], is_added)
        copies = copies.within_word() if scoring == "within_word" else copies
        losses = np.bincount(copies.sequences, evaluator.losses(copies), len(tokens.sentences))
    else:
        losses = evaluator.losses(ListedExamples([_next_tokens(vocabulary.cls_id, ids) for ids in tokens.sentences]))
    return -losses[tokens.indices]


def _next_tokens(start: int, ids: Sequence[int]) -> Example:
    return Example(np.array([start, *ids[:-1]]), {"lm": Targets(np.arange(len(ids)), np.array(ids))})


def pair_metrics(evaluator: Evaluator, tokens: PairTokens, scoring: Scoring = "pll") -> dict[str, Any]:
    """Over all pairs, and under "sets" and "phenomena" for each of those."""
    scores = pair_scores(evaluator, tokens, scoring)
    if broken := np.count_nonzero(~np.isfinite(scores).all(1)):
        log.warning("The model's scores are not finite for %d minimal pairs, so there is no accuracy", broken)
    return _metrics(scores) | {
        "scoring": scoring if is_masked_lm(type(evaluator.objective)) else "log_likelihood",
        "phenomena": _by_name(scores, [pair.phenomenon for pair in tokens.pairs]),
        "sets": _by_name(scores, [pair.set for pair in tokens.pairs]),
    }


def _metrics(scores: np.ndarray) -> dict[str, Any]:
    """A tie counts as wrong."""
    (good, bad), count = scores.T, len(scores)
    accuracy = float(np.mean(good > bad)) if np.isfinite(scores).all() else math.nan
    error = math.sqrt(accuracy * (1 - accuracy) / count)
    return {"accuracy": accuracy, "standard_error": error, "pairs": count, "ties": int(np.count_nonzero(good == bad))}


def _by_name(scores: np.ndarray, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    rows = defaultdict(list)
    for row, name in enumerate(names):
        if name:
            rows[name].append(row)
    return {name: _metrics(scores[rows[name]]) for name in sorted(rows)}
