"""From sources to the examples that a run trains and is evaluated on, and their order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pretrain.config.experiment import Experiment
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.labels import label_names, refuse_unseen
from pretrain.data.store.shard import LABEL_NAME, SENTENCE_ENDS, TARGET
from pretrain.data.store.source import Source
from pretrain.data.stream.mixing import Mixture, Order
from pretrain.data.stream.order import Stream, derive_seed
from pretrain.data.stream.validation_split import hold_out
from pretrain.errors import UserError
from pretrain.objectives.base import Objective
from pretrain.objectives.examples import CorruptedTexts, Examples, HeldOutTexts
from pretrain.objectives.joined import JoinedExamples
from pretrain.objectives.task import Task
from pretrain.objectives.texts.preprocessed import StoredTexts
from pretrain.objectives.texts.records import RecordTexts
from pretrain.objectives.texts.windows import Texts
from pretrain.storage.cache import Cache

# Held-out masks do not follow the run's seed, so that the losses of different runs compare.
_EVAL_SEED = 0
_FEWEST_TO_PROBE = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    sources: Sequence[Source]
    whole: Corpus
    """data.train, before any part is held out."""
    train: Corpus
    held_out: Corpus
    train_examples: Examples
    eval_sets: Mapping[str, Examples]
    """By name. A lone set without one is under ""."""
    order: Order
    mean_length: float
    """An estimate of the tokens in an example, as the order draws them."""
    probe: Examples | None = None

    @property
    def eval_examples(self) -> Examples | None:
        return _joined(list(self.eval_sets.values())) if self.eval_sets else None


def build_data(
    experiment: Experiment,
    objective: Objective,
    sources: Sequence[Source],
    evaluation: Mapping[str, Source],
    cache: Cache,
) -> Data:
    if isinstance(objective, Task):
        _learn_labels(objective, sources, cache)
        _refuse_lone_texts_beside_pairs(sources, evaluation)
    train, set_aside = [], []
    streams, by_source = [], []
    for number, source in enumerate(sources):
        corpora = [Corpus.of(shards) for shards in source.epochs]
        if not evaluation:
            corpora[0], part = hold_out(corpora[0], experiment.data.holdout)
            set_aside += [(source.name, part)] if part.num_tokens else []
        seed = derive_seed("source", experiment.seed, number) if number else experiment.seed
        epochs = [CorruptedTexts(objective, _texts(objective, one, seed, cache, source.name), seed) for one in corpora]
        streams.append(Stream([len(epoch) for epoch in epochs], seed))
        by_source.append(_joined(epochs))
        train += corpora
    order = mixed(streams, experiment)
    shares = order.shares if isinstance(order, Mixture) else [1.0]
    automatic = [_held_out(objective, part, cache, f"the held-out part of {name}") for name, part in set_aside]
    return Data(
        sources=sources,
        whole=Corpus.of([shard for source in sources for shard in source.shards]),
        train=Corpus.join(train),
        held_out=Corpus.join([part for _, part in set_aside] + [source.corpus for source in evaluation.values()]),
        train_examples=_joined(by_source),
        eval_sets={"": _joined(automatic)} if automatic else held_out_sets(objective, evaluation, cache),
        order=order,
        mean_length=sum(share * one.tokens_per_epoch / len(one) for share, one in zip(shares, by_source, strict=True)),
    )


def held_out_sets(objective: Objective, sources: Mapping[str, Source], cache: Cache) -> dict[str, Examples]:
    if isinstance(objective, Task) and objective.classes:
        for source in sources.values():
            refuse_unseen(label_names(source.shards, cache), objective.known_labels, source.name)
    return {name: _held_out(objective, source.corpus, cache, source.name) for name, source in sources.items()}


def probe_examples(task: Task, source: Source, cache: Cache) -> Examples:
    _learn_labels(task, [source], cache)
    if source.corpus.num_documents < _FEWEST_TO_PROBE:
        raise UserError(f"data.probe: {source.name} has under {_FEWEST_TO_PROBE} records.", "Give it more.")
    return _held_out(task, source.corpus, cache, source.name)


def _learn_labels(task: Task, sources: Sequence[Source], cache: Cache) -> None:
    names = label_names([shard for source in sources for shard in source.shards], cache)
    task.learn_labels(names, ", ".join(source.name for source in sources))


def _refuse_lone_texts_beside_pairs(sources: Sequence[Source], evaluation: Mapping[str, Source]) -> None:
    """A second text is optional, so a file that lacks its column would be read without a word."""
    compared = [source for source in (sources[0], *evaluation.values()) if not source.corpus.is_ready_made]
    by_kind = {
        any(TARGET in shard.layout and shard.layout[TARGET]["count"] for shard in source.shards): source.name
        for source in compared
    }
    if len(by_kind) > 1:
        raise UserError(
            f"{by_kind[True]} has pairs of texts, but {by_kind[False]} has no column with a second text.",
            "Give both files the same columns.",
        )


def _held_out(objective: Objective, corpus: Corpus, cache: Cache, name: str) -> Examples:
    return HeldOutTexts(objective, _texts(objective, corpus, _EVAL_SEED, cache, name), _EVAL_SEED)


def _texts(objective: Objective, corpus: Corpus, seed: int, cache: Cache, name: str) -> Texts:
    if corpus.is_ready_made:
        return objective.stored_texts(StoredTexts(objective, corpus))
    kinds = {"label" if LABEL_NAME in s.layout else "target" if TARGET in s.layout else None for s in corpus.shards}
    if objective.needs_column and (
        kinds != {objective.needs_column} or corpus.has_words != (objective.label_kind == "tags")
    ):
        raise objective.refusal(f"a {objective.needs_column} for each text", "Prepare a table with this objective.")
    if objective.needs_sentences and any(SENTENCE_ENDS not in shard.layout for shard in corpus.shards):
        raise UserError(
            f"objective.name: {objective.config.name} needs sentences, which the prepared store does not mark.",
            "Prepare the text again with this objective.",
        )
    texts = objective.texts(corpus, seed, cache)
    if isinstance(texts, RecordTexts) and (count := texts.count_cut()):
        share = f"{count:,} of {len(texts):,}"
        log.warning("%s records in %s are cut to data.max_length, %d tokens", share, name, objective.max_length)
    return texts


def _joined(parts: Sequence[Examples]) -> Examples:
    return parts[0] if len(parts) == 1 else JoinedExamples(parts)


def mixed(streams: Sequence[Stream], experiment: Experiment) -> Order:
    if len(streams) == 1:
        return streams[0]
    if experiment.data.weights:
        return Mixture(streams, experiment.data.weights)
    return Mixture.by_temperature(streams, experiment.data.temperature or 1.0)
