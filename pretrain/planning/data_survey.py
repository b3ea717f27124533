"""What a plan knows of the data: all of it if that is quick, else what a sample shows, else nothing."""

import copy
import functools
import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pretrain.build.data import Data, learn_classes, load_data, mixed
from pretrain.build.few_examples import draw_settings
from pretrain.build.inputs import Inputs, resolve_inputs
from pretrain.build.room import store_bytes
from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import DataConfig, Experiment, as_list
from pretrain.config.phases import Phase
from pretrain.data.cleaning import Cleaning
from pretrain.data.file_patterns import find_files
from pretrain.data.files import DataFile, LocalFile, UrlFile
from pretrain.data.readers.base import ReadOptions
from pretrain.data.readers.examples import Conventions
from pretrain.data.store.bundles import is_store
from pretrain.data.stream.mixing import Mixture, Order
from pretrain.data.stream.order import Stream
from pretrain.errors import PretrainError, UserError
from pretrain.objectives import objective_of
from pretrain.planning import samples
from pretrain.planning.preparing import Work
from pretrain.planning.stopwatches import SampleCleaner, TimedExecutor
from pretrain.storage.cache import Cache, digest
from pretrain.storage.remote import stage
from pretrain.tokenization.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Survey:
    inputs: Inputs
    basis: Literal["counted", "sampled", "assumed"]
    mean_length: float
    order: Order | None
    notes: list[str]
    work: Work | None
    data: Data | None = None
    """All of it, or the sample."""


@dataclass(frozen=True)
class Origin:
    """Where a phase's model and tokenizer come from."""

    start: StartingPoint
    phases: Sequence[Phase]
    first: Survey | None
    """For a later phase, the first one's."""

    def inputs(self, experiment: Experiment, cache: Cache | None = None) -> Inputs:
        # A tokenizer of made-up text could not read a later phase's real text.
        files = self.first.inputs.files if self.first and self.first.basis != "assumed" else None
        inputs = resolve_inputs(experiment, self.start, cache=cache, first_files=files, phases=self.phases)
        if not self.first:
            return inputs
        inputs.config.vocab_size = self.first.inputs.config.vocab_size
        return replace(inputs, chosen_tokenizer=replace(inputs.chosen_tokenizer, is_trained_here=False))


class _Part(NamedTuple):
    """Of the sample, for one source."""

    files: Sequence[DataFile]
    fraction: float | None
    cleaner: SampleCleaner | None = None


class _NotCached(Exception):
    pass


class _ReadOnlyCache(Cache):
    """Makes nothing that takes reading or fetching a corpus."""

    def _make(self, path: Path, make: Callable[[Path], object], wait: bool) -> Path:
        if path.parts[-3] not in ("indexes", "classes", "folders", "checksums") and not self._is_intact(path):
            raise _NotCached
        return super()._make(path, make, wait)


def survey(experiment: Experiment, origin: Origin, scratch: Path) -> Survey:
    experiment = copy.deepcopy(experiment)
    data, cleaning = experiment.data, Cleaning.of(experiment.data)
    data.holdout, data.eval = 0.0 if data.eval else data.holdout, []
    entries = as_list(data.train)
    groups = [[entry] for entry in entries] if entries and (data.weights or data.temperature) else [entries]
    try:
        sources = [find_files(group, "data.train", Cache(data.cache).folder) for group in groups]
        is_small = samples.is_small(everything := [file for files in sources for file in files])
    except PretrainError as error:
        found, sizes = _assumed(experiment, origin, scratch, error, len(groups), []), dict.fromkeys(entries, 0)
    else:
        found = _of_files(experiment, origin, scratch, groups, sources, is_small, cleaning)
        sizes = {file.address: file.size for file in everything}
    if found.work:
        found.work.read = {digest([name, cleaning.settings, data.max_tokens]): size for name, size in sizes.items()}
    return found


def _of_files(
    experiment: Experiment,
    origin: Origin,
    scratch: Path,
    groups: Sequence[list[str]],
    sources: Sequence[Sequence[DataFile]],
    is_small: bool,
    cleaning: Cleaning,
) -> Survey:
    data, cache = experiment.data, Cache(experiment.data.cache)
    everything = [file for files in sources for file in files]
    trims_store = bool(data.max_tokens) and any(map(is_store, everything))
    if _is_prepared(everything) and not trims_store:
        return _counted(experiment, origin, Cache(scratch / "cache"), checks_stores=False)
    # A draw from a sample could not be scaled up.
    draws_here = draw_settings(data) and all(isinstance(file, LocalFile) for file in everything)
    if (is_small or draws_here) and not trims_store:
        return _counted(experiment, origin, cache)
    # Only a download could tell whether a file without a version is in the cache.
    if all(isinstance(file, LocalFile) or file.file.version for file in everything):
        with suppress(_NotCached, UserError):  # such as a disk without room. A wrong setting comes up again.
            return _counted(experiment, origin, _ReadOnlyCache(data.cache))
    needs = objective_of(experiment.objective).needs
    options = replace(ReadOptions.of(data, needs.column, needs.label_kind), fields=cleaning.fields)
    conventions = functools.cache(lambda: _conventions(experiment, origin, scratch))
    train: list[str] = []
    parts: list[_Part] = []
    try:
        for number, (group, files) in enumerate(zip(groups, sources, strict=True)):
            if _is_prepared(files):
                train, parts = train + group, [*parts, _Part(files, 1.0)]
                continue
            folder = scratch / f"source{number}"
            cleaner = SampleCleaner(cleaning, scratch / f"signatures{number}", cache) if cleaning else None
            with cleaner or nullcontext():
                fraction = samples.SourceSample(folder, options, cleaner, conventions).write(files)
            parts.append(_Part(files, fraction, cleaner))
            named = [str(path) for path in sorted(folder.iterdir()) if path.suffix != ".idx"]
            train += [str(folder)] if len(groups) > 1 else named  # in a mixture, an entry is a source
        sample = replace(data, train=train, holdout=0.0, cache=str(scratch / "cache"), probe=None)
        sample = replace(sample, filters=[], dedup="none", max_tokens=None)  # they are accounted for
        sample = replace(sample, examples_per_class=None, max_examples=None)
        found = _sampled(replace(experiment, data=sample), origin, parts, data.max_tokens, cleaning)
        found.notes.extend(
            f"An epoch is taken to have all records. A sample ignores {key}." for key in draw_settings(data)
        )
        return found
    except PretrainError as error:
        _use_tokenizer_of_store(experiment, origin, everything)
        return _assumed(experiment, origin, scratch, error, len(groups), everything)


def _is_prepared(files: Sequence[DataFile]) -> bool:
    return all(is_store(file) and isinstance(file, LocalFile) for file in files)


def _counted(experiment: Experiment, origin: Origin, cache: Cache, checks_stores: bool = True) -> Survey:
    inputs, executor = origin.inputs(experiment, cache), TimedExecutor()
    inputs = replace(inputs, files=replace(inputs.files, checks_stores=checks_stores))
    inputs = learn_classes(inputs, executor=executor)
    read = load_data(experiment, inputs, executor=executor)
    stored = sum(_stored_bytes(read, number, cache) for number in range(len(read.sources)))
    work = Work(executor.seconds, stored, is_done=checks_stores)
    return Survey(inputs, "counted", read.mean_length, read.order, [], work, read)


def _stored_bytes(read: Data, source: int, cache: Cache) -> int:
    """A store on this host's disks is used where it is."""
    paths = {*(shard.path for shard in read.sources[source].shards), *read.indexes(source).values()}
    return sum(path.stat().st_size for path in paths if path.is_relative_to(cache.folder))


def _sampled(
    sample: Experiment, origin: Origin, parts: Sequence[_Part], max_tokens: int | None, cleaning: Cleaning
) -> Survey:
    counted = _counted(sample, origin, cache := Cache(sample.data.cache), checks_stores=False)
    inputs, read = counted.inputs, counted.data
    assert read and counted.work
    sizes = [source.corpus.num_tokens for source in read.sources]
    scales = [
        min(1 / part.fraction if part.fraction else math.inf, max_tokens / size if max_tokens else math.inf)
        for part, size in zip(parts, sizes, strict=True)
    ]
    order = work = None
    if math.inf not in scales:
        streams = read.order.streams if isinstance(read.order, Mixture) else [read.order]
        lengths = [round(one.position_after(1) * scale) for one, scale in zip(streams, scales, strict=True)]
        order = mixed([Stream(max(1, length), 0) for length in lengths], sample)
        work = _scaled_work(read, counted.work.core_seconds, parts, scales, cache)
        work.are_streamed = bool(max_tokens)
    basis = "is scaled up from" if order else "is unknown, since its server does not give it. Lengths are those of"
    notes = [f"The data's size {basis} a sample of {read.whole.num_tokens:,} tokens. `prepare` counts it."]
    if max_tokens and not all(part.fraction for part in parts):
        notes.append("A source whose server gives no size is taken to reach data.max_tokens.")
    if cleaners := [part.cleaner for part in parts if part.cleaner]:
        notes += _cleaning_notes(cleaning, cleaners, max_tokens)
    if inputs.objective.needs.column and inputs.objective.needs.label_kind in ("class", "classes", "tags"):
        notes.append("The classes are taken to be those in the sample.")
    return Survey(inputs, "sampled", read.mean_length, order, notes + _full_vocabulary(inputs, sample), work, read)


def _scaled_work(read: Data, seconds: float, parts: Sequence[_Part], scales: Sequence[float], cache: Cache) -> Work:
    """The sample's sources divide its time by their tokens."""
    work = Work(0.0, 0.0, files=[file for part in parts for file in part.files if not is_store(file)])
    tokens = [0 if source.stores else source.corpus.num_tokens for source in read.sources]
    for number, (source, part, scale) in enumerate(zip(read.sources, parts, scales, strict=True)):
        work.core_seconds += scale * seconds * tokens[number] / max(sum(tokens), 1)
        work.stored_bytes += scale * _stored_bytes(read, number, cache)
        if source.stores and scale < 1:  # a budget copies its part of a store
            work.stored_bytes += scale * sum(shard.path.stat().st_size for shard in source.shards)
        if part.cleaner:
            work.core_seconds += scale * part.cleaner.seconds
            work.signature_bytes += scale * part.cleaner.signature_bytes
    return work


def _cleaning_notes(cleaning: Cleaning, cleaners: Sequence[SampleCleaner], max_tokens: int | None) -> list[str]:
    notes, seen, kept = [], sum(one.seen for one in cleaners), sum(one.kept for one in cleaners)
    if cleaning.filters_only():
        notes.append(f"data.filters keep {kept:,} of the sample's {seen:,} documents.")
    if cleaning.dedups:
        effect = "more text is read to reach data.max_tokens" if max_tokens else "the data will be smaller"
        notes.append(f"A sample cannot show what data.dedup removes. With duplicates, {effect}.")
    return notes


def _use_tokenizer_of_store(experiment: Experiment, origin: Origin, files: Sequence[DataFile]) -> None:
    """As training would, but without fetching the shards."""
    store = next(filter(is_store, files), None)
    if isinstance(store, UrlFile) and not experiment.tokenizer.name and not origin.start.folder:
        experiment.tokenizer.name = f"{store.address.rpartition('/')[0]}/tokenizer"


def _assumed(
    experiment: Experiment,
    origin: Origin,
    scratch: Path,
    cause: PretrainError,
    num_sources: int,
    files: Sequence[DataFile],
) -> Survey:
    inputs, notes = _without_data(experiment, origin, scratch)
    notes.insert(0, f"The data is not counted, and every sequence is taken to be full. {cause.problem}")
    data, length, order, work = experiment.data, inputs.objective.max_length, None, None
    if files and all(map(is_store, files)):
        with suppress(PretrainError):
            work = Work(0.0, sum(store_bytes(file) for file in files if isinstance(file, UrlFile)))
    elif data.max_tokens:
        order = mixed([Stream(-(-data.max_tokens // length), 0)] * num_sources, experiment)
        id_bytes = np.min_scalar_type(max(inputs.config.vocab_size - 1, 1 << 8)).itemsize
        work = Work(0.0, num_sources * data.max_tokens * id_bytes, is_timed=False)
        notes.append("Each source is taken to reach data.max_tokens.")
    return Survey(inputs, "assumed", length, order, notes, work)


def _conventions(experiment: Experiment, origin: Origin, scratch: Path) -> Conventions:
    inputs, _ = _without_data(experiment, origin, scratch)
    if inputs.chosen_tokenizer.is_trained_here:
        raise UserError("It is tokenized already, so it needs its tokenizer in tokenizer.name.")
    tokenizer, objective = inputs.tokenizer, experiment.objective.name
    return Conventions(inputs.vocabulary, tokenizer.get_vocab(), tokenizer.unk_token_id, objective, None, tokenizer)


def _without_data(experiment: Experiment, origin: Origin, scratch: Path) -> tuple[Inputs, list[str]]:
    experiment, notes = copy.deepcopy(experiment), []
    stand_in, tokenizer = scratch / "stand-in.jsonl", experiment.tokenizer
    stand_in.write_text(json.dumps({"text": "a", "target": "a", "label": "a"}) + "\n")
    if tokenizer.name:
        try:
            name = stage(tokenizer.name, "tokenizer.name", Cache(experiment.data.cache))
            load_tokenizer(name, tokenizer.lowercase, tokenizer.kind)
        except UserError as error:
            notes.append(f"The tokenizer is not available. {error.problem}")
            tokenizer.name = None
    if not tokenizer.name:
        tokenizer.kind = tokenizer.lowercase = None
    length = experiment.data.max_length
    experiment.data = DataConfig(train=str(stand_in), max_length=length, cache=str(scratch / "cache"))
    inputs = origin.inputs(experiment)
    return inputs, notes + _full_vocabulary(inputs, experiment)


def _full_vocabulary(inputs: Inputs, experiment: Experiment) -> list[str]:
    """A sample yields fewer pieces than the corpus will."""
    if not inputs.chosen_tokenizer.is_trained_here:
        return []
    if experiment.tokenizer.kind != "char":
        inputs.config.vocab_size = max(inputs.config.vocab_size, experiment.tokenizer.vocab_size)
    return [f"The vocabulary is taken to have {inputs.config.vocab_size:,} pieces."]
