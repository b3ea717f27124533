"""The sequence length where `data.max_length` is not set. Running text is cut to fit, but a record loses its end."""

import numpy as np
import torch
import transformers

from pretrain.build.data_files import Sources
from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import DEFAULT_LENGTH
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.pairs import longest_document
from pretrain.data.store.shard import TARGET
from pretrain.models.building import build_model, max_positions
from pretrain.objectives.base import Objective

_WITHOUT_POSITIONS = 512
"""T5 has no last position. It was trained at this length."""


def fixed_length(setting: int | None, objective: type[Objective], start: StartingPoint | None = None) -> int | None:
    """None if the records decide."""
    if setting is not None:
        return setting
    if start and start.state and start.restore in ("resume", "everything"):
        return start.state.recorded("data.max_length")
    return None if objective.needs.column else DEFAULT_LENGTH


def length_limit(model_class: type, config: transformers.PreTrainedConfig) -> int:
    with torch.device("meta"):
        return max_positions(build_model(model_class, config, seed=0)) or _WITHOUT_POSITIONS


def trained_length(tokenizer: transformers.PreTrainedTokenizerBase, start: StartingPoint) -> int:
    """A model is scored on no positions that it was not trained on. A checkpoint's tokenizer may not know them all."""
    return max(tokenizer.model_max_length, start.state.recorded("data.max_length") if start.state else 0)


def needed_length(sources: Sources, objective: Objective) -> int:
    """The tokens of the longest record, as the objective lays it out."""
    return max(_longest(source.corpus, objective) for source in (*sources.train, *sources.eval.values()))


def _longest(corpus: Corpus, objective: Objective) -> int:
    if corpus.is_preprocessed or not all(TARGET in shard.layout for shard in corpus.shards):
        return corpus.longest
    if objective.needs.label_kind == "pairs":
        enough = objective.needs.default_limit or _WITHOUT_POSITIONS
        return max(corpus.longest, longest_document(corpus, objective.vocabulary.sep_id, enough)) + 2
    is_joined, longest = getattr(objective.texts_class, "is_one_sequence", True), 0
    for first, second in zip(corpus.document_lengths(), corpus.target_lengths(), strict=True):
        joined = first + second + objective.vocabulary.pair_separators * (second > 0)
        longest = max(longest, int((joined if is_joined else np.maximum(first, second)).max()))
    return longest + 2
