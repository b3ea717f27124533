"""The kinds of task in a suite."""

from pretrain.scorecards.kinds.base import SuiteTask
from pretrain.scorecards.kinds.embeddings import RetrievalTask, SimilarityTask
from pretrain.scorecards.kinds.finetuning import FineTuningTask
from pretrain.scorecards.kinds.minimal_pairs import MinimalPairsTask

KINDS: dict[str, type[SuiteTask]] = {
    "train": FineTuningTask,
    "minimal_pairs": MinimalPairsTask,
    "similarity": SimilarityTask,
    "retrieval": RetrievalTask,
}
"""By the key that only a task of that kind has."""
