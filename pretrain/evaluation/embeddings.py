"""Scoring embeddings by similarity and by retrieval. Each rank embeds a part of the texts, and gets the metrics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from pretrain.build.embedding_sets import EmbeddingSets, RetrievalSet, SimilaritySet
from pretrain.evaluation.evaluator import Evaluator
from pretrain.models.batch import Example
from pretrain.models.embedding import Embedding, pooled_states
from pretrain.objectives.task_metrics import regression_metrics
from pretrain.objectives.texts.base import wrap
from pretrain.tokenization.encoders import encoder_of

_DEPTH = 10
_TEXTS_PER_RANK = 4096
"""A rank holds the embeddings of this many documents at a time, so a corpus of any size fits its device."""
_QUERIES_AT_A_TIME = 4096


class Embedder:
    def __init__(
        self,
        evaluator: Evaluator,
        tokenizer: transformers.PreTrainedTokenizerBase,
        embedding: Embedding,
        dimensions: int | None = None,
    ) -> None:
        self._evaluator, self._encoder, self._dimensions = evaluator, encoder_of(tokenizer), dimensions
        self.embedding, self.ranks = embedding, evaluator.ranks

    def embed_share(self, texts: Sequence[str], places: range, prefix: str) -> tuple[range, torch.Tensor]:
        """This rank's share of the places, and vectors for them whose dot products are the model's similarities."""
        evaluator, embedding, vocabulary = self._evaluator, self.embedding, self._evaluator.objective.vocabulary
        own, width = evaluator.splitter.local_part(places), (embedding.max_length or 0) - 1 - vocabulary.has_start
        rows = self._encoder.ids([prefix + texts[place] for place in own])
        examples = [Example(wrap(vocabulary, ids[:width])) for ids in rows]
        states = evaluator.for_own(
            examples, lambda batch: list(pooled_states(evaluator.model, batch, embedding.pooling))
        )
        size = self._dimensions or evaluator.model.stock.config.hidden_size
        vectors = torch.stack(states)[:, :size] if states else torch.zeros(0, size, device=self.ranks.device)
        return own, functional.normalize(vectors) if embedding.normalizes or embedding.similarity != "dot" else vectors

    def embed(self, texts: Sequence[str], prefix: str) -> torch.Tensor:
        """All of them, on every rank."""
        parts = [
            torch.from_numpy(part)
            for places in self.blocks(len(texts))
            for part in self.ranks.gather(self.embed_share(texts, places, prefix)[1].cpu().numpy())
        ]
        return torch.cat(parts).to(self.ranks.device)

    def blocks(self, count: int) -> list[range]:
        size = _TEXTS_PER_RANK * self.ranks.size
        return [range(first, min(first + size, count)) for first in range(0, count, size)]


def embedding_metrics(embedder: Embedder, sets: EmbeddingSets) -> dict[str, dict[str, Any]]:
    found = {"similarity": similarity_metrics(embedder, sets.similarity)} if sets.similarity else {}
    return found | ({"retrieval": retrieval_metrics(embedder, sets.retrieval)} if sets.retrieval else {})


def similarity_metrics(embedder: Embedder, pairs: SimilaritySet) -> dict[str, Any]:
    numbers = {text: number for number, text in enumerate(dict.fromkeys([*pairs.firsts, *pairs.seconds]))}
    vectors = embedder.embed(list(numbers), embedder.embedding.default_prefix).cpu().numpy()
    firsts, seconds = (vectors[[numbers[text] for text in side]] for side in (pairs.firsts, pairs.seconds))
    correlations = regression_metrics(pairs.scores, (firsts * seconds).sum(1, dtype=float))
    return {name: correlations[name] for name in ("spearman", "pearson")} | {"pairs": len(pairs.scores)}


def retrieval_metrics(embedder: Embedder, task: RetrievalSet) -> dict[str, Any]:
    """The means over the queries. They are NaN if any score is not finite."""
    scores, documents = _search(embedder, task)
    discounts, by_query = 1 / np.log2(np.arange(_DEPTH) + 2), []
    for row, (gains, found) in enumerate(zip(task.gains, documents.tolist(), strict=True)):
        hits = np.array([gains.get(one, 0.0) for one in found if one != task.own_documents.get(row)][:_DEPTH])
        ideal, ranks = np.sort(list(gains.values()))[::-1][:_DEPTH], np.flatnonzero(hits) + 1
        ndcg = hits @ discounts[: len(hits)] / (ideal @ discounts[: len(ideal)])
        by_query.append([ndcg, len(ranks) / len(gains), 1 / ranks[0] if len(ranks) else 0, 1 in ranks])
    means = np.mean(by_query, axis=0).tolist() if np.isfinite(scores).all() else [math.nan] * 4
    metrics = dict(zip(("ndcg_at_10", "recall_at_10", "mrr_at_10", "accuracy_at_1"), means, strict=True))
    return metrics | {"queries": len(task.queries), "documents": len(task.documents)}


def _search(embedder: Embedder, task: RetrievalSet) -> tuple[np.ndarray, np.ndarray]:
    """Each query's best scores and their documents, with one to spare for the query itself."""
    queries = embedder.embed(task.queries, embedder.embedding.query_prefix)
    scores = queries.new_zeros(len(queries), 0)
    documents = scores.long()
    for places in embedder.blocks(len(task.documents)):
        own, vectors = embedder.embed_share(task.documents, places, embedder.embedding.document_prefix)
        best = [(part @ vectors.T).topk(min(_DEPTH + 1, len(own))) for part in queries.split(_QUERIES_AT_A_TIME)]
        scores = torch.cat([scores, torch.cat([part.values for part in best])], 1)
        documents = torch.cat([documents, torch.cat([part.indices for part in best]) + own.start], 1)
        scores, kept = scores.topk(min(_DEPTH + 1, scores.shape[1]))  # NaN counts as the highest, so it stays
        documents = documents.gather(1, kept)
    everyone = embedder.ranks.gather((scores.cpu().numpy(), documents.cpu().numpy()))
    all_scores, all_documents = (np.concatenate(parts, axis=1) for parts in zip(*everyone, strict=True))
    order = np.lexsort((all_documents, -all_scores))[:, : _DEPTH + 1]  # of equal scores, the lower id comes first
    return all_scores, np.take_along_axis(all_documents, order, 1)
