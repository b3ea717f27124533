"""Minimal pairs as a model's tokens, checked against what that model can score."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import transformers

from pretrain.build.minimal_pairs import MinimalPair
from pretrain.distributed import Ranks
from pretrain.errors import UserError
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin.lm import CausalLM
from pretrain.storage.cache import digest
from pretrain.tokenization.encoders import encoder_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairTokens:
    pairs: Sequence[MinimalPair]
    sentences: Sequence[tuple[int, ...]]
    """The different ones, without special tokens, the longest first."""
    indices: np.ndarray
    """[pairs, 2]: the good and the bad one among `sentences`."""
    longest: int
    """The positions that the longest sentence takes."""


def is_masked_lm(objective: type[Objective]) -> bool:
    return objective.terms[0] == "mlm" and not objective.extra_targets


def check_scores_sentences(objective: type[Objective], name: str) -> None:
    if not (is_masked_lm(objective) or (issubclass(objective, CausalLM) and objective.terms == CausalLM.terms)):
        raise UserError(
            f"Minimal pairs need a masked or a causal language model, but the objective is {name}.",
            "Name such a model, like the one from before fine-tuning. In a run, set data.minimal_pairs: [].",
        )


def tokenize_pairs(
    pairs: Sequence[MinimalPair],
    tokenizer: transformers.PreTrainedTokenizerBase,
    objective: Objective,
    positions: int,
    ranks: Ranks,
) -> PairTokens:
    """A sentence is never truncated, since that could cut off the very difference. Every rank calls this."""
    specials = 1 + objective.vocabulary.has_start if is_masked_lm(type(objective)) else 0
    with ranks.together():
        encoder = encoder_of(tokenizer)
        rows = list(map(tuple, encoder.ids([text for pair in pairs for text in (pair.good, pair.bad)])))
        for number, row in enumerate(rows):
            if not row or len(row) + specials > positions:
                problem = f"{len(row) + specials:,} tokens, but the model has {positions:,} positions"
                problem = f"{pairs[number // 2].place}: a sentence has {problem if row else 'no tokens'}."
                raise UserError(problem, "Fix or remove that pair.")
    ranks.require_same({"the minimal pairs": digest(rows)}, "Give every host the same files.")
    if unknown := sum(encoder.unknown_id in row for row in rows):
        log.warning("%d of the minimal pairs' %d sentences have the unknown token", unknown, len(rows))
    sentences = sorted(dict.fromkeys(rows), key=len, reverse=True)
    numbers = {row: number for number, row in enumerate(sentences)}
    return PairTokens(
        pairs, sentences, np.array([numbers[row] for row in rows]).reshape(-1, 2), len(sentences[0]) + specials
    )
