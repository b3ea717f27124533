"""What `pretrain evaluate` and `pretrain.evaluate` score, and in which order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretrain.config.experiment import Experiment
from pretrain.evaluation.embedding_request import EmbeddingRequest, evaluate_embeddings
from pretrain.evaluation.pair_request import PairRequest
from pretrain.evaluation.standalone import evaluate, evaluate_pairs
from pretrain.models.given import GivenModel


@dataclass(frozen=True)
class Metrics:
    sets: dict[str, dict[str, float]]
    of_pairs: dict[str, Any]
    of_embeddings: dict[str, dict[str, Any]]

    def as_report(self) -> dict[str, Any]:
        """The metrics of a single set without a name are at the top, and those of named sets are under "sets"."""
        of_text: dict[str, Any] = self.sets.get("") or ({"sets": self.sets} if self.sets else {})
        return of_text | ({"minimal_pairs": self.of_pairs} if self.of_pairs else {}) | self.of_embeddings


def evaluate_requested(
    experiment: Experiment,
    pair_request: PairRequest,
    embedding_request: EmbeddingRequest,
    sample_bytes: int,
    inherit: Callable[[], bool],
    given: GivenModel | None = None,
    has_eval_data: bool = False,
) -> Metrics:
    """Every rank calls this.

    `inherit` gives the experiment its run's settings, and returns whether the objective is still to be detected. It is
    called only if text is scored, since pairs and embeddings need none of the run's data.
    """
    data, scoring = experiment.data, pair_request.scoring
    pairs, embedded = pair_request.read(data), embedding_request.read(data)
    of_embeddings = evaluate_embeddings(experiment, embedded, given, embedding_request.truncate_dim) if embedded else {}
    if not has_eval_data and (pair_request.is_alone(data) or embedding_request.is_alone(data)):
        return Metrics({}, evaluate_pairs(experiment, pairs, given, scoring) if pairs else {}, of_embeddings)
    finds_objective = inherit()
    return Metrics(*evaluate(experiment, sample_bytes, finds_objective, given, pairs, scoring), of_embeddings)
