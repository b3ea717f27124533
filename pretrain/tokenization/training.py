"""The algorithms that train a tokenizer. The same text always gives the same vocabulary."""

import functools
import io
from collections import Counter
from collections.abc import Callable, Iterator

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from pretrain.errors import UserError, brief
from pretrain.storage.shipped import optional_library
from pretrain.tokenization import files
from pretrain.tokenization.files import BERT_SPECIAL_TOKENS

Sample = Callable[[], Iterator[str]]
"""Yields the training text, anew on each call."""

_MAX_LINE_BYTES = 1 << 18
"""Enough for any passage that the readers yield."""


def wrap_trained(trained: Tokenizer, kind: str, lowercase: bool) -> transformers.PreTrainedTokenizerBase:
    if kind != "wordpiece":
        return files.with_roles(trained)
    vocabulary = trained.get_vocab()
    # Accents are kept, because in most languages they distinguish words.
    return files.wordpiece(sorted(vocabulary, key=vocabulary.__getitem__), lowercase, strip_accents=False)


def _wordpiece(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    counts: Counter[str] = Counter()
    for text in sample():
        counts.update(text)
    alphabet = _alphabet(tokenizer, counts, max_pieces=(size - len(BERT_SPECIAL_TOKENS)) * 3 // 4)
    # The trainer numbers its first pieces in hash order and breaks ties by number. Numbering them here fixes both.
    letters = [piece for piece in alphabet if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=BERT_SPECIAL_TOKENS + alphabet,
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample(), trainer)
    return tokenizer


def _alphabet(tokenizer: Tokenizer, counts: Counter[str], max_pieces: int) -> list[str]:
    """The most frequent characters, each also as a ## piece if it can occur inside a word."""
    normalized: Counter[str] = Counter()
    for character, count in counts.items():
        for letter in tokenizer.normalizer.normalize_str(character).replace(" ", ""):
            normalized[letter] += count
    pieces: list[str] = []
    for letter in sorted(normalized, key=lambda letter: (-normalized[letter], letter)):
        joins = len(tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{letter}"))) == 1
        if len(pieces) + 1 + joins > max_pieces:
            break
        pieces += [letter, f"##{letter}"] if joins else [letter]
    return sorted(pieces)


def _bpe(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(alphabet) + len(BERT_SPECIAL_TOKENS)):
        raise UserError(f"tokenizer.vocab_size is {size}.", f"BPE has a token per byte, so it needs at least {least}.")
    tokenizer = files.byte_level(models.BPE(), lowercase)
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=BERT_SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample(), trainer)
    return tokenizer


def _unigram(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    """Uses SentencePiece, because the trainer in `tokenizers` is not deterministic and hosts would disagree."""
    sentencepiece = optional_library("sentencepiece", "tokenizer.kind: unigram")
    pad, unknown, *controls = BERT_SPECIAL_TOKENS
    lines = [line for text in sample() for line in text.split("\n")]
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=(model := io.BytesIO()),
            vocab_size=size,
            hard_vocab_limit=False,
            normalization_rule_name="nmt_nfkc_cf" if lowercase else "nmt_nfkc",
            max_sentence_length=_MAX_LINE_BYTES,
            pad_id=0,
            pad_piece=pad,
            unk_id=1,
            unk_piece=unknown,
            bos_id=-1,
            eos_id=-1,
            control_symbols=controls,
            num_threads=16,  # the order of its sums, and so the result, depends on this
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Cannot train a unigram vocabulary: {brief(error)}", "Raise tokenizer.vocab_size.") from None
    return files.from_sentencepiece(model.getvalue())


def _word_level(kind: str, sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = files.unit_splitter(kind)
    trainer = trainers.WordLevelTrainer(vocab_size=size, special_tokens=BERT_SPECIAL_TOKENS, show_progress=False)
    tokenizer.train_from_iterator((text.lower() if lowercase else text for text in sample()), trainer)
    vocabulary = tokenizer.get_vocab()
    ordinary = sorted(vocabulary.keys() - BERT_SPECIAL_TOKENS, key=vocabulary.__getitem__)
    return files.word_level(BERT_SPECIAL_TOKENS + ordinary, kind, lowercase).backend_tokenizer


TRAINERS: dict[str, Callable[[Sample, int, bool], Tokenizer]] = {
    "wordpiece": _wordpiece,
    "bpe": _bpe,
    "unigram": _unigram,
    "char": functools.partial(_word_level, "char"),
    "space": functools.partial(_word_level, "space"),
}
