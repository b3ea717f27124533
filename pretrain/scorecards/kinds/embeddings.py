"""Similarity and retrieval, by a model's embeddings as they are. One without pooling of its own gets the mean."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from pretrain.build.embedding_sets import EmbeddingSets, read_retrieval, read_similarity, retrieval_files
from pretrain.config.experiment import as_list
from pretrain.config.objective_settings import EMBEDDING_KEYS
from pretrain.conversion.carried_files import read_carried_files
from pretrain.errors import UserError
from pretrain.evaluation.embedding_request import evaluate_embeddings
from pretrain.scorecards.kinds.base import NAMES_FILES, FindRecords, Scoring, Split, SuiteTask
from pretrain.scorecards.kinds.zero_shot import ZeroShotScoring, without_training
from pretrain.scorecards.models import Model
from pretrain.scorecards.records import Metrics
from pretrain.storage.cache import digest
from pretrain.trials.trial import Trial

_DATA_KEYS = ("max_length", "text_column", "target_column", "label_column")


@dataclass(kw_only=True)
class _EmbeddingTask(SuiteTask):
    truncate_dim: int | None = None
    metric: ClassVar[str]

    def prepare(self, split: Split) -> None:
        given, self.experiment = self.experiment.objective, without_training(self.experiment, *_DATA_KEYS)
        own = {key: getattr(given, key) for key in EMBEDDING_KEYS}
        self.experiment.objective = replace(self.experiment.objective, name="contrastive", **own)
        self.sets = self.read(split)

    @abstractmethod
    def read(self, split: Split) -> EmbeddingSets: ...

    def scoring(self, model: Model, split: Split, find_records: FindRecords, scratch: Path) -> Scoring:
        return _EmbeddingScoring(self, model, split, find_records, scratch)


@dataclass(kw_only=True)
class SimilarityTask(_EmbeddingTask):
    similarity: list[str] | str = field(metadata=NAMES_FILES)
    validation: list[str] | str = field(default_factory=list, metadata=NAMES_FILES)
    metric = "spearman"

    def read(self, split: Split) -> EmbeddingSets:
        return EmbeddingSets(similarity=read_similarity(self._file(split), self.experiment.data, "similarity"))

    def contents(self, split: Split) -> dict[str, Any]:
        return {"similarity": self.identities_of(self._file(split), "similarity")}

    def _file(self, split: Split) -> str:
        return _only(self.similarity, "similarity") if split == "test" else _only(self.validation, "validation")


@dataclass(kw_only=True)
class RetrievalTask(_EmbeddingTask):
    retrieval: list[str] | str = field(metadata=NAMES_FILES)
    metric = "ndcg_at_10"

    def read(self, split: Split) -> EmbeddingSets:
        return EmbeddingSets(retrieval=read_retrieval(self._files(split)[-1], self.experiment.data, "retrieval"))

    def contents(self, split: Split) -> dict[str, Any]:
        return {"retrieval": self.identities_of(self._files(split), "retrieval")}

    def _files(self, split: Split) -> list[str]:
        path = Path(_only(self.retrieval, "retrieval"))
        if split == "test":
            return retrieval_files(str(path), "retrieval")
        return retrieval_files(str(path.parent.parent if path.is_file() else path), "retrieval", "dev")


class _EmbeddingScoring(ZeroShotScoring):
    def __init__(
        self, task: _EmbeddingTask, model: Model, split: Split, find_records: FindRecords, scratch: Path
    ) -> None:
        files = read_carried_files(model.folder) if model.folder else {}  # which hold its pooling and its prompts
        method = digest([task.truncate_dim, {name: content.hex() for name, content in files.items()}])
        super().__init__(task, model, split, find_records, scratch, method)
        self._task = task

    @property
    def metric(self) -> str:
        return self._task.metric

    def work(self) -> Callable[[Trial], Metrics]:
        return functools.partial(_score, self._task.sets, self._task.truncate_dim)

    def entry(self, split: Split) -> str:
        return split


def _only(entries: list[str] | str, key: str) -> str:
    if len(named := as_list(entries)) != 1:
        raise UserError(f"{key} has {len(named) or 'no'} entries.", "Name one.")
    return named[0]


def _score(sets: EmbeddingSets, truncate_dim: int | None, trial: Trial) -> Metrics:
    (metrics,) = evaluate_embeddings(replace(trial.experiment, output=None), sets, None, truncate_dim).values()
    return metrics
