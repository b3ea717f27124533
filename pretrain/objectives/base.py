"""The class that puts an objective's parts together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
import transformers

from pretrain.config.objective_settings import ObjectiveConfig
from pretrain.data.store.corpus import Corpus
from pretrain.errors import UserError
from pretrain.models.batch import Example, PackedBatch, Targets
from pretrain.objectives.cross_entropy import summed_cross_entropy
from pretrain.objectives.head import Head
from pretrain.objectives.masking import Masked, Masker, masking_at
from pretrain.objectives.needs import DataNeeds
from pretrain.objectives.texts.base import Text, Texts, key_of, wrap
from pretrain.objectives.texts.joined import JoinedTexts
from pretrain.objectives.texts.preprocessed import PreprocessedTexts
from pretrain.objectives.texts.windows import WindowTexts
from pretrain.storage.cache import Cache
from pretrain.tokenization.tokenizer import Vocabulary

_MASKING = DataNeeds(mask_token=True)


class Objective:
    """Subclass this, set `terms` and write `corrupt`. By default each term predicts tokens with a masked-LM head.

    An objective has four parts. `needs` says which data it takes. `texts_class` cuts a corpus into texts, and
    `corrupt` turns each into an example. `head_class` picks the model and computes the logits. `summed_loss` scores
    them. Only `terms`, `corrupt`, `summed_loss`, `mask`, `config` and `vocabulary` are public.
    """

    needs: ClassVar[DataNeeds] = DataNeeds(accepts_any_preprocessed=True)
    texts_class: ClassVar[type[Texts]] = WindowTexts
    head_class: ClassVar[type[Head]] = Head
    default_model = "bert-tiny"
    default_masking = "token"
    terms: ClassVar[tuple[str, ...]] = ("mlm",)
    """The loss terms. The loss is the weighted sum of their means."""
    step_terms: ClassVar[tuple[str, ...]] = ()
    """The terms for which `summed_loss` gets the rows of the entire global batch, in no particular order."""
    extra_targets: ClassVar[tuple[str, ...]] = ()
    """Keys of an example's targets that are not loss terms."""
    length_change: int | None = None
    """What `corrupt` adds to a text's length. If that is not fixed, each example is first built for its length."""
    masks_tokens: ClassVar[bool] = False
    """Whether a built-in `corrupt` calls `mask`. Its texts are then masked beforehand, a micro-batch at a time."""
    shows_masked_text: ClassVar[bool] = False
    """Whether its input is just the masked text, so that `targets` can take the place of `corrupt`."""
    fuses_loss = True
    """Follows `model.optimized`."""

    def __init__(self, config: ObjectiveConfig, vocabulary: Vocabulary, max_length: int) -> None:
        self.config, self.max_length = config, max_length
        self.vocabulary = self.target_vocabulary = vocabulary
        self.classes: dict[str, int] = {}
        self.masker = Masker(config, vocabulary, config.masking or self.default_masking)
        self.head = self.head_class(config, vocabulary, self.terms)
        self._no_targets: Mapping[str, Targets[np.ndarray]] = {}
        self.needs.check_vocabulary(vocabulary, config)

    @classmethod
    def variant(cls, config: ObjectiveConfig) -> type["Objective"]:
        """The class for these settings, if some of them need other data or another head."""
        return cls

    def describe(self) -> dict[str, str]:
        """Further lines for the summary at the start of a run."""
        return {}

    def use_tokenizer(self, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        """Called once the run's tokenizer is final, for an objective that needs more of it than its vocabulary."""

    def configure(self, config: transformers.PreTrainedConfig) -> None:
        """Make the model's config agree with the examples. Called again once the classes are known."""

    def texts(self, corpus: Corpus, seed: int, cache: Cache) -> Texts:
        return (PreprocessedTexts if corpus.is_preprocessed else self.chosen_texts_class)(self, corpus, seed, cache)

    @property
    def chosen_texts_class(self) -> type[Texts]:
        if self.config.join_documents and self.texts_class is not WindowTexts:
            raise UserError(f"objective.join_documents is set, but {self.config.name} cuts its own texts.", "Unset it.")
        return JoinedTexts if self.config.join_documents else self.texts_class

    def label_value(self, name: str) -> float:
        """The target for a label as the data spells it."""
        return self.classes[name] if name in self.classes else int(name)

    def corrupt(self, text: Text, rng: np.random.Generator) -> Example:
        """Use no randomness but `rng`, and do not change `text`."""
        raise NotImplementedError

    def mask(self, text: Text, rng: np.random.Generator) -> tuple[np.ndarray, Targets[np.ndarray]]:
        """The ids with the experiment's masking applied, and the tokens to predict."""
        _MASKING.check_vocabulary(self.vocabulary, self.config)
        return text.stored_mask or self.masker.one(text, key_of(text, rng))

    def targets(self, masked: Masked) -> dict[str, Targets[np.ndarray]]:
        """What `corrupt` gives as targets, for all the texts of a micro-batch."""
        raise NotImplementedError

    @property
    def takes_generator(self) -> bool:
        """Whether examples come from a user's code, which gets a generator for each."""
        methods = self.corrupt, self.mask
        return not all(str(getattr(one, "__module__", "")).startswith(f"{__package__}.") for one in methods)

    @property
    def filled_term(self) -> str | None:
        """The term that may get filler labels, because only the head and cross-entropy see them."""
        is_plain = self.head.takes_filler and type(self).summed_loss is Objective.summed_loss and not self.step_terms
        return self.terms[0] if is_plain else None

    def summed_loss(self, term: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return summed_cross_entropy(logits, labels, self.fuses_loss)

    def step_labels(self, term: str, batch: PackedBatch) -> torch.Tensor:
        """For one of the `step_terms`: a label for each row of its outputs."""
        return batch.targets[term].labels

    def step_losses(
        self, term: str, outputs: torch.Tensor, labels: torch.Tensor, own: slice
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's parts of such a term's loss, each with its number of correct predictions.

        It gets the rows of all ranks, of which `own` are this rank's. The labels are on the host.
        """
        if own.start == 0 < own.stop:
            loss = self.summed_loss(term, outputs, labels.to(outputs.device, non_blocking=True))
            yield loss, torch.full_like(loss, torch.nan)

    @property
    def weights(self) -> Sequence[float]:
        return [1.0] * len(self.terms)

    def learn_targets(self, example: Example) -> None:
        """Gives the filler a real example's dtypes and shapes, and refuses keys that would silently train nothing."""
        keys = set(example.targets) if isinstance(example, Example) else set()
        if not keys or not keys <= {*self.terms, *self.extra_targets}:
            raise UserError(
                f"objective.name: {self.config.name} gave targets for {sorted(keys)}, not {self.terms}.",
                "Key the targets by the names in `terms`.",
            )
        self._no_targets = {
            key: Targets(t.positions[:0], np.asarray(t.labels)[:0]) for key, t in example.targets.items()
        }

    def filler(self) -> Example:
        """An example without labels, for a rank that has fewer sequences than micro-batches."""
        return Example(np.array([self.vocabulary.sep_id] * 2), self._no_targets)

    def longest_text(self) -> Text:
        """A synthetic text of `max_length` tokens."""
        count = self.max_length - 1 - self.vocabulary.has_start
        ids = np.random.default_rng(0).choice(np.flatnonzero(~self.vocabulary.is_special), count)
        return Text(wrap(self.vocabulary, ids), label=0, word_starts=np.ones(self.max_length, bool))

    def largest_example(self) -> Example:
        """As long and with as many labels as an example gets. Micro-batches are sized by it."""
        with masking_at(self.masker.highest_rate):
            return self.corrupt(self.longest_text(), np.random.default_rng(0))
