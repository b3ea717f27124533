"""What an experiment trains and on what: the model's config, the tokenizer, the objective and the examples."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from pretrain.config import Experiment
from pretrain.data.corpus import Corpus
from pretrain.data.holdout import hold_out
from pretrain.data.learning import learn_tokenizer
from pretrain.data.readers.base import ReadOptions
from pretrain.data.sources import find_files
from pretrain.data.tokenizer import Vocabulary, load_tokenizer
from pretrain.data.tokenizing import CorpusTokenizer
from pretrain.errors import UserError
from pretrain.models.building import ModelSource, build_model, check_length
from pretrain.objectives import find_objective
from pretrain.objectives.base import Examples, Objective
from pretrain.storage.cache import Cache

# Held-out masks do not follow the run's seed, so that the losses of different runs compare.
_EVAL_SEED = 0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    whole: Corpus
    """data.train, before any part is held out."""
    train: Corpus
    held_out: Corpus
    train_examples: Examples
    eval_examples: Examples | None


class Inputs:
    """The constructor makes the quick checks. `read_data` does the long work."""

    def __init__(self, experiment: Experiment, model_name: str, earlier: Path | None = None) -> None:
        """`earlier` is a checkpoint, whose tokenizer takes the place of a learnt one."""
        self._experiment = experiment
        data = experiment.data
        self._cache = Cache(data.cache)
        self._options = ReadOptions(data.text_column, data.layout, data.encoding)
        self._train_files = find_files(data.train, "data.train")
        self._eval_files = find_files(data.eval, "data.eval") if data.eval else []
        objective_class = find_objective(experiment.objective.name)
        if data.max_length < objective_class.shortest:
            raise UserError(
                f"data.max_length is {data.max_length}.", f"It must be at least {objective_class.shortest}."
            )
        self.source = ModelSource.find(model_name)
        unsized = self.source.config(experiment.model.overrides, None)
        self.model_class = objective_class.model_class(unsized)
        with torch.device("meta"):
            check_length(build_model(self.model_class, unsized, seed=0), data.max_length, self.source.is_trained)
        self.tokenizer, self.tokenizer_origin = self._find_tokenizer(earlier)
        self.vocabulary = Vocabulary.of(self.tokenizer)
        self.config = self.source.config(experiment.model.overrides, self.vocabulary)
        self.objective: Objective = objective_class(experiment.objective, self.vocabulary, data.max_length)
        if experiment.tokenizer.name and self.source.is_trained:
            self._warn_of_foreign_tokenizer()

    def read_data(self, rank: int = 0, num_ranks: int = 1) -> Data:
        objective = self.objective
        tokenizer = CorpusTokenizer(self.tokenizer, self._options, objective.needs_sentences, self._cache)
        whole = tokenizer.corpus(self._train_files, "data.train", rank, num_ranks)
        if self._eval_files:
            train, held_out = whole, tokenizer.corpus(self._eval_files, "data.eval")
            if shared := {file.resolve() for file in self._train_files} & {f.resolve() for f in self._eval_files}:
                log.warning("%s is in both data.train and data.eval, so the held-out loss will flatter", min(shared))
        else:
            train, held_out = hold_out(whole, self._experiment.data.holdout)
        return Data(
            whole=whole,
            train=train,
            held_out=held_out,
            train_examples=objective.examples(train, self._experiment.seed, self._cache),
            eval_examples=objective.examples(held_out, _EVAL_SEED, self._cache) if held_out.num_tokens else None,
        )

    def _find_tokenizer(self, earlier: Path | None) -> tuple[transformers.PreTrainedTokenizerBase, str]:
        config = self._experiment.tokenizer
        if config.name:
            return load_tokenizer(config.name, config.lowercase), config.name
        if earlier:
            return load_tokenizer(str(earlier)), "the checkpoint's"
        if self.source.is_trained:
            return load_tokenizer(self.source.name, config.lowercase), "the model's own"
        return learn_tokenizer(self._train_files, self._options, config, self._cache), "learnt from data.train"

    def _warn_of_foreign_tokenizer(self) -> None:
        try:
            own = load_tokenizer(self.source.name).get_vocab()
        except UserError:
            return  # nothing to compare with
        if moved := sum(own.get(piece) != index for piece, index in self.tokenizer.get_vocab().items()):
            log.warning(
                "%s tokens have other ids than in the tokenizer of %s: their embeddings were trained for other tokens",
                f"{moved:,}",
                self.source.name,
            )
