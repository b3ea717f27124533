"""The table of built-in objectives, and the settings of each. They are here so that `--help` needs no torch."""

import json
import math
from dataclasses import dataclass, fields
from typing import Literal

from pretrain.config.ranges import FRACTION, POSITIVE_FRACTION, at_least, ranged
from pretrain.config.section import Section
from pretrain.config.values import named
from pretrain.errors import UserError

BUILTIN: dict[str, tuple[str, type["ObjectiveSettings"]]] = {}
"""Each objective's class in `pretrain.objectives.builtin`, and its settings, from which `ObjectiveConfig` inherits."""


@dataclass(kw_only=True)
class ObjectiveSettings(Section):
    name: str = named("mlm", BUILTIN)
    """mlm, bert, albert, electra, cls, cls_mlm, multilabel, regression, tagging, qa, lm, bilm, prefixlm, mt, t5, gsg,
    bart, or module.Class for a custom objective."""


@dataclass(kw_only=True)
class ResamplingSettings(ObjectiveSettings):
    masks: Literal["stored", "fresh", "static"] = "stored"
    """stored: preprocessed examples keep their masks, and text is masked anew in every epoch. fresh: both are masked
    anew. static: every epoch repeats the examples of the first."""


@dataclass(kw_only=True)
class ShortSequenceSettings(ResamplingSettings):
    short_seq_prob: float | None = ranged(None, FRACTION)
    """The probability that a sequence is made shorter than it could be. Default: 0.1 for bert and albert, else 0."""


@dataclass(kw_only=True)
class TokenSelectionSettings(ResamplingSettings):
    masking: Literal["token", "word", "span"] | None = None
    """Mask single tokens, whole words or spans. Default: span for t5 and bart, else token."""
    mask_rate: float = ranged(0.15, FRACTION)
    """The fraction of a sequence's tokens to predict, as mlm_probability in transformers."""
    final_mask_rate: float | None = ranged(None, FRACTION)
    """The mask rate moves linearly from mask_rate to this value over the run."""
    eval_mask_rate: float = ranged(0.15, POSITIVE_FRACTION)
    """The mask rate for validation, so that runs with different mask rates can be compared."""
    max_predictions: int | None = ranged(None, at_least(1))
    """The maximum number of tokens to predict in a sequence."""
    span_prob: float = ranged(0.2, FRACTION)
    """Span lengths are geometric, with this probability of ending at each token."""
    longest_span: int = ranged(10, (lambda value: 1 <= value <= 10_000, "from 1 to 10,000"))
    """The maximum length of a span, in tokens."""
    segmenter: Literal["jieba"] | None = None
    """Splits Chinese text into words, for whole-word masking."""


@dataclass(kw_only=True)
class MaskingSettings(TokenSelectionSettings):
    mask_share: float = ranged(0.8, FRACTION)
    """The fraction of the predicted tokens that are replaced by the mask token."""
    random_share: float = ranged(0.1, FRACTION)
    """The fraction of the predicted tokens that are replaced by a random token. The rest stay unchanged."""


@dataclass(kw_only=True)
class MaskedLMSettings(ShortSequenceSettings, MaskingSettings):
    pass


@dataclass(kw_only=True)
class JoiningSettings(MaskedLMSettings):
    join_documents: bool = False
    """Concatenate the documents, each with its special tokens, and cut them into full sequences, as run_mlm.py does
    without --line_by_line. Attention then crosses documents, in validation too."""


@dataclass(kw_only=True)
class T5Settings(ShortSequenceSettings, TokenSelectionSettings):
    pass


@dataclass(kw_only=True)
class GapSentenceSettings(ShortSequenceSettings):
    gap_sentences: Literal["random", "lead"] = "random"
    """Whether gsg removes random sentences or the first ones."""


@dataclass(kw_only=True)
class ElectraSettings(MaskedLMSettings):
    generator_size: float = ranged(0.25, POSITIVE_FRACTION)
    """The width of ELECTRA's generator, as a fraction of the discriminator's."""
    rtd_weight: float = ranged(50.0, at_least(0))
    """The weight of the loss of ELECTRA's discriminator."""
    disentangled: bool = False
    """Keep the discriminator's gradients out of the generator's embeddings, as in DeBERTa-v3."""


@dataclass(kw_only=True)
class QuestionAnsweringSettings(ObjectiveSettings):
    doc_stride: int = ranged(128, at_least(0))
    """The tokens by which the windows of a long context overlap. At most half of a window does."""
    max_answer_length: int = ranged(30, at_least(1))
    """The most tokens that a predicted answer has."""
    null_threshold: float | None = ranged(None, (math.isfinite, "a number"))
    """No answer is given if the null score exceeds the best span's by more than this. Default: 0 if the training or the
    validation data has unanswerable questions. Otherwise there is always an answer."""


@dataclass(kw_only=True)
class ObjectiveConfig(QuestionAnsweringSettings, ElectraSettings, JoiningSettings, GapSentenceSettings, T5Settings):
    """What the model learns to predict. A key that the chosen objective does not use must keep its default."""


BUILTIN |= {
    "mlm": ("mlm:MaskedLM", JoiningSettings),
    "bert": ("bert:NextSentence", MaskedLMSettings),
    "albert": ("albert:SentenceOrder", MaskedLMSettings),
    "electra": ("electra:ReplacedTokenDetection", ElectraSettings),
    "cls": ("cls:Classification", ObjectiveSettings),
    "cls_mlm": ("cls:ClassificationAndMaskedLM", MaskingSettings),
    "multilabel": ("multilabel:MultiLabel", ObjectiveSettings),
    "regression": ("regression:Regression", ObjectiveSettings),
    "tagging": ("tagging:Tagging", ObjectiveSettings),
    "qa": ("qa:QuestionAnswering", QuestionAnsweringSettings),
    "lm": ("lm:CausalLM", ObjectiveSettings),
    "bilm": ("lm:TwoWayLM", ObjectiveSettings),
    "prefixlm": ("prefixlm:PrefixLM", ObjectiveSettings),
    "mt": ("mt:Translation", ObjectiveSettings),
    "t5": ("t5:SpanCorruption", T5Settings),
    "gsg": ("gsg:GapSentences", GapSentenceSettings),
    "bart": ("bart:Denoising", MaskedLMSettings),
}


def unused_keys(objective_name: str) -> set[str]:
    """The keys that only other objectives use. Empty for a custom objective, whose class would have to be imported."""
    settings = BUILTIN[objective_name][1] if objective_name in BUILTIN else ObjectiveConfig
    return {field.name for field in fields(ObjectiveConfig)} - {field.name for field in fields(settings)}


def refuse_keys(config: ObjectiveConfig, unused: set[str]) -> None:
    """A default is accepted, because a run's stored config.yaml may list every key."""
    for field in fields(config):
        if field.name in unused and getattr(config, field.name) != field.default:
            users = ", ".join(name for name in BUILTIN if field.name not in unused_keys(name))
            raise UserError(
                f"objective.{field.name} is set, but {config.name} does not use it. It is a setting of {users}.",
                f"Remove it, or restore its default with `--objective.{field.name} {json.dumps(field.default)}`.",
            )
