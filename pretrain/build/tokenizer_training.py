"""Training a tokenizer on a sample of data.train, once for all the ranks and runs that share a cache."""

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from pretrain.build.data_files import DataFiles
from pretrain.build.text_samples import SAMPLE_CHARACTERS, TextSample
from pretrain.config.experiment import TokenizerConfig
from pretrain.errors import UserError
from pretrain.storage.cache import digest
from pretrain.tokenization.sample import Sample
from pretrain.tokenization.simplifying import straighten_quotes, with_straight_quotes, without_rare_characters
from pretrain.tokenization.training import TRAINERS, default_kind, wrap_trained

_UNIGRAM_CHARACTERS = 20_000_000
"""Smaller, because that trainer keeps a suffix array of the sample in memory."""
_CACHE_VERSION = 4

log = logging.getLogger(__name__)


def train_tokenizer(
    files: DataFiles, config: TokenizerConfig, before_sampling: Callable[[], object] = lambda: None
) -> transformers.PreTrainedTokenizerBase:
    size, lowercase = config.vocab_size, bool(config.lowercase)
    source = TextSample(files, _UNIGRAM_CHARACTERS if config.kind == "unigram" else SAMPLE_CHARACTERS)
    key, draw = _key_and_sample(source)

    def train(draft: Path) -> None:
        before_sampling()
        sample = draw()
        if not any(text.strip() for text in sample.texts):
            raise UserError(f"data.train: {source.files[0]} holds no text.", "Remove it from the list, or fill it.")
        kind = config.kind or default_kind(sample, size)
        log.info("Training a %s tokenizer with up to %s tokens", kind, f"{size:,}")
        sample = with_straight_quotes(sample) if config.straight_quotes else sample
        trained = TRAINERS[kind](without_rare_characters(sample, config.character_coverage), size, lowercase)
        if config.straight_quotes:
            straighten_quotes(trained)
        draft.write_text(trained.to_str(), encoding="utf-8")

    settings = [config.kind, size, lowercase, config.straight_quotes, config.character_coverage]
    path = files.cache.get("vocabularies", [_CACHE_VERSION, *key, *settings], train)
    return wrap_trained(Tokenizer.from_file(str(path)))


def sample_text(files: DataFiles, characters: int) -> list[str]:
    key, draw = _key_and_sample(TextSample(files, characters))

    def write(draft: Path) -> None:
        draft.write_text(json.dumps(draw().texts))

    return json.loads(files.cache.get("samples", [_CACHE_VERSION, *key, characters], write).read_text())


def _key_and_sample(source: TextSample) -> tuple[list[Any], Callable[[], Sample]]:
    """Of streamed files without a version, only the sample itself shows whether it is a new one."""
    draw = functools.cache(source.draw)
    return source.key() or [digest([draw().texts, draw().characters])], draw
