"""Learning a tokenizer from a bounded sample. The same text always gives the same vocabulary."""

import functools
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from pretrain.config.experiment import TokenizerConfig
from pretrain.data.disk_space import check_room
from pretrain.data.files import DataFile
from pretrain.data.readers import read_passages, suffix_of
from pretrain.data.readers.base import PASSAGE_CHARACTERS, WORD_BREAK, Reading, ReadOptions
from pretrain.errors import UserError, brief
from pretrain.storage.cache import Cache
from pretrain.storage.shipped import optional_library
from pretrain.tokenization.files import (
    BERT_SPECIAL_TOKENS,
    byte_level,
    from_sentencepiece,
    unit_splitter,
    whole_units,
    with_roles,
    wordpiece,
)

SAMPLE_CHARACTERS = 100_000_000
_UNIGRAM_CHARACTERS = 20_000_000
"""Its trainer holds a suffix array of the whole sample."""
_LEAST_FILES = 100
_METHOD = 3

Sample = Callable[[], Iterator[str]]

log = logging.getLogger(__name__)


def learn_tokenizer(
    files: Sequence[DataFile], options: ReadOptions, config: TokenizerConfig, cache: Cache
) -> transformers.PreTrainedTokenizerBase:
    kind, size, lowercase = config.kind or "wordpiece", config.vocab_size, bool(config.lowercase)
    # Of very many files, only some need to be opened, or fetched.
    files = files[:: max(1, min(len(files) // _LEAST_FILES, sum(file.size for file in files) // SAMPLE_CHARACTERS))]
    check_room([file for file in files if not file.is_known(cache)], 2, cache)

    def learn(draft: Path) -> None:
        budget = _UNIGRAM_CHARACTERS if kind == "unigram" else SAMPLE_CHARACTERS
        sample = functools.partial(sample_text, files, options, budget, cache)
        if not any(text.strip() for text in sample()):
            raise UserError(f"data.train: {files[0]} holds no text.", "Remove it from the list, or fill it.")
        log.info("Learning a %s vocabulary of up to %s pieces", kind, f"{size:,}")
        draft.write_text(_LEARNERS[kind](sample, size, lowercase).to_str(), encoding="utf-8")

    contents = [(file.identity(cache), suffix_of(file.parts[-1])) for file in files]
    path = cache.get("vocabularies", [_METHOD, contents, vars(options), kind, size, lowercase], learn)
    learnt = Tokenizer.from_file(str(path))
    if kind != "wordpiece":
        return with_roles(learnt)
    vocabulary = learnt.get_vocab()
    # Accents stay: in most languages they tell words apart.
    return wordpiece(sorted(vocabulary, key=vocabulary.__getitem__), lowercase, strip_accents=False)


def _wordpiece(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    learner = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    learner.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    learner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    counts: Counter[str] = Counter()
    for text in sample():
        counts.update(text)
    alphabet = _alphabet(learner, counts, room=(size - len(BERT_SPECIAL_TOKENS)) * 3 // 4)
    # The trainer numbers its first pieces in hash order and breaks ties by number. Numbering them here fixes both.
    letters = [piece for piece in alphabet if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=BERT_SPECIAL_TOKENS + alphabet,
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    learner.train_from_iterator(sample(), trainer)
    return learner


def _alphabet(learner: Tokenizer, counts: Counter[str], room: int) -> list[str]:
    """The commonest characters, each also as a continuation if it can stand inside a word."""
    normalised: Counter[str] = Counter()
    for character, count in counts.items():
        for letter in learner.normalizer.normalize_str(character).replace(" ", ""):
            normalised[letter] += count
    pieces: list[str] = []
    for letter in sorted(normalised, key=lambda letter: (-normalised[letter], letter)):
        joins = len(learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(f"a{letter}"))) == 1
        if len(pieces) + 1 + joins > room:
            break
        pieces += [letter, f"##{letter}"] if joins else [letter]
    return sorted(pieces)


def _bpe(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(alphabet) + len(BERT_SPECIAL_TOKENS)):
        raise UserError(
            f"tokenizer.vocab_size is {size}.", f"BPE has a piece for each byte: it needs at least {least}."
        )
    learner = byte_level(models.BPE(), lowercase)
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=BERT_SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(sample(), trainer)
    return learner


def _unigram(sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    """By SentencePiece: the trainer in `tokenizers` gives another vocabulary each time, so hosts would disagree."""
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
            max_sentence_length=4 * PASSAGE_CHARACTERS,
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
        raise UserError(f"Cannot learn a unigram vocabulary: {brief(error)}", "Raise tokenizer.vocab_size.") from None
    return from_sentencepiece(model.getvalue())


def _commonest(kind: str, sample: Sample, size: int, lowercase: bool) -> Tokenizer:
    learner = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    learner.pre_tokenizer = unit_splitter(kind)
    trainer = trainers.WordLevelTrainer(vocab_size=size, special_tokens=BERT_SPECIAL_TOKENS, show_progress=False)
    learner.train_from_iterator((text.lower() if lowercase else text for text in sample()), trainer)
    vocabulary = learner.get_vocab()
    ordinary = sorted(vocabulary.keys() - BERT_SPECIAL_TOKENS, key=vocabulary.__getitem__)
    return whole_units(BERT_SPECIAL_TOKENS + ordinary, kind, lowercase).backend_tokenizer


_LEARNERS: dict[str, Callable[[Sample, int, bool], Tokenizer]] = {
    "wordpiece": _wordpiece,
    "bpe": _bpe,
    "unigram": _unigram,
    "char": functools.partial(_commonest, "char"),
    "space": functools.partial(_commonest, "space"),
}


def sample_text(files: Sequence[DataFile], options: ReadOptions, characters: int, cache: Cache) -> Iterator[str]:
    """The start of each file, in proportion to its size."""
    sizes = [max(file.size, 1) for file in files]
    share = characters / sum(sizes)
    options = replace(options, layout="lines")  # finding a file's layout may take all of the file
    for file, size in zip(files, sizes, strict=True):
        room = size * share
        for passage in read_passages(Reading(file.local(cache), options, str(file))):
            yield from filter(None, (passage.text.replace(WORD_BREAK, " "), passage.target))
            room -= len(passage.text)
            if room < 0:
                break
