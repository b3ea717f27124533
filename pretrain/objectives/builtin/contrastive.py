"""InfoNCE: each query must pick its own positive among all the documents of the global batch, by cosine similarity."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
import transformers
from scipy import sparse
from torch.nn import functional

from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.data.store.corpus import Corpus
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.embedding import Embedding, pooled_states
from pretrain.models.packed import PackedModel
from pretrain.objectives.base import Objective
from pretrain.objectives.head import BareHead, Predictions
from pretrain.objectives.needs import DataNeeds, unmet_need
from pretrain.objectives.texts.base import Text, Texts
from pretrain.objectives.texts.pairs import PairTexts, SpanPairTexts, TextGroup
from pretrain.storage.cache import Cache
from pretrain.tokenization.encoders import encoder_of

_TERM = "contrastive"
_SEQUENCES = "sequences"
"""Targets with a row for each sequence: its place in its example, where the query is 0, and the hash of its content."""
_SCORES_AT_A_TIME = 1 << 24


class _EmbeddingHead(BareHead):
    pooling = "mean"

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        labels = batch.targets[_SEQUENCES].labels  # a filler has none
        return {_TERM: (pooled_states(model, batch, self.pooling)[: len(labels)], labels)}


class Contrastive(Objective):
    needs = DataNeeds(default_limit=512, column="target", label_kind="pairs")
    texts_class: ClassVar[type[Texts]] = PairTexts
    head_class = _EmbeddingHead
    terms = step_terms = (_TERM,)
    extra_targets = (_SEQUENCES,)
    length_change = 0

    embedding = Embedding()
    prefixes = ("", "")
    prefix_ids: Sequence[list[int]] = ([], [])
    _width = 0
    _has_negatives = False

    @classmethod
    def variant(cls, config: ObjectiveConfig) -> type[Objective]:
        return SpanContrastive if cls is Contrastive and config.pairs == "spans" else cls

    def use_embedding(self, embedding: Embedding, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        assert isinstance(self.head, _EmbeddingHead)
        self.embedding, self.head.pooling = embedding, embedding.pooling
        self.prefixes = embedding.query_prefix, embedding.document_prefix
        # Where a space is a part of a token, it belongs to the word after it.
        self.prefix_ids = encoder_of(tokenizer).ids([prefix.rstrip() for prefix in self.prefixes])

    def describe(self) -> dict[str, str]:
        sizes = f", at {', '.join(map(str, self._dimensions))} dimensions" * (len(self._dimensions) > 1)
        return {"Embedding": self.embedding.describe() + sizes}

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        self._width = config.hidden_size
        if (largest := self._dimensions[0]) > self._width:
            problem = f"objective.matryoshka_dims has {largest}, but an embedding has {self._width} dimensions."
            raise UserError(problem, "List smaller sizes.")

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        if corpus.is_preprocessed:
            raise unmet_need(self.config, "pairs or text, and not preprocessed examples", "Name the text itself.")
        return super().texts(corpus, seed, cache)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        assert isinstance(text, TextGroup)
        starts, first = np.cumsum([0, *text.lengths[:-1]]), np.zeros(1, np.int64)
        sequences = Targets(starts, np.array(list(enumerate(text.contents)), np.int64))
        return Example(text.ids, {_TERM: Targets(first, first), _SEQUENCES: sequences}, sequence_lengths=text.lengths)

    def learn_targets(self, example: Example) -> None:
        super().learn_targets(example)
        self._has_negatives |= len(example.sequence_lengths or ()) > 2

    def filler(self) -> Example:
        none = np.zeros((0, 2), np.int64)
        return replace(super().filler(), targets={_SEQUENCES: Targets(none[:, 0], none)})

    def longest_text(self) -> Text:
        tokens = super().longest_text().ids[self.vocabulary.has_start : -1]
        texts = [tokens] * (2 + self.config.max_negatives * self._has_negatives)
        return TextGroup.of(self.vocabulary, texts, texts)

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        parts = self.step_losses(term, logits, labels.cpu(), slice(0, len(labels)))
        return sum((loss for loss, _ in parts), logits[:0].sum())

    def step_labels(self, term: str, batch: PackedBatch) -> torch.Tensor:
        return batch.targets[_SEQUENCES].labels

    def step_losses(
        self, term: str, outputs: torch.Tensor, labels: torch.Tensor, own: slice
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Those of this rank's queries, a block at a time, so that the whole batch's scores never exist at once."""

        def on_device(indices: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(indices.astype(np.int64)).to(outputs.device, non_blocking=True)

        places, contents = labels.numpy().T
        queries, documents = np.flatnonzero(places == 0), np.flatnonzero(places > 0)
        if not len(mine := queries[(own.start <= queries) & (queries < own.stop)]):
            return
        matches = _Matches(contents, queries, documents)
        for block in np.array_split(mine, min(len(mine), -(-len(mine) * len(documents) // _SCORES_AT_A_TIME))):
            answers = documents.searchsorted(block + 1)
            masked = tuple(map(on_device, matches.other_than(block, answers))) if self.config.mask_duplicates else ()
            rows, columns, wanted = map(on_device, (block, documents, answers))
            for size in self._dimensions:
                asked, offered = (functional.normalize(outputs[:, :size].index_select(0, i)) for i in (rows, columns))
                scores = (self.config.scale * asked) @ offered.T
                if masked:
                    scores.index_put_(masked, scores.new_full((), -torch.inf))
                correct = (scores.argmax(1) == wanted).sum() if size == self._width else wanted.new_zeros(())
                yield functional.cross_entropy(scores, wanted, reduction="sum"), correct

    @property
    def _dimensions(self) -> list[int]:
        """The largest first. The whole embedding is always trained, since that is what the model gives."""
        return sorted({self._width, *(self.config.matryoshka_dims or ())}, reverse=True)


class SpanContrastive(Contrastive):
    needs = DataNeeds(accepts_words_column=False)
    texts_class = SpanPairTexts


class _Matches:
    """Which documents of the batch are a copy of a query, or of a positive that any copy of that query has."""

    def __init__(self, contents: np.ndarray, queries: np.ndarray, documents: np.ndarray) -> None:
        distinct, self._texts = np.unique(contents, return_inverse=True)

        def relation(rows: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
            return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(distinct), width))

        asked = self._texts[queries]
        self._answers = relation(np.tile(asked, 2), np.append(asked, self._texts[queries + 1]), len(distinct))
        self._copies = relation(self._texts[documents], np.arange(len(documents)), len(documents))

    def other_than(self, queries: np.ndarray, own_positives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As rows and columns of these queries' scores."""
        rows, columns = (self._answers[self._texts[queries]] @ self._copies).nonzero()
        is_other = columns != own_positives[rows]
        return rows[is_other], columns[is_other]
