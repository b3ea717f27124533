"""What an experiment trains and on what: the model's config, the tokenizer, the objective and the examples."""

import logging
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from pretrain.build.data import Data as Data
from pretrain.build.data import build_data, held_out_sets, probe_examples
from pretrain.config.experiment import Experiment, ObjectiveConfig, as_list
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.data.files import DataFile
from pretrain.data.readers.base import ReadOptions
from pretrain.data.readers.examples import Conventions
from pretrain.data.store.prepared import TARGET_TOKENIZER
from pretrain.data.store.shard import Shard
from pretrain.data.store.sharding import Sharder, ShowProgress
from pretrain.data.store.source import Source, gather, is_store
from pretrain.data.store.tokenizing import TextEncoder
from pretrain.data.tokenizer_training import learn_tokenizer, sample_text
from pretrain.errors import UserError, redact
from pretrain.models.building import ModelSource, build_model, check_length
from pretrain.objectives import find_objective
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin.cls import Classification
from pretrain.objectives.examples import Examples
from pretrain.storage.cache import Cache
from pretrain.storage.remote import stage
from pretrain.storage.text import printable, read_text
from pretrain.tokenization.added_words import grow
from pretrain.tokenization.tokenizer import SENTINEL, Vocabulary, load_tokenizer

_SENTINELS = 100
_GROWTH_SAMPLE_CHARACTERS = 20_000_000

log = logging.getLogger(__name__)


class Inputs:
    """The constructor makes the quick checks. `read_data` does the long work."""

    def __init__(
        self,
        experiment: Experiment,
        model_name: str,
        earlier: Path | None = None,
        trains: bool = True,
        cache: Cache | None = None,
        unchanged: Container[str] = (),
    ) -> None:
        """`earlier` is a checkpoint, whose tokenizer takes the place of a learnt one.

        Without `trains`, `data.train` is left alone, and `read_held_out` takes the place of `read_data`.
        `unchanged` has the keys that a resumed run sets as it did before.
        """
        self._experiment, self._unchanged = experiment, unchanged
        data = experiment.data
        self._cache = cache or Cache(data.cache)
        objective_class = find_objective(experiment.objective.name)
        self.options = ReadOptions.of(data, objective_class.needs_column, objective_class.label_kind)
        entries = as_list(data.train)
        groups = [[entry] for entry in entries] if entries and (data.weights or data.temperature) else [entries]
        self._sources = [(", ".join(group), self._find(group, "data.train")) for group in groups if trains]
        self._train_files = list(dict.fromkeys(file for _, files in self._sources for file in files))
        self._eval_entries = named_sets(data.eval)
        self.eval_files = {name: self._find(entries, "data.eval") for name, entries in self._eval_entries.items()}
        self._probe_files = self._find([data.probe], "data.probe") if data.probe and trains else []
        for name in self.eval_files.keys() & set(objective_class.terms):
            raise UserError(f"data.eval: {name} is also the name of a loss term.", "Give the set another name.")
        if data.max_length < objective_class.shortest:
            raise UserError(
                f"data.max_length is {data.max_length}.", f"It must be at least {objective_class.shortest}."
            )
        if data.words_column and (objective_class.needs_column or not objective_class.takes_words_column):
            remedy = "Use data.text_column." if objective_class.label_kind == "tags" else "Use objective.segmenter."
            raise UserError(f"{experiment.objective.name} cannot use data.words_column.", remedy)
        self.source = ModelSource.find(model_name)
        unsized = self.source.config(experiment.model.overrides, None)
        self.model_class = objective_class.model_class(unsized)
        is_classifier = self.model_class.__name__.endswith("ForSequenceClassification")
        if self._probe_files and (unsized.is_encoder_decoder or is_classifier):
            raise UserError(f"data.probe cannot read the states of a {self.model_class.__name__}.", "Leave it out.")
        with torch.device("meta"):
            check_length(build_model(self.model_class, unsized, seed=0), data.max_length)
        self.tokenizer, self.tokenizer_origin = self._find_tokenizer(earlier, objective_class.needs_sentinels)
        self.config = self.source.config(experiment.model.overrides, Vocabulary.of(self.tokenizer))
        if experiment.tokenizer.name and self.source.is_trained and not earlier:
            self._warn_of_foreign_tokenizer()
        self.former_pieces: dict[int, list[int]] = {}
        """For each word that was added to the tokenizer."""
        if self.adds_words and not earlier:
            self._add_words()
        self.target_tokenizer = self._find_target_tokenizer(objective_class.needs_column, earlier)
        self.vocabulary = Vocabulary.of(self.tokenizer)
        self.objective: Objective = objective_class(experiment.objective, self.vocabulary, data.max_length)
        if self.target_tokenizer:
            self.objective.target_vocabulary = Vocabulary.of(self.target_tokenizer)
        self.objective.configure(self.config)

    @property
    def adds_words(self) -> bool:
        return bool(self._experiment.tokenizer.add_words or self._experiment.tokenizer.learn_words)

    def read_data(self, rank: int = 0, num_ranks: int = 1, show_progress: ShowProgress | None = None) -> Data:
        """Ranks that share the cache divide the work. They do not communicate."""
        # The small files first, so that a mistake in one is told before the long work.
        probe = self._read_probe() if self._probe_files else None
        held_out = [file for files in self.eval_files.values() for file in files]
        made = self._shards(held_out + self._train_files, self.objective, self.options, rank, num_ranks, show_progress)
        sources = [self._gather(name, "data.train", files, made) for name, files in self._sources]
        addresses = {file.address for file in held_out}
        if addresses and (shared := [file for file in self._train_files if file.address in addresses]):
            log.warning("%s is in both data.train and data.eval, so the held-out loss will flatter", shared[0])
        data = build_data(self._experiment, self.objective, sources, self._eval_sources(made), self._cache)
        self.objective.configure(self.config)  # now that the classes are known
        return replace(data, probe=probe)

    def read_held_out(self, rank: int = 0, num_ranks: int = 1) -> dict[str, Examples]:
        files = [file for files in self.eval_files.values() for file in files]
        made = self._shards(files, self.objective, self.options, rank, num_ranks)
        return held_out_sets(self.objective, self._eval_sources(made), self._cache)

    def _read_probe(self) -> Examples:
        task = Classification(ObjectiveConfig(name="cls"), self.vocabulary, self._experiment.data.max_length)
        try:
            made = self._shards(self._probe_files, task, ReadOptions(needs_column="label", label_kind=task.label_kind))
            source = self._gather(str(self._experiment.data.probe), "data.probe", self._probe_files, made)
            return probe_examples(task, source, self._cache)
        except UserError as error:
            if "data." not in error.remedy:
                raise
            # The settings that the remedy names do not apply to this file.
            raise UserError(error.problem, "data.probe takes UTF-8 with a `text` and a class in `label`.") from None

    def _find(self, entries: list[str], key: str) -> list[DataFile]:
        return find_files(entries, key, self._cache.folder)

    def _shards(
        self,
        files: Sequence[DataFile],
        objective: Objective,
        options: ReadOptions,
        rank: int = 0,
        num_ranks: int = 1,
        show_progress: ShowProgress | None = None,
    ) -> dict[DataFile, Shard]:
        has_labels, has_words = options.needs_column == "label", options.words_column or options.label_kind == "tags"
        second = self.tokenizer if has_labels else self.target_tokenizer
        encoder = TextEncoder(self.tokenizer, objective.needs_sentences, second, has_labels, bool(has_words))
        pieces, unknown_id = self.tokenizer.get_vocab(), self.tokenizer.unk_token_id
        conventions = Conventions(self.vocabulary, pieces, unknown_id, objective.config.name, encoder.target_size)
        sharder = Sharder(encoder, conventions, options, self._cache, show_progress)
        files = [file for file in dict.fromkeys(files) if not is_store(file)]
        return dict(zip(files, sharder.shards(files, rank, num_ranks), strict=True))

    def _gather(self, name: str, key: str, files: Sequence[DataFile], made: dict[DataFile, Shard]) -> Source:
        return gather(printable(redact(name)), key, files, made, self.vocabulary, self._cache)

    def _eval_sources(self, made: dict[DataFile, Shard]) -> dict[str, Source]:
        return {
            name: self._gather(", ".join(self._eval_entries[name]), "data.eval", files, made)
            for name, files in self.eval_files.items()
        }

    def _find_tokenizer(
        self, earlier: Path | None, needs_sentinels: bool
    ) -> tuple[transformers.PreTrainedTokenizerBase, str]:
        config = self._experiment.tokenizer
        if config.name and not (earlier and self.adds_words) and self._must_load(config.name, "tokenizer.name"):
            name = stage(config.name, "tokenizer.name", self._cache)
            return load_tokenizer(name, config.lowercase, config.kind), redact(config.name)
        if earlier:
            return load_tokenizer(str(earlier)), "the checkpoint's"
        if self.source.is_trained:
            return load_tokenizer(self.source.name, config.lowercase, config.kind), "the model's own"
        if store := next(filter(is_store, self._train_files), None):
            return load_tokenizer(str(store.local_folder(self._cache) / "tokenizer")), "the prepared store's"
        learnt = learn_tokenizer(self._train_files, self.options, config, self._cache)
        if needs_sentinels:
            learnt.add_tokens([SENTINEL.format(number) for number in range(_SENTINELS)], special_tokens=True)
        return learnt, "learnt from data.train"

    def _add_words(self) -> None:
        config = self._experiment.tokenizer
        listed = []
        if config.add_words:
            path = Path(stage(config.add_words, "tokenizer.add_words", self._cache)).expanduser()
            listed = [line for line in map(str.strip, read_text(path).split("\n")) if line]
        sample = list(sample_text(self._train_files, self.options, _GROWTH_SAMPLE_CHARACTERS, self._cache))
        growth = grow(self.tokenizer, listed, config.learn_words, sample)
        self.tokenizer, self.former_pieces = growth.tokenizer, growth.former_pieces
        self.tokenizer_origin += f", with {len(self.former_pieces):,} new words"
        self.config.vocab_size = max(self.config.vocab_size, *(new_id + 1 for new_id in self.former_pieces), 0)

    def _must_load(self, name: str, key: str) -> bool:
        """A checkpoint holds its tokenizers, so resuming needs no hub. A file that is still there is compared."""
        return key not in self._unchanged or Path(name).expanduser().exists()

    def _find_target_tokenizer(
        self, needed: str | None, earlier: Path | None
    ) -> transformers.PreTrainedTokenizerBase | None:
        if not self.options.has_targets:
            return None
        if not needed:
            log.warning("data.target_column is stored, but %s does not train on it", self._experiment.objective.name)
        name, key = self._experiment.tokenizer.target, "tokenizer.target"
        if name and earlier and not self._must_load(name, key):
            if not (earlier / TARGET_TOKENIZER).is_dir():  # it was the text's own
                return self.tokenizer
            name = str(earlier / TARGET_TOKENIZER)
        stores = [file.local_folder(self._cache) / TARGET_TOKENIZER for file in filter(is_store, self._train_files)]
        kept = [folder for folder in (*stores, Path(self.source.name, TARGET_TOKENIZER)) if needed and folder.is_dir()]
        name = stage(name, key, self._cache) if name else str(kept[0]) if kept else None
        target = load_tokenizer(name, key=key) if name else self.tokenizer
        for folder in kept:
            if load_tokenizer(str(folder), key=key).get_vocab() != target.get_vocab():
                raise UserError(f"{folder.parent} was made with another target tokenizer.", f"Set {key} to {folder}.")
        return target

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
