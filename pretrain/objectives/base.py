"""What an objective is: texts from a corpus, an example from each text, and logits for the examples' targets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
import transformers

from pretrain.config.experiment import ObjectiveConfig
from pretrain.data.store.corpus import Corpus
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.models.packed import PackedModel
from pretrain.objectives.cross_entropy import summed_cross_entropy
from pretrain.objectives.masking import Masker, masking_at, scheduled_rate
from pretrain.objectives.texts.windows import Text, Texts, WindowTexts, wrap
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary

Prediction = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
"""A row of logits per label; with the labels, if they are only known in the forward pass."""


class Objective:
    """Subclass this, set `terms` and write `corrupt`. By default each term predicts tokens with a masked-LM head.

    `terms`, `corrupt`, `summed_loss`, `mask`, `config` and `vocabulary` are public. The rest may change.
    """

    terms: ClassVar[tuple[str, ...]] = ("mlm",)
    """The loss terms. The loss is the sum of their means."""
    carried: ClassVar[tuple[str, ...]] = ()
    """Keys of an example's targets that are no loss term."""
    default_model: ClassVar[str] = "bert-tiny"
    shortest: ClassVar[int] = 3
    """The least `data.max_length`."""
    needs_sentences: ClassVar[bool] = False
    needs_column: ClassVar[Literal["label", "target"] | None] = None
    label_kind: ClassVar[Literal["class", "number", "tags"] | None] = None
    """What an example's label is, if the objective learns one."""
    takes_words_column: ClassVar[bool] = True
    needs_mask_token: ClassVar[bool] = False
    needs_sentinels: ClassVar[bool] = False
    reads_any_examples: ClassVar[bool] = True
    """False if only ready-made examples that were made for this very objective will do."""
    length_change: ClassVar[int | None] = None
    """What `corrupt` adds to a text's length. If that is not fixed, every rank has to build every example."""
    default_masking: ClassVar[str] = "token"

    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary, max_length: int) -> None:
        self.config = config
        self.vocabulary = self.target_vocabulary = vocabulary
        self.max_length = max_length
        self.classes: dict[str, int] = {}
        self.masker = Masker(config, vocabulary, config.masking or self.default_masking)
        if self.needs_mask_token:
            self._require_mask_token()

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        """Use no randomness but `draws`, and do not change `text`."""
        raise NotImplementedError

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return summed_cross_entropy(logits, labels)

    def mask(self, text: Text, rng: np.random.Generator) -> tuple[np.ndarray, Targets[np.ndarray]]:
        """The ids with the experiment's masking applied, and what was hidden."""
        self._require_mask_token()
        return text.stored_mask or self.masker(text, rng)

    @property
    def weights(self) -> Sequence[float]:
        return [1.0] * len(self.terms)

    @property
    def label_share(self) -> float:
        """About how many rows of vocabulary logits a token costs."""
        return max(self.config.mask_rate, self.config.final_mask_rate or 0)

    @property
    def highest_mask_rate(self) -> float:
        return max(self.config.mask_rate, self.config.final_mask_rate or 0, self.config.eval_mask_rate)

    @classmethod
    def model_class(cls, config: transformers.PreTrainedConfig) -> type:
        """The stock class to train and export."""
        return encoder_class(transformers.MODEL_FOR_MASKED_LM_MAPPING, config, "a masked-LM head")

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        """Fit the model's config to the objective. Called again once the classes are known."""

    def extra_modules(self, model: transformers.PreTrainedModel, source: str | None) -> Mapping[str, torch.nn.Module]:
        """What is trained beside the stock model. `source` is where that one's weights were loaded from."""
        return {}

    def bind(self, model: PackedModel) -> None:
        """Called once the model has its first weights."""

    def export_extras(self, folder: Path, weights: dict[str, torch.Tensor], tokenizer: object) -> None:
        """Write the extra modules beside the model. May change `weights`, from which the model is written next."""

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return WindowTexts(corpus, self.vocabulary, self.max_length, self.config.short_seq_prob or 0.0, seed, cache)

    def stored_texts(self, texts: Texts) -> Texts:
        return texts

    def predict(self, model: PackedModel, batch: PackedBatch) -> Mapping[str, Prediction]:
        """Calls the same modules even when there is no label."""
        positions = [batch.targets[term].positions for term in self.terms]
        logits = model(batch, torch.cat(positions)).logits.squeeze(0)
        return dict(
            zip(self.terms, logits.split(list(map(len, positions))) if positions[1:] else [logits], strict=True)
        )

    def filler(self) -> Example:
        """Stands in when a rank has fewer sequences than micro-batches. It has no labels."""
        return Example(np.array([self.vocabulary.sep_id] * 2))

    def longest_text(self) -> Text:
        """A made-up text of `max_length` tokens."""
        count = self.max_length - 1 - self.vocabulary.has_start
        ids = np.random.default_rng(0).choice(np.flatnonzero(~self.vocabulary.is_special), count)
        return Text(wrap(self.vocabulary, ids), label=0, word_starts=np.ones(self.max_length, bool))

    def largest_example(self) -> Example:
        """As long and with as many labels as an example gets. Micro-batches are sized by it."""
        with masking_at(self.highest_mask_rate):
            return self.corrupt(self.longest_text(), np.random.default_rng(0))

    @contextmanager
    def at(self, fraction: float) -> Iterator[None]:
        """This thread builds the examples of a step that comes when this share of the run is done."""
        first, last = self.config.mask_rate, self.config.final_mask_rate
        token = scheduled_rate.set(None if last is None else first + (last - first) * min(1.0, fraction))
        try:
            yield
        finally:
            scheduled_rate.reset(token)

    def _require_mask_token(self) -> None:
        if self.vocabulary.mask_id is None:
            raise self.refusal("a mask token, which the tokenizer lacks", "Use a masked language model's tokenizer.")

    def refusal(self, need: str, remedy: str) -> UserError:
        return UserError(f"objective.name: {self.config.name} needs {need}.", remedy)


def encoder_class(mapping: Mapping[type, type], config: transformers.PreTrainedConfig, head: str) -> type:
    is_encoder = not (config.is_encoder_decoder or getattr(config, "is_decoder", False))
    if not is_encoder or any(type(config) not in m for m in (mapping, transformers.MODEL_FOR_MASKED_LM_MAPPING)):
        raise unfit_model(config, f"an encoder with {head}", "bert-base")
    return mapping[type(config)]


def unfit_model(config: transformers.PreTrainedConfig, need: str, example: str) -> UserError:
    return UserError(
        f"The objective needs {need}, which this {config.model_type} is not.",
        f"Leave model.name out, or name a model such as {example}.",
    )


def sequence_label(label: int | None) -> Targets[np.ndarray]:
    assert label is not None
    return Targets(np.array([0]), np.array([label]))


def per_sequence(logits: torch.Tensor, targets: Targets[torch.Tensor]) -> torch.Tensor:
    """Every sequence has a label, but for a filler, which is alone in its micro-batch."""
    return logits[: len(targets.labels)]
