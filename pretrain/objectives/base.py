"""What an objective is: a way from a corpus to examples, and from a model to logits for their targets."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.config import ObjectiveConfig
from pretrain.data.corpus import Corpus
from pretrain.data.tokenizer import Vocabulary
from pretrain.models.batch import Example, PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.storage.cache import Cache


class Examples(Protocol):
    """An epoch's examples. Each is a function of the seed, its index and the epoch alone."""

    tokens_per_epoch: float
    """An estimate, for the summary."""

    def __len__(self) -> int: ...

    def length(self, index: int, epoch: int) -> int:
        """Every rank asks this for the whole batch, to divide it, and then builds its own share only."""

    def build(self, index: int, epoch: int) -> Example: ...


class Objective(ABC):
    terms: ClassVar[tuple[str, ...]]
    """The loss terms. The loss is the sum of their means."""
    default_model: ClassVar[str] = "bert-tiny"
    needs_sentences: ClassVar[bool] = False
    shortest: ClassVar[int]
    """The least `data.max_length`."""

    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary, max_length: int) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.max_length = max_length

    @classmethod
    @abstractmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        """The stock class to train and export. Raises UserError if the family has none."""

    @abstractmethod
    def examples(self, corpus: Corpus, seed: int, cache: Cache) -> Examples: ...

    @abstractmethod
    def predict(self, model: PackedModel, batch: PackedBatch) -> dict[str, torch.Tensor]:
        """For each term, a row of logits per label. Calls the same modules even when there is no label."""

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.float(), labels, reduction="sum")

    def filler(self) -> Example:
        """Stands in when a rank has fewer sequences than micro-batches. It has no labels."""
        return Example(np.array([self.vocabulary.cls_id, self.vocabulary.sep_id]))
