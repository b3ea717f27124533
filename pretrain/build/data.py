"""From the data's files to the training and validation examples, and their order."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.build.data_files import Probe, Sources, identify_files
from pretrain.build.earlier_run import StreamStart, seed_of_source, with_sizes
from pretrain.build.few_examples import draw_records, draw_settings
from pretrain.build.inputs import Inputs
from pretrain.build.length import needed_length
from pretrain.build.sources import tokenize
from pretrain.build.validation import MixedValidation, RunSplit, find_split, later_split
from pretrain.config.experiment import DataConfig, Experiment, ObjectiveConfig
from pretrain.config.validation import check_batch_holds, check_batch_holds_two_pairs
from pretrain.data.cleaning import Cleaning
from pretrain.data.readers.base import ReadOptions
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import Labels, read_labels
from pretrain.data.store.shard import LABEL_NAME, SENTENCE_ENDS, TARGET, Shard
from pretrain.data.store.source import Source, refuse_unknown_text
from pretrain.data.store.travelling import TravellingCache
from pretrain.data.stream.mixing import Mixture, Order, mix
from pretrain.data.stream.order import Stream
from pretrain.data.stream.validation_split import History, Split, within
from pretrain.data.tasks import Executor
from pretrain.distributed import ALONE, Ranks
from pretrain.errors import DataSettingNeeded, UserError
from pretrain.objectives.base import Objective
from pretrain.objectives.builtin.cls import Classification
from pretrain.objectives.builtin.qa import QuestionAnswering
from pretrain.objectives.examples import CorruptedTexts, Examples, JoinedExamples, ValidationTexts, for_validation
from pretrain.objectives.needs import unmet_need
from pretrain.objectives.task import Task
from pretrain.objectives.texts.base import Texts
from pretrain.objectives.texts.pairs import PairTexts
from pretrain.objectives.texts.records import RecordTexts
from pretrain.storage.cache import Cache, digest

# Validation masks do not follow the run's seed, so that the losses of different runs can be compared.
_EVAL_SEED = 0
_FEWEST_TO_PROBE = 8

log = logging.getLogger(__name__)


class SourceTexts(NamedTuple):
    start: StreamStart
    texts: Sequence[Texts]
    """Those of each stored epoch, or of each part of a parted stream."""


@dataclass(frozen=True)
class Reading:
    """The tokenized files, before the validation split."""

    experiment: Experiment
    inputs: Inputs
    sources: Sources
    caches: Sequence[TravellingCache]
    executor: Executor

    def find_split(self) -> RunSplit:
        return find_split(self.experiment.data, self.inputs, self.sources, self.caches[-1], self.executor)

    def later_split(self, known: Split | History) -> RunSplit:
        return later_split(self.experiment.data, self.inputs, self.sources, self.caches[-1], self.executor, known)


@dataclass(frozen=True)
class Data:
    sources: Sequence[Source]
    whole: Corpus
    """data.train, before the validation split."""
    train: Corpus
    left_out_tokens: int
    """Those of data.train that the split keeps out of training."""
    validation: Corpus
    train_examples: Examples
    eval_sets: Mapping[str, Examples]
    """By name. A single set without one is under ""."""
    order: Order
    mean_length: float
    """An estimate of the tokens in an example, as the order samples them."""
    probe: Examples | None
    split: RunSplit
    texts: Sequence[SourceTexts]
    caches: Sequence[TravellingCache]
    """What each source's examples, and lastly the split, were looked up in."""

    @property
    def starts(self) -> list[StreamStart]:
        return [start for start, _ in self.texts]

    def indexes(self, source: int) -> dict[str, Path]:
        """Those that have been used, by their names in a prepared store."""
        return self.caches[source].used | self.caches[-1].used

    @cached_property
    def record(self) -> dict[str, Any]:
        """What checkpoints store as `RunState.data`."""
        return self.split.to_json() | {"streams": list(map(asdict, self.starts))}

    @property
    def eval_examples(self) -> Examples | None:
        return _joined(list(self.eval_sets.values())) if self.eval_sets else None


def learn_classes(inputs: Inputs, ranks: Ranks = ALONE, executor: Executor | None = None) -> Inputs:
    """A task's head and the length of records depend on the files, so those are tokenized before the model is built."""
    if not (isinstance(inputs.objective, Task) or inputs.length_limit) or inputs.tokenized:
        return inputs
    objective, config = copy.copy(inputs.objective), copy.deepcopy(inputs.config)
    executor = executor or Executor(ranks.rank / ranks.size)
    identify_files(inputs.files, ranks, executor)
    with ranks.together():
        sources = _read_sources(inputs, executor)
        if inputs.length_limit and (needed := needed_length(sources, objective)) > objective.max_length:
            objective.max_length = min(needed, inputs.length_limit)
            sources = replace(sources, probe=_probe_examples(replace(inputs, objective=objective)))
        if isinstance(objective, Task) and sources.train:
            _learn_labels(objective, sources.train, inputs.files.cache)
            _refuse_single_texts_beside_pairs(sources)
            objective.configure(config)
    return replace(inputs, objective=objective, config=config, tokenized=sources)


def load_data(experiment: Experiment, inputs: Inputs, ranks: Ranks = ALONE, executor: Executor | None = None) -> Data:
    reading = read_data(experiment, inputs, ranks, executor or Executor(ranks.rank / ranks.size))
    with ranks.together():
        return cut_examples(reading, reading.find_split())


def read_data(experiment: Experiment, inputs: Inputs, ranks: Ranks, executor: Executor) -> Reading:
    inputs = learn_classes(inputs, ranks, executor)
    identify_files(inputs.files, ranks, executor)
    with ranks.together():
        check_batch_holds(experiment.batch, inputs.objective.max_length)
        check_batch_holds_two_pairs(experiment, inputs.objective.max_length)
        sources = inputs.tokenized or _read_sources(inputs, executor)
        stores = [own.stores for own in sources.train] + [[store for own in sources.train for store in own.stores]]
        caches = [TravellingCache(inputs.files.cache, one, executor) for one in stores]
    return Reading(experiment, inputs, sources, caches, executor)


def cut_examples(reading: Reading, split: RunSplit) -> Data:
    """It does not communicate."""
    experiment, inputs, sources, caches = reading.experiment, reading.inputs, reading.sources, reading.caches
    objective = inputs.objective
    kind = objective.chosen_texts_class.__name__
    cut = [experiment.seed, objective.max_length, kind, objective.config.short_seq_prob]
    train, split_off, by_source, first_token = [], {}, [], 0
    left_out_tokens = 0
    for number, source in enumerate(sources.train):
        spans = [] if sources.eval else within(split.split.validation, first_token, source.corpus)
        if (part := split.unseen_part(source.corpus.select(spans))).num_tokens:
            split_off[number] = part
        corpora = _trained_epochs(source, first_token, split)
        left_out_tokens += sum(shard.num_tokens for shard in source.shards) - sum(one.num_tokens for one in corpora)
        if draw_settings(experiment.data):  # which is refused for a mixture, so this is the only source
            corpora = [draw_records(source, split.split.left_out, experiment.data, objective, experiment.seed)]
        content = digest([[corpus.fingerprint for corpus in corpora], cut])
        start = seed_of_source(experiment.seed, number, content, inputs.earlier)
        texts = [texts_of(objective, corpus, start.seed, caches[number], source.name) for corpus in corpora]
        by_source.append(SourceTexts(with_sizes(start, [len(epoch) for epoch in texts]), texts))
        train += corpora
        first_token += source.corpus.num_tokens
    ordered = _ordered(experiment, objective, by_source)
    automatic = {
        number: _validation_examples(
            objective, part, caches[number], f"the validation split of {sources.train[number].name}"
        )
        for number, part in split_off.items()
    }
    named = _unseen_sets(sources.eval, split, is_new=not (inputs.earlier and inputs.earlier.continues))
    eval_sets = _eval_sets(objective, sources.eval, inputs.files.cache, named)
    if automatic:
        eval_sets = {"": MixedValidation(automatic) if len(sources.train) > 1 else automatic[0]}
    return Data(
        sources=sources.train,
        whole=Corpus.of([shard for source in sources.train for shard in source.shards]),
        train=Corpus.join(train),
        left_out_tokens=left_out_tokens,
        validation=Corpus.join([*split_off.values(), *named.values()]),
        eval_sets=eval_sets,
        probe=sources.probe.examples if sources.probe else None,
        split=split,
        caches=caches,
        **ordered,
    )


def with_texts(data: Data, experiment: Experiment, objective: Objective, texts: Sequence[SourceTexts]) -> Data:
    """The same data, in another order."""
    return replace(data, **_ordered(experiment, objective, texts))


def _ordered(experiment: Experiment, objective: Objective, texts: Sequence[SourceTexts]) -> dict[str, Any]:
    """The fields of `Data` that follow from each source's texts."""
    by_source = [_joined([CorruptedTexts(objective, part, start.mask_seed) for part in own]) for start, own in texts]
    order = mixed([start.stream for start, _ in texts], experiment)
    weights = order.fractions if isinstance(order, Mixture) else [1.0]
    mean_length = sum(w * one.tokens_per_epoch / len(one) for w, one in zip(weights, by_source, strict=True))
    return {"texts": texts, "train_examples": _joined(by_source), "order": order, "mean_length": mean_length}


def _trained_epochs(source: Source, first_token: int, split: RunSplit) -> list[Corpus]:
    corpora = []
    for corpus in map(Corpus.of, source.epochs):
        corpora.append(corpus.without(within(split.split.left_out, first_token, corpus)))
        first_token += corpus.num_tokens
    if not (corpora := [corpus for corpus in corpora if corpus.num_tokens]):
        named = ["data.eval"] * bool(split.sources.eval) + ["data.probe"] * bool(split.sources.probe)
        raise UserError(
            f"data.train: nothing is left to train on in {source.name}, since all of its text is also in "
            f"{' or '.join(named) or 'the validation split of an earlier stage'}.",
            "Score on other text. Without data.eval, a part of data.train is split off."
            if named
            else "Give it other text, or set data.holdout: 0 to train on that text too.",
        )
    return corpora


def _unseen_sets(sources: Mapping[str, Source], split: RunSplit, is_new: bool) -> dict[str, Corpus]:
    corpora = {name: split.unseen_part(source.corpus) for name, source in sources.items()}
    for name in [name for name, corpus in corpora.items() if not corpus.num_tokens]:
        problem = f"data.eval: the model has already been trained on all of {sources[name].name}"
        if is_new:
            raise UserError(f"{problem}.", "Score on other text.")
        log.warning("%s, so that is not scored", problem)  # a run that exists must still resume
        del corpora[name]
    return corpora


def load_eval_sets(inputs: Inputs, ranks: Ranks = ALONE) -> dict[str, Examples]:
    """Those of `data.eval`, for inputs that do not train."""
    executor = Executor(ranks.rank / ranks.size)
    identify_files(inputs.files, ranks, executor)
    with ranks.together():
        sources = inputs.tokenized or tokenize(inputs, executor)
        return _eval_sets(inputs.objective, sources.eval, inputs.files.cache)


def _read_sources(inputs: Inputs, executor: Executor) -> Sources:
    probe = _probe_examples(inputs)  # its file is small, so a mistake in it is reported before the long work
    sources = tokenize(inputs, executor)
    if not inputs.chosen_tokenizer.is_resumed:
        for source in sources.train:
            refuse_unknown_text(source)
    return replace(sources, probe=probe)


def _eval_sets(
    objective: Objective, sources: Mapping[str, Source], cache: Cache, parts: Mapping[str, Corpus] | None = None
) -> dict[str, Examples]:
    """`parts` has what is scored of each set, if that is not all."""
    parts = {name: source.corpus for name, source in sources.items()} if parts is None else parts
    if isinstance(objective, Task) and objective.classes:
        for source in sources.values():
            objective.accept_labels(_labels_for(objective, source.shards, source.name, cache))
    return {name: _validation_examples(objective, part, cache, sources[name].name) for name, part in parts.items()}


def _probe_examples(inputs: Inputs) -> Probe | None:
    if not (group := inputs.files.probe):
        return None
    task = Classification(ObjectiveConfig(name="cls"), inputs.vocabulary, inputs.objective.max_length)
    options, cache = ReadOptions(needs_column="label", label_kind=task.needs.label_kind), inputs.files.cache
    files = replace(
        inputs.files, train=[group], eval={}, options=options, cleaning=Cleaning.of(DataConfig()), max_tokens=None
    )
    try:
        (source,) = tokenize(replace(inputs, files=files, objective=task), Executor()).train
        _learn_labels(task, [source], cache)
    except DataSettingNeeded as error:  # those settings do not apply to this file
        raise UserError(error.problem, "data.probe takes UTF-8 with a `text` and a class in `label`.") from None
    if source.corpus.num_documents < _FEWEST_TO_PROBE:
        raise UserError(f"data.probe: {source.name} has under {_FEWEST_TO_PROBE} records.", "Give it more.")
    return Probe(_validation_examples(task, source.corpus, cache, source.name), source.corpus)


def _learn_labels(task: Task, sources: Sequence[Source], cache: Cache) -> None:
    shards = [shard for source in sources for shard in source.shards]
    name = ", ".join(source.name for source in sources)
    if isinstance(task, QuestionAnswering):  # its labels are no classes
        task.learn_questions(Corpus.of(shards), name)
    else:
        task.learn_labels(_labels_for(task, shards, name, cache))


def _labels_for(task: Task, shards: Sequence[Shard], name: str, cache: Cache) -> Labels:
    return read_labels(shards, name, cache, may_be_empty=task.needs.label_kind == "classes")


def _refuse_single_texts_beside_pairs(sources: Sources) -> None:
    """A second text is optional, so a file that lacks its column would be accepted in silence."""
    compared = [source for source in (sources.train[0], *sources.eval.values()) if not source.corpus.is_preprocessed]
    by_kind = {
        any(TARGET in shard.layout and shard.layout[TARGET]["count"] for shard in source.shards): source.name
        for source in compared
    }
    if len(by_kind) > 1:
        raise UserError(
            f"{by_kind[True]} has pairs of texts, but {by_kind[False]} has no column with a second text.",
            "Give both files the same columns.",
        )


def _validation_examples(objective: Objective, corpus: Corpus, cache: Cache, name: str) -> Examples:
    return ValidationTexts(objective, texts_of(for_validation(objective), corpus, _EVAL_SEED, cache, name), _EVAL_SEED)


def texts_of(objective: Objective, corpus: Corpus, seed: int, cache: Cache, name: str) -> Texts:
    if corpus.is_preprocessed:
        return objective.texts(corpus, seed, cache)
    kinds = {"label" if LABEL_NAME in s.layout else "target" if TARGET in s.layout else None for s in corpus.shards}
    if objective.needs.column and (
        kinds != {objective.needs.column} or corpus.has_words != (objective.needs.label_kind == "tags")
    ):
        raise unmet_need(
            objective.config, f"a {objective.needs.column} for each text", "Prepare a table with this objective."
        )
    if objective.needs.sentences and any(SENTENCE_ENDS not in shard.layout for shard in corpus.shards):
        raise unmet_need(
            objective.config,
            "sentences, which the prepared store does not mark",
            "Prepare the text again with this objective.",
        )
    texts = objective.texts(corpus, seed, cache)
    if isinstance(texts, RecordTexts) and (count := texts.count_cut()):
        some = f"{count:,} of {len(texts):,}"
        log.warning("%s records in %s are cut to data.max_length, %d tokens", some, name, objective.max_length)
    if isinstance(texts, PairTexts) and texts.cut_share:
        some = f"About {max(texts.cut_share, 0.01):.0%} of the pairs in {name}"
        log.warning("%s have a text that is cut to data.max_length, %d tokens", some, objective.max_length)
    return texts


def _joined(parts: Sequence[Examples]) -> Examples:
    return parts[0] if len(parts) == 1 else JoinedExamples(parts)


def mixed(streams: Sequence[Stream], experiment: Experiment) -> Order:
    block = experiment.batch.sequences if experiment.objective.one_source_per_batch else None
    return mix(streams, experiment.data.weights, experiment.data.temperature, block or 1)
