"""The table of built-in objectives, and the settings of each. They are here so that `--help` needs no torch."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Literal

from pretrain.config.ranges import ALL_POSITIVE, FRACTION, POSITIVE, POSITIVE_FRACTION, at_least, ranged
from pretrain.config.section import Section
from pretrain.config.values import Unchosen, named
from pretrain.errors import UserError

BUILTIN: dict[str, tuple[str, type["ObjectiveSettings"]]] = {}
"""Each objective's class in `pretrain.objectives.builtin`, and its settings, from which `ObjectiveConfig` inherits."""

EMBEDDING_KEYS = ("pooling", "query_prefix", "document_prefix")
"""Those that say how a text is embedded, in training and afterwards."""


@dataclass(kw_only=True)
class ObjectiveSettings(Section):
    name: str = named(Unchosen("mlm"), BUILTIN)
    """mlm, bert, albert, electra, contrastive, distill, cls, cls_mlm, multilabel, regression, tagging, qa, lm, bilm,
    prefixlm, mt, t5, gsg, bart, or module.Class for a custom objective."""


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
class EmbeddingSettings(ObjectiveSettings):
    pairs: Literal["records", "spans"] = "records"
    """records: each has a query and a positive, or a title and a text. spans: two random spans of a document are a
    pair, which needs only plain text."""
    pooling: Literal["mean", "cls"] | None = None
    """How the last hidden states become an embedding. Default: that of the starting model, or else mean."""
    query_prefix: str | None = None
    """Goes before each query, as in "query: ". Default: the starting model's prompt for queries, if any."""
    document_prefix: str | None = None
    """Goes before each positive and negative. Default: the starting model's prompt for documents, if any."""
    scale: float = ranged(20.0, POSITIVE)
    """Cosine similarities are multiplied by this before the softmax. It is 1 / temperature."""
    matryoshka_dims: list[int] | None = field(default=None, metadata={"range": ALL_POSITIVE})
    """Also train the embedding's first dimensions on their own, for each of these sizes."""
    mask_duplicates: bool = True
    """A document of the batch is no negative for a query if it is a copy of the query, or of one of its positives."""
    one_source_per_batch: bool = False
    """Take each batch from one source of the mixture, so that negatives cannot be told by their style."""


@dataclass(kw_only=True)
class ContrastiveSettings(EmbeddingSettings):
    max_negatives: int = ranged(7, at_least(0))
    """The most hard negatives that a record gives in one step. Of more, each epoch draws others."""


@dataclass(kw_only=True)
class TeachingSettings(ObjectiveSettings):
    distillation: Literal["logits", "relations"] = "logits"
    """What the student learns from the teacher: its masked-LM logits, or its attention relations as in MiniLMv2."""


@dataclass(kw_only=True)
class LogitSettings(TeachingSettings, MaskedLMSettings):
    temperature: float = ranged(2.0, POSITIVE)
    """Both models' logits are divided by this before they are compared."""
    mlm_weight: float = ranged(0.4, at_least(0))
    """The weight of the masked-LM loss, beside a weight of 1 for the difference from the teacher."""


@dataclass(kw_only=True)
class RelationSettings(TeachingSettings):
    relation_heads: int | None = ranged(None, at_least(1))
    """It must divide both models' widths. Default: the most that do, up to the teacher's width / 16."""


@dataclass(kw_only=True)
class DistillationSettings(RelationSettings, LogitSettings):
    pass


@dataclass(kw_only=True)
class ObjectiveConfig(
    DistillationSettings,
    ContrastiveSettings,
    QuestionAnsweringSettings,
    ElectraSettings,
    JoiningSettings,
    GapSentenceSettings,
    T5Settings,
):
    """What the model learns to predict. A key that the chosen objective does not use must keep its default."""


BUILTIN |= {
    "mlm": ("mlm:MaskedLM", JoiningSettings),
    "bert": ("bert:NextSentence", MaskedLMSettings),
    "albert": ("albert:SentenceOrder", MaskedLMSettings),
    "electra": ("electra:ReplacedTokenDetection", ElectraSettings),
    "contrastive": ("contrastive:Contrastive", ContrastiveSettings),
    "distill": ("distill:LogitDistillation", DistillationSettings),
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
_VARIANTS: dict[tuple[str, str], type[ObjectiveSettings]] = {
    ("pairs", "spans"): EmbeddingSettings,
    ("distillation", "logits"): LogitSettings,
    ("distillation", "relations"): RelationSettings,
}
"""With this value of one of its keys, an objective uses only some of the others."""


def unused_keys(objective_name: str) -> set[str]:
    """The keys that only other objectives use. Empty for a custom objective, whose class would have to be imported."""
    settings = BUILTIN[objective_name][1] if objective_name in BUILTIN else ObjectiveConfig
    return _keys_outside(settings)


def idle_keys(config: ObjectiveConfig) -> dict[str, str]:
    """The objective's own keys that have no effect, each with the setting that is the cause."""
    unused = unused_keys(config.name)
    return {
        idle: f"objective.{key}: {value}"
        for (key, value), settings in _VARIANTS.items()
        if config.name in BUILTIN and key not in unused and getattr(config, key) == value
        for idle in sorted(_keys_outside(settings) - unused)
    }


def _keys_outside(settings: type[ObjectiveSettings]) -> set[str]:
    return {key.name for key in fields(ObjectiveConfig)} - {key.name for key in fields(settings)}


def refuse_keys(config: ObjectiveConfig, unused: set[str]) -> None:
    """A default is accepted, because a run's stored config.yaml may list every key."""
    for key in fields(config):
        if key.name in unused and getattr(config, key.name) != key.default:
            users = ", ".join(name for name in BUILTIN if key.name not in unused_keys(name))
            raise UserError(
                f"objective.{key.name} is set, but {config.name} does not use it. It is a setting of {users}.",
                f"Remove it, or restore its default with `--objective.{key.name} {json.dumps(key.default)}`.",
            )
