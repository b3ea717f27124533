"""`pretrain prepare`: tokenizing and indexing a run's data ahead of the run."""

import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import torch

from pretrain.build.data import Data, load_data
from pretrain.build.inputs import Inputs, resolve_inputs
from pretrain.build.job import check_experiment, join_job
from pretrain.build.phases import for_finding_start, load_phases, resolve_phases
from pretrain.build.settings import resolve
from pretrain.build.starting_point import find_start
from pretrain.config.experiment import Experiment, as_list
from pretrain.config.phases import phases_of
from pretrain.data.executors.choice import executor_for
from pretrain.data.progress import ShowProgress
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.prepared import TARGET_TOKENIZER
from pretrain.data.store.source import Source
from pretrain.data.tasks import Executor
from pretrain.distributed import Ranks
from pretrain.errors import UserError, redact
from pretrain.objectives import objective_of
from pretrain.preparation.description import describe, removed_from
from pretrain.preparation.store_writing import Contents, check_destination, names_in, write_store, write_to_cache
from pretrain.storage.atomic import writing
from pretrain.storage.cache import Cache
from pretrain.storage.remote import is_url
from pretrain.tokenization.tokenizer import save_tokenizer


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """About `data.train`, before the validation split. With phases, about the distinct sources of them all."""

    records: int
    """Documents, or preprocessed examples."""
    tokens: int
    predictions: int | None
    """The stored masks of preprocessed examples. None for raw text."""
    fingerprint: str
    dropped: int
    """Records without a token."""
    skipped: int
    """Bad records, with data.skip_bad_records."""
    removed: dict[str, int]
    """Documents by reason: "empty", "bad", and each step of data.filters and data.dedup."""
    unknown_share: float
    stores: list[str]
    """A folder for each source. As data.train, they take the place of the sources."""
    description: str = field(repr=False)


def prepare(
    experiment: Experiment,
    output: str | Path | None = None,
    *,
    executor: str = "local",
    workers: int | None = None,
    sbatch: Mapping[str, object] | None = None,
) -> Prepared:
    """Tokenize and index the experiment's data into the cache, where `train` finds it. Ranks share the work.

    `output` is a folder or a URL for the prepared store, which otherwise stays in the cache. It has nothing to do with
    `experiment.output`, which is the run's folder.

    `executor` is "local" or "slurm", and `workers` the number of its processes or jobs. `sbatch` has options for those
    jobs by their long names, as in `{"partition": "cpu", "time": "4:00:00"}`.
    """
    experiment = check_experiment(experiment)
    keys = [_source_keys(phase.experiment) for phase in phases_of(experiment)]
    with join_job(None, experiment.hang_timeout, sys.stderr) as job:
        ranks, stores = job.ranks, []
        with ranks.together():
            locations = _locations(experiment, len(set(chain(*keys))), str(output)) if output and ranks.is_main else []
        with executor_for(experiment.data, ranks, job.console.show_progress, executor, workers, sbatch) as running:
            loaded = _load(experiment, str(output) if locations else None, ranks, running)
            with ranks.together():
                _ = [
                    data.record for _, data in loaded
                ]  # the run then finds its sample of the text in the cache or store
        sources: dict[str, Source] = {}
        indexes: defaultdict[str, dict[str, Path]] = defaultdict(dict)
        for own, (_, data) in zip(keys, loaded, strict=True):
            for number, key in enumerate(own):
                sources.setdefault(key, data.sources[number])
                indexes[key] |= data.indexes(number)
        with ranks.together():
            if ranks.is_main:
                stores = _write_stores(sources, indexes, loaded[0][0], locations, job.console.show_progress)
        stores = ranks.broadcast(stores)
    by_key, whole = (
        dict(zip(sources, stores, strict=True)),
        Corpus.of([*chain(*(one.shards for one in sources.values()))]),
    )
    descriptions = [
        f"Phase {phase.name}\n" * bool(phase.name) + describe(data, inputs.tokenizer, [by_key[key] for key in own])
        for phase, own, (inputs, data) in zip(phases_of(experiment), keys, loaded, strict=True)
    ]
    stats = [shard.stats for source in sources.values() for shard in source.shards]
    predictions = [one.predictions for one in stats if one.predictions is not None]
    return Prepared(
        records=whole.num_documents,
        tokens=whole.num_tokens,
        predictions=sum(predictions) if predictions else None,
        fingerprint=whole.fingerprint,
        dropped=sum(one.dropped for one in stats),
        skipped=sum(one.skipped for one in stats),
        removed=removed_from(sources.values()),
        unknown_share=sum(one.unknown for one in stats) / whole.num_tokens,
        stores=stores,
        description="\n\n".join(descriptions),
    )


def _load(experiment: Experiment, store: str | None, ranks: Ranks, executor: Executor) -> list[tuple[Inputs, Data]]:
    """For each phase. Their lengths decide how phases divide a source, so those need the settings of a whole run."""
    if not experiment.phases:
        inputs = resolve_inputs(experiment, find_start(experiment, ranks), ranks, store=store)
        return [(inputs, load_data(experiment, inputs, ranks, executor))]
    phases, settings = phases_of(experiment), []
    for phase in phases:
        with ranks.together(), phase.naming_errors():
            settings.append(resolve(phase.experiment, ranks, fastest=torch.float32))
    start = find_start(for_finding_start(phases, settings[0].experiment), ranks)
    plan = load_phases(resolve_phases(phases, settings, start, ranks, store=store), ranks, executor)
    return [(one.inputs, data) for one, data in zip(plan.phases, plan.data([], ranks), strict=True)]


def _source_keys(experiment: Experiment) -> list[str]:
    """Equal for the sources of two phases if one store serves both."""
    data, needs = experiment.data, objective_of(experiment.objective).needs
    reading = replace(data, train=[], weights=None, temperature=None, eval=[], probe=None, max_length=None)
    entries = as_list(data.train)
    sources = [[entry] for entry in entries] if entries and (data.weights or data.temperature) else [entries]
    return [
        repr((source, sources[:number].count(source), reading, needs.sentences, needs.column, needs.label_kind))
        for number, source in enumerate(sources)
    ]


def _locations(experiment: Experiment, count: int, output: str) -> list[str]:
    """One for each source. They are checked before the long work, as far as they can be."""
    data, top = experiment.data, _whole_name(output)
    if experiment.output and f"{top}/".startswith(f"{_whole_name(experiment.output)}/"):
        raise UserError(
            f"--output: {top} is the run's folder, or lies in it.",
            "For prepare, --output names the prepared store. Name another folder, or leave the flag out.",
        )
    if f"{top}/".startswith(f"{_whole_name(str(Cache(data.cache).folder))}/"):
        raise UserError(f"--output: {top} lies in the cache, which may be deleted.", "Name another folder.")
    names = [f"source-{number}" for number in range(count)]
    if count > 1 and not all(name in names or re.fullmatch(r"\.source-.*\.partial", name) for name in names_in(top)):
        raise UserError(f"--output: {top} holds other things than these sources' stores.", "Name a new folder.")
    locations = [f"{top}/{name}" for name in names] if count > 1 else [top]
    for location in locations:
        check_destination(location)
    return locations


def _whole_name(location: str) -> str:
    return location.rstrip("/") if is_url(location) else str(Path(location).expanduser().resolve())


def _write_stores(
    sources: Mapping[str, Source],
    indexes: Mapping[str, dict[str, Path]],
    inputs: Inputs,
    locations: Sequence[str],
    show: ShowProgress,
) -> list[str]:
    cache = inputs.files.cache
    with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as scratch:
        save_tokenizer(inputs.tokenizer, Path(scratch, "tokenizer"))
        if inputs.target_tokenizer is not None:
            save_tokenizer(inputs.target_tokenizer, Path(scratch, TARGET_TOKENIZER))
        saved = {path.relative_to(scratch).as_posix(): path for path in Path(scratch).rglob("*") if path.is_file()}
        contents = [
            Contents(source.epochs, inputs.vocabulary, saved | indexes[key], source.removed, source.cleaning)
            for key, source in sources.items()
        ]
        if not locations:
            pairs = zip(sources.values(), contents, strict=True)
            return [
                str(source.store.absolute()) if source.store else write_to_cache(one, cache) for source, one in pairs
            ]
        for location, one in zip(locations, contents, strict=True):
            check_destination(location, one)
        for location, one in zip(locations, contents, strict=True):
            write_store(one, location, cache, show)
    return list(map(redact, locations))
