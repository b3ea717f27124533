"""The model's side of an objective: which stock class it trains, and how a micro-batch becomes logits."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch
import transformers

from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.errors import UserError
from pretrain.models.batch import PackedBatch
from pretrain.models.packed import PackedModel
from pretrain.tokenization.tokenizer import Vocabulary

Predictions = Mapping[str, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]
"""For each loss term, a row of logits per label. The labels come with them if only the forward pass knows them."""


class Head:
    """By default, an encoder's masked-LM head predicts a token at the positions of every term."""

    models: ClassVar[Mapping[type, type]] = transformers.MODEL_FOR_MASKED_LM_MAPPING
    description = "an encoder with a masked-LM head"
    example_model = "bert-base"

    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary, terms: tuple[str, ...]) -> None:
        self.config, self.vocabulary, self.terms = config, vocabulary, terms

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        """The stock class to train and export."""
        if type(config) not in cls.models or not cls.supports(config):
            raise cls.unsupported(config)
        return cls.models[type(config)]

    @classmethod
    def supports(cls, config: transformers.PreTrainedConfig) -> bool:
        return type(config) in Head.models and not (config.is_encoder_decoder or getattr(config, "is_decoder", False))

    @classmethod
    def unsupported(cls, config: transformers.PreTrainedConfig) -> UserError:
        return UserError(
            f"The objective needs {cls.description}, which this {config.model_type} is not.",
            f"Leave model.name out, or name a model such as {cls.example_model}.",
        )

    @property
    def label_fraction(self) -> float:
        """About how many rows of vocabulary logits there are per token."""
        return max(self.config.mask_rate, self.config.final_mask_rate or 0)

    @property
    def takes_filler(self) -> bool:
        """Whether `predict` gives a row of logits for each position of the first term, and never reads its labels."""
        return type(self).predict is Head.predict

    def extra_modules(self, model: transformers.PreTrainedModel, source: str | None) -> Mapping[str, torch.nn.Module]:
        """Modules to train beside the stock model. `source` is where the stock model's weights were loaded from."""
        return {}

    def bind(self, model: PackedModel) -> None:
        """Called once the model has its initial weights."""

    def release(self) -> None:
        """Free what `bind` has made beside the model."""

    def frozen_model(self) -> transformers.PreTrainedModel | None:
        """A model that also runs on every micro-batch, but does not train. It has no storage."""
        return None

    def export_extras(self, folder: Path, weights: dict[str, torch.Tensor], tokenizer: object) -> None:
        """Write the extra modules beside the model. May change `weights`, from which the model is written next."""

    def predict(self, model: PackedModel, batch: PackedBatch) -> Predictions:
        """Must call the same modules even when there is no label, since ZeRO-3 communicates in each."""
        positions = [batch.targets[term].positions for term in self.terms]
        logits = model(batch, torch.cat(positions)).logits.squeeze(0)
        parts = logits.split(list(map(len, positions))) if positions[1:] else [logits]
        return dict(zip(self.terms, parts, strict=True))


class BareHead(Head):
    """For a loss on an encoder's own states. The model is that of `AutoModel`."""

    models = transformers.MODEL_MAPPING
    description = "an encoder"
    label_fraction = 1.0


def per_sequence(logits: torch.Tensor, batch: PackedBatch, term: str) -> torch.Tensor:
    """Every sequence has a label, except for a filler, which is alone in its micro-batch."""
    return logits[: len(batch.targets[term].labels)]
