"""How an encoder turns a text into one vector. sentence-transformers stores the same in its own files."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from pretrain.models.batch import PackedBatch
from pretrain.models.packed import PackedModel, sequence_means

POOLINGS = ("mean", "cls")


@dataclass(frozen=True)
class Embedding:
    pooling: str = "mean"
    normalizes: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name. Each goes before a text of its kind."""
    default_prompt_name: str | None = None
    similarity: str = "cosine"
    max_length: int | None = None
    lowercases: bool = False
    """Whether texts are lowercased before the tokenizer gets them."""

    @property
    def query_prefix(self) -> str:
        return self.prompts.get("query", "")

    @property
    def document_prefix(self) -> str:
        return next(filter(None, map(self.prompts.get, ("document", "passage", "corpus"))), "")

    @property
    def default_prefix(self) -> str:
        """For a text that is neither a query nor a document."""
        return self.prompts.get(self.default_prompt_name or "", "")

    def describe(self) -> str:
        prefixes = f", prefixes {self.query_prefix!r} and {self.document_prefix!r}"
        return f"{self.pooling} pooling" + prefixes * bool(self.query_prefix or self.document_prefix)


def pooled_states(model: PackedModel, batch: PackedBatch, pooling: str) -> torch.Tensor:
    """A row for each sequence, in fp32 and not normalized. The mean includes the special tokens and the prefix."""
    offsets = batch.boundaries.offsets
    if pooling == "cls":
        return model.last_states(batch, offsets[:-1].long()).float()
    every_token = torch.arange(len(batch.input_ids), device=offsets.device)
    return sequence_means(model.last_states(batch, every_token).float(), offsets)
