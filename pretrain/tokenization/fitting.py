"""Fitting a tokenizer to a run, so that the exported one gives the model the inputs that training gave it."""

import inspect
import unicodedata
from typing import Any, Literal

import transformers
from tokenizers import Tokenizer, models, normalizers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from pretrain.errors import UserError
from pretrain.tokenization.templates import TEXT, Template, set_templates, template_of
from pretrain.tokenization.tokenizer import Vocabulary

Layout = Literal["wrapped", "segments", "prompt", "bare"]
"""An objective's inputs: `[CLS] text [SEP]`; pairs that need token type ids; `[CLS] text`; or only the text."""

_TYPE_IDS = "token_type_ids"
# A letter with an accent, marks out of order, Hangul, a voiced kana, a nukta, the ohm sign and a duplicate ideograph.
_SEVERAL_SPELLINGS = "\u00e9 a\u0307\u0323 \ud55c \u304c \u095b \u2126 \uf900"
_USE_A_FAST_ONE = "Name a tokenizer that has a tokenizer.json, or leave tokenizer.name out to train one."


def applies_nfc(tokenizer: transformers.PreTrainedTokenizerBase) -> bool:
    """Whether it reads composed and decomposed text alike."""
    if not tokenizer.is_fast or not (normalizer := tokenizer.backend_tokenizer.normalizer):
        return False
    texts = [_SEVERAL_SPELLINGS, *(unicodedata.normalize(form, _SEVERAL_SPELLINGS) for form in ("NFC", "NFD"))]
    return len(set(map(normalizer.normalize_str, texts))) == 1


def add_nfc(tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    """A tokenizer written in Python has no normalizer to extend, and stays as it is."""
    if tokenizer.is_fast and not applies_nfc(tokenizer):
        prepend_normalizers(tokenizer.backend_tokenizer, [normalizers.NFC()])


def prepend_normalizers(backend: Tokenizer, first: list[normalizers.Normalizer]) -> None:
    old: Any = backend.normalizer
    steps = [*old] if hasattr(old, "__getitem__") else [old] if old else []
    backend.normalizer = normalizers.Sequence([*first, *steps])


def return_type_ids(tokenizer: transformers.PreTrainedTokenizerBase, returns: bool) -> None:
    if returns != (_TYPE_IDS in tokenizer.model_input_names):
        first, *others = (name for name in tokenizer.model_input_names if name != _TYPE_IDS)
        tokenizer.model_input_names = [first, *[_TYPE_IDS] * returns, *others]


def takes_type_ids(model_class: type, config: transformers.PreTrainedConfig) -> bool:
    accepted = inspect.signature(model_class.forward).parameters  # type: ignore[attr-defined]
    return _TYPE_IDS in accepted and getattr(config, "type_vocab_size", 0) > 1


def fit_tokenizer(
    tokenizer: transformers.PreTrainedTokenizerBase,
    model_class: type,
    config: transformers.PreTrainedConfig,
    layout: Layout = "wrapped",
) -> None:
    """Training follows the tokenizer's own template where it can. What it does differently is written into it."""
    vocabulary, has_types = Vocabulary.of(tokenizer), takes_type_ids(model_class, config)
    marks = has_types and (layout == "segments" or vocabulary.marks_segments)
    return_type_ids(tokenizer, marks)
    tokenizer.truncation_side = "right"

    own_single, own_pair = template_of(tokenizer, 1), template_of(tokenizer, 2)
    start, end = [vocabulary.cls_id] * vocabulary.has_start, vocabulary.sep_id
    ids = {"prompt": [vocabulary.cls_id, TEXT], "bare": [TEXT]}.get(layout, [*start, TEXT, end])
    single = Template(ids, [0] * len(ids))
    first = [*start, TEXT, *[end] * vocabulary.pair_separators]
    pair = Template([*first, TEXT, end], [0] * len(first) + [int(marks or any(own_pair.type_ids))] * 2)
    compared = [(own_single, single)] + [(own_pair, pair)] * (layout in ("wrapped", "segments"))
    fits = all(own == wanted if marks else own.ids == wanted.ids for own, wanted in compared)
    if not tokenizer.is_fast:
        # A causal model's inputs do not depend on what follows them.
        _check_python_tokenizer(tokenizer, config, fits or (layout == "prompt" and own_single.before == single.before))
        return
    if not fits:
        set_templates(tokenizer, single, pair)
    if isinstance(model := tokenizer.backend_tokenizer.model, models.BPE):
        model.dropout = None  # a corpus is tokenized once


def _check_python_tokenizer(
    tokenizer: transformers.PreTrainedTokenizerBase, config: transformers.PreTrainedConfig, fits: bool
) -> None:
    name = type(tokenizer).__name__
    if not fits:
        problem = f"tokenizer.name: {name} puts other special tokens around a text than this objective trains with."
        raise UserError(problem, _USE_A_FAST_ONE)
    if TOKENIZER_MAPPING_NAMES.get(config.model_type) == "TokenizersBackend":
        problem = f"tokenizer.name: AutoTokenizer cannot load a {name} from the folder of a {config.model_type} model."
        raise UserError(problem, f"{_USE_A_FAST_ONE} Or choose another model.name.")
