"""Tokenizing a run's files, which is its long work. Ranks that share the cache divide it without communicating."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from pretrain.build.data_files import DataFiles, FileGroup
from pretrain.data.readers.examples import Conventions
from pretrain.data.store.sharding import Sharder, ShowProgress
from pretrain.data.store.source import Source, build_source, is_store
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.distributed import Ranks
from pretrain.errors import redact
from pretrain.objectives.base import Objective
from pretrain.storage.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    train: Sequence[Source]
    eval: Mapping[str, Source]


def tokenize_files(
    files: DataFiles,
    objective: Objective,
    tokenizer: PreTrainedTokenizerBase,
    target_tokenizer: PreTrainedTokenizerBase | None,
    ranks: Ranks,
    show_progress: ShowProgress | None = None,
) -> Sources:
    options, vocabulary = files.options, objective.vocabulary
    has_labels, has_words = options.needs_column == "label", options.words_column or options.label_kind == "tags"
    second = tokenizer if has_labels else target_tokenizer
    encoder = TextEncoder(tokenizer, objective.needs.sentences, second, has_labels, bool(has_words))
    pieces, unknown_id = tokenizer.get_vocab(), tokenizer.unk_token_id
    conventions = Conventions(vocabulary, pieces, unknown_id, objective.config.name, encoder.target_size)
    sharder = Sharder(encoder, conventions, options, files.cache, show_progress)
    # The validation files are small and come first, so that a mistake in one is reported early.
    eval_files = [file for group in files.eval.values() for file in group.files]
    untokenized = [file for file in dict.fromkeys(eval_files + files.train_files) if not is_store(file)]
    shards = dict(zip(untokenized, sharder.shards(untokenized, ranks.rank, ranks.size), strict=True))
    addresses = {file.address for file in eval_files}
    if addresses and (both := [file for file in files.train_files if file.address in addresses]):
        log.warning("%s is in both data.train and data.eval, so the validation loss will be too low", both[0])

    def source(group: FileGroup) -> Source:
        name = printable(redact(", ".join(group.entries)))
        return build_source(name, group.key, group.files, shards, vocabulary, files.cache)

    return Sources(list(map(source, files.train)), {name: source(group) for name, group in files.eval.items()})
