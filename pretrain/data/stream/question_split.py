"""The automatic validation split of questions. Those about one context give each other's answers away."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pretrain.data.store.corpus import Corpus
from pretrain.data.store.questions import questions_in
from pretrain.data.stream.order import derive_seed
from pretrain.data.stream.passages import NO_PASSAGES, PassageSearch, distinct
from pretrain.data.stream.validation_split import (
    MAX_DOCUMENTS,
    History,
    Sources,
    Split,
    merged,
    spans_in,
    split_by_content,
)
from pretrain.errors import UserError

_ENOUGH_QUESTIONS = 16
_SLACK = 1.5


def split_by_article(sources: Sources, holdout: float, history: History, search: PassageSearch) -> Split:
    """It takes whole articles if some are small enough, and otherwise whole contexts."""
    corpora = [Corpus.of(shards) for shards in sources]
    keys = [np.array([_keys(one.title, one.context) for one in questions_in(corpus)], np.uint64) for corpus in corpora]
    chosen = [_choose(own, holdout) for own in keys]
    is_held = np.isin(np.concatenate(keys)[:, 1], np.concatenate(chosen))  # with their copies in other articles
    if is_held.all() or not is_held.any():
        raise UserError(
            "data.train has too few different contexts to keep some for validation.",
            "Name other questions in data.eval, or set data.holdout: 0.",
        )
    passages = np.concatenate([search.passages(corpus) for corpus in corpora])
    # Like those of data.eval, they are kept out of training, and not scored if an earlier stage trained on them.
    split = split_by_content(sources, 0.0, distinct(passages[is_held]), NO_PASSAGES, history, search, False)
    return replace(split, validation=merged(spans_in(passages)[is_held]))


def _keys(title: str, context: str) -> tuple[int, int]:
    """Of the article and of the context. Without a title, a context is an article of its own."""
    own = derive_seed("context", "".join(context.lower().split()))
    return derive_seed("article", title) if title else own, own


def _choose(keys: np.ndarray, holdout: float) -> np.ndarray:
    """The keys of the contexts. Groups are taken in the order of their keys, which follows from the content alone."""
    wanted = min(max(holdout * len(keys), min(_ENOUGH_QUESTIONS, len(keys) / 10)), MAX_DOCUMENTS)
    most = min(_SLACK * wanted, MAX_DOCUMENTS, len(keys) - 1)
    for groups in keys.T:
        is_taken = np.isin(groups, _first_groups(groups, wanted, most))
        if is_taken.sum() >= wanted / _SLACK:
            return keys[is_taken, 1]
    contexts, counts = np.unique(keys[:, 1], return_counts=True)  # they have more questions than were asked for
    order = counts.argsort(kind="stable")[:-1]
    return contexts[order[counts[order].cumsum() - counts[order] < wanted]]


def _first_groups(groups: np.ndarray, wanted: float, most: float) -> Sequence[np.uint64]:
    taken, total = [], 0
    for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
        if total < wanted and total + count <= most:
            taken.append(group)
            total += count
    return taken
