"""`pretrain evaluate --similarity` and `--retrieval`: what is asked for, and scoring any encoder on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pretrain.build.embedding_sets import EmbeddingSets, read_retrieval, read_similarity
from pretrain.build.length import length_limit, trained_length
from pretrain.config.experiment import DataConfig, Experiment, ObjectiveConfig, TeacherConfig
from pretrain.config.objective_settings import EMBEDDING_KEYS
from pretrain.errors import UserError
from pretrain.evaluation.embeddings import Embedder, embedding_metrics
from pretrain.evaluation.loading import SHORT_LENGTH, finding_weights, load, start_evaluator
from pretrain.models.given import GivenModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbeddingRequest:
    """The flags take the place of the experiment's keys of the same names."""

    similarity: str | None
    retrieval: str | None
    truncate_dim: int | None

    def read(self, data: DataConfig) -> EmbeddingSets:
        if not (self.similarity or self.retrieval):
            sets = EmbeddingSets.of_run(data)
            if self.truncate_dim and not sets:
                raise UserError(
                    "truncate_dim is set, but no embeddings are scored.", "Add --similarity or --retrieval."
                )
            return sets
        own = DataConfig(cache=data.cache) if data.train or data.eval else data  # else its columns are those of these
        return EmbeddingSets(
            read_similarity(self.similarity, own, "--similarity") if self.similarity else None,
            read_retrieval(self.retrieval, own, "--retrieval") if self.retrieval else None,
        )

    def is_alone(self, data: DataConfig) -> bool:
        """Whether no text is scored. An experiment file that also names training data asks for both."""
        has_keys = (data.similarity or data.retrieval) and not data.train
        return not data.eval and bool(self.similarity or self.retrieval or has_keys)


def evaluate_embeddings(
    experiment: Experiment, sets: EmbeddingSets, given: GivenModel | None = None, truncate_dim: int | None = None
) -> dict[str, dict[str, Any]]:
    """The metrics of `model.name`, under "similarity" and "retrieval". Every rank calls this."""
    with embedder_of(experiment, given, truncate_dim) as embedder:
        sizes = [len(one.scores) for one in [sets.similarity] if one]
        sizes += [len(one.queries) + len(one.documents) for one in [sets.retrieval] if one]
        embedder.ranks.require_same({"the number of texts to embed": sizes}, "Give every host the same files.")
        return embedding_metrics(embedder, sets)


@contextmanager
def embedder_of(
    experiment: Experiment, given: GivenModel | None = None, truncate_dim: int | None = None
) -> Iterator[Embedder]:
    """Any head is left out, and none of the run's data is looked at."""
    own, length = experiment.objective, experiment.data.max_length
    objective = ObjectiveConfig(name="contrastive", **{key: getattr(own, key) for key in EMBEDDING_KEYS})
    given = given and GivenModel(given.model.base_model, trains=False)
    data = DataConfig(cache=experiment.data.cache, max_length=length or SHORT_LENGTH)
    experiment = replace(experiment, objective=objective, data=data, teacher=TeacherConfig(), phases=[])
    with finding_weights(experiment) as (experiment, start, ranks):
        loaded = load(experiment, start, ranks, given)
        inputs, embedding = loaded.inputs, loaded.inputs.embedding
        assert embedding
        if (truncate_dim or 0) > (width := inputs.config.hidden_size):
            raise UserError(f"truncate_dim is {truncate_dim}, but an embedding has {width} dimensions.", "Lower it.")
        length = length or embedding.max_length or trained_length(inputs.tokenizer, start)
        inputs.objective.max_length = length = min(length, length_limit(inputs.model_class, inputs.config))
        log.info("Embedding texts of up to %d tokens, with %s", length, embedding.describe())
        with start_evaluator(loaded, ranks) as evaluator:
            yield Embedder(evaluator, inputs.tokenizer, replace(embedding, max_length=length), truncate_dim)
