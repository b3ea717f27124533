"""Adding whole words to a tokenizer. Existing ids do not change, and a new word never matches inside another."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import transformers
from tokenizers import AddedToken, Tokenizer

from pretrain.errors import UserError
from pretrain.tokenization.tokenizer import corpus_encoder

_WORD = re.compile(r"(?<!\w)[^\W\d_\u3400-\u9fff]{2,40}(?!\w)")
_HAN = re.compile("[\u3400-\u9fff]")
_MIN_COUNT = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExtendedTokenizer:
    tokenizer: transformers.PreTrainedTokenizerBase
    original_ids: dict[int, list[int]]
    """For each new id, the ids into which its word was split before."""


def extend_tokenizer(
    tokenizer: transformers.PreTrainedTokenizerBase, listed: Sequence[str], num_frequent: int, sample: Sequence[str]
) -> ExtendedTokenizer:
    """Add the listed words, and the `num_frequent` words of the sample that save the most tokens."""
    old = corpus_encoder(tokenizer)[0]
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    is_byte_level = description["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(description["pre_tokenizer"])
    if description["model"]["type"] != "WordPiece" and not is_byte_level:
        raise UserError(
            f"A {description['model']['type']} tokenizer cannot take whole words without splitting others differently.",
            "Adding words needs WordPiece or byte-level BPE, as BERT, RoBERTa and ModernBERT have.",
        )

    def normal(word: str) -> str:
        word = unicodedata.normalize("NFC", word.strip())
        return old.normalizer.normalize_str(word).strip() if old.normalizer and not _HAN.search(word) else word

    def pieces(word: str, encoder: Tokenizer = old) -> list[int]:
        return encoder.encode(f" {word}", add_special_tokens=False).ids

    def is_new(word: str) -> bool:
        return len(pieces(word)) > 1 or pieces(word) == [tokenizer.unk_token_id]

    words = [word for word in dict.fromkeys(map(normal, listed)) if is_new(word)]
    counts: Counter[str] = Counter()
    for word, count in Counter(word for text in sample if num_frequent for word in _WORD.findall(text)).items():
        counts[normal(word)] += count
    given, taken = set(listed), set(words)
    savings = {w: n * (len(pieces(w)) - 1) for w, n in counts.items() if n >= _MIN_COUNT and w not in given}
    ranked = sorted((w for w in savings if savings[w] > 0 and w not in taken), key=lambda w: (-savings[w], w))
    words += ranked[:num_frequent]
    if is_byte_level:
        tokenizer = _with_pieces(tokenizer, description, words)
    else:  # as an ordinary WordPiece, `cardio` would also begin `cardiology`
        tokenizer.add_tokens([AddedToken(word, single_word=not _HAN.search(word), normalized=True) for word in words])
    new = corpus_encoder(tokenizer)[0]
    before, after = (sum(map(len, e.encode_batch_fast(list(sample), add_special_tokens=False))) for e in (old, new))
    log.info("Added %d words: a sample of the corpus is %.1f%% shorter", len(words), 100 - 100 * after / max(before, 1))
    return ExtendedTokenizer(tokenizer, {pieces(word, new)[0]: pieces(word) for word in words})


def _with_pieces(
    tokenizer: transformers.PreTrainedTokenizerBase, description: dict, words: Sequence[str]
) -> transformers.PreTrainedTokenizerBase:
    """Pieces that no merge leads to: BPE takes one only when it is the whole word, with its space."""
    model, vocabulary = description["model"], tokenizer.get_vocab()
    for word in words:
        units = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(f" {word}")
        if len(units) > 1:
            raise UserError(f"tokenizer.add_words: {word!r} is not one word to this tokenizer.", "List its parts.")
        vocabulary.setdefault(units[0][0], len(vocabulary))
    model["vocab"], model["ignore_merges"] = vocabulary, True
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
