"""Learning a WordPiece tokenizer from a bounded sample. The same text always gives the same vocabulary."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from pretrain.config import TokenizerConfig
from pretrain.data.readers import format_of, read_passages
from pretrain.data.readers.base import ReadOptions
from pretrain.data.tokenizer import BERT_SPECIAL_TOKENS, wordpiece
from pretrain.errors import UserError
from pretrain.storage.cache import Cache

SAMPLE_CHARACTERS = 100_000_000
_METHOD = 1

log = logging.getLogger(__name__)


def learn_tokenizer(
    files: Sequence[Path], options: ReadOptions, config: TokenizerConfig, cache: Cache
) -> transformers.PreTrainedTokenizerBase:
    lowercase = bool(config.lowercase)

    def learn(draft: Path) -> None:
        log.info("Learning a WordPiece vocabulary of up to %s pieces", f"{config.vocab_size:,}")
        draft.write_text(json.dumps(_learn_pieces(files, options, config.vocab_size, lowercase)))

    contents = [(cache.content_digest(file), format_of(file)) for file in files]
    path = cache.get("vocabularies", [_METHOD, contents, vars(options), config.vocab_size, lowercase], learn)
    # Accents stay: in most languages they tell words apart.
    return wordpiece(json.loads(path.read_text()), lowercase, strip_accents=False)


def _learn_pieces(files: Sequence[Path], options: ReadOptions, size: int, lowercase: bool) -> list[str]:
    learner = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    learner.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    learner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    counts: Counter[str] = Counter()
    for text in _sample(files, options):
        counts.update(text)
    alphabet = _alphabet(learner, counts, room=(size - len(BERT_SPECIAL_TOKENS)) * 3 // 4)
    if not alphabet:
        raise UserError(f"data.train: {files[0]} holds no text.", "Remove it from the list, or fill it.")
    # The trainer numbers its first pieces in hash order and breaks ties by number. Numbering them here fixes both.
    letters = [piece for piece in alphabet if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=BERT_SPECIAL_TOKENS + alphabet,
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    learner.train_from_iterator(_sample(files, options), trainer)
    vocabulary = learner.get_vocab()
    return sorted(vocabulary, key=vocabulary.__getitem__)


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


def _sample(files: Sequence[Path], options: ReadOptions) -> Iterator[str]:
    """The start of each file, in proportion to its size."""
    sizes = [file.stat().st_size for file in files]
    share = SAMPLE_CHARACTERS / max(sum(sizes), 1)
    for file, size in zip(files, sizes, strict=True):
        room = size * share
        for passage in read_passages(file, options):
            yield passage.text
            room -= len(passage.text)
            if room < 0:
                break
