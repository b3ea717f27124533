"""Doing a run's work on its data ahead of the run."""

import sys
from dataclasses import dataclass

from pretrain import distributed
from pretrain.config import Experiment
from pretrain.experiment_files import checked_copy
from pretrain.training.console import Console
from pretrain.training.inputs import Inputs
from pretrain.training.origin import Origin
from pretrain.training.validation import validate


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """About `data.train`, before any part is held out."""

    records: int
    tokens: int
    fingerprint: str


def prepare(experiment: Experiment) -> Prepared:
    """Tokenize and index the experiment's data into the cache, where `train` finds it. Ranks share the work."""
    experiment = checked_copy(experiment)
    validate(experiment)
    ranks = distributed.join("cpu")
    with Console(sys.stderr, ranks.is_main):
        origin = Origin.of_new_run(experiment, ranks)
        with ranks.together():
            corpus = Inputs(experiment, origin.model_name, origin.folder).read_data(ranks.rank, ranks.size).whole
    return Prepared(records=corpus.num_documents, tokens=corpus.num_tokens, fingerprint=corpus.fingerprint)
