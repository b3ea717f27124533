"""Doing a run's work on its data ahead of the run."""

import sys
from dataclasses import dataclass, field

from pretrain import distributed
from pretrain.build.inputs import Inputs
from pretrain.build.starting_point import StartingPoint
from pretrain.config.experiment import Experiment
from pretrain.config.parsing import checked_copy
from pretrain.config.validation import validate
from pretrain.data.store.prepared import write_store
from pretrain.distributed.timeouts import hang_seconds
from pretrain.distributed.watchdog import watched
from pretrain.metrics.console import Console
from pretrain.preparation.description import describe
from pretrain.runs.mount_checks import check_cache_mount
from pretrain.storage.cache import Cache


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """About `data.train`, before any part is held out."""

    records: int
    """Documents, or ready-made examples."""
    tokens: int
    predictions: int | None
    """The stored masks of ready-made examples. None for raw text."""
    fingerprint: str
    dropped: int
    """Records without a token."""
    skipped: int
    """Bad records, with data.skip_bad_records."""
    unknown_share: float
    stores: list[str]
    """A folder for each source. As data.train, they take the place of the sources."""
    description: str = field(repr=False)


def prepare(experiment: Experiment) -> Prepared:
    """Tokenize and index the experiment's data into the cache, where `train` finds it. Ranks share the work."""
    experiment = checked_copy(experiment)
    validate(experiment)
    hang_timeout = hang_seconds(experiment.hang_timeout)
    ranks = distributed.join("cpu", hang_timeout)
    with Console(sys.stderr, ranks.is_main) as console, watched(ranks, hang_timeout, console.write_to_file):
        check_cache_mount(experiment.data.cache, ranks)
        origin = StartingPoint.of_new_run(experiment, ranks)
        with ranks.together():
            inputs = Inputs(experiment, origin.model_name, origin.folder)
            data = inputs.read_data(ranks.rank, ranks.size, console.show_progress)
            cache = Cache(experiment.data.cache)
            tokenizers = inputs.tokenizer, inputs.vocabulary, cache, inputs.target_tokenizer
            folders = [source.store or write_store(source.epochs, *tokenizers) for source in data.sources]
    stores = [str(folder.absolute()) for folder in folders]
    notes = [shard.notes for source in data.sources for shard in source.shards]
    predictions = [one.predictions for one in notes if one.predictions is not None]
    return Prepared(
        records=data.whole.num_documents,
        tokens=data.whole.num_tokens,
        predictions=sum(predictions) if predictions else None,
        fingerprint=data.whole.fingerprint,
        dropped=sum(one.dropped for one in notes),
        skipped=sum(one.skipped for one in notes),
        unknown_share=sum(one.unknown for one in notes) / data.whole.num_tokens,
        stores=stores,
        description=describe(data, inputs.tokenizer, stores),
    )
