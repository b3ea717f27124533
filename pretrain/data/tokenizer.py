"""Loading a tokenizer, and the facts about it that training needs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer

from pretrain.errors import UserError, brief
from pretrain.storage.cache import digest
from pretrain.storage.text import read_text

BERT_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@dataclass(frozen=True)
class Vocabulary:
    size: int
    cls_id: int
    sep_id: int
    mask_id: int
    pad_id: int
    is_special: np.ndarray
    """A flag for each id."""
    fingerprint: str

    @classmethod
    def of(cls, tokenizer: transformers.PreTrainedTokenizerBase) -> "Vocabulary":
        ids = {
            "start": tokenizer.bos_token_id if tokenizer.cls_token is None else tokenizer.cls_token_id,
            "separator": tokenizer.eos_token_id if tokenizer.sep_token is None else tokenizer.sep_token_id,
            "mask": tokenizer.mask_token_id,
            "padding": tokenizer.pad_token_id,
        }
        if missing := [role for role, token_id in ids.items() if token_id is None]:
            raise UserError(
                f"tokenizer.name: {tokenizer.name_or_path} has no {' and no '.join(missing)} token.",
                "Use the tokenizer of a masked language model, or leave tokenizer.name out to learn one.",
            )
        pieces = tokenizer.get_vocab()
        is_special = np.zeros(max(pieces.values()) + 1, bool)
        is_special[tokenizer.all_special_ids] = True
        return cls(len(is_special), *ids.values(), is_special, digest([pieces, ids]))  # type: ignore[call-arg]


def load_tokenizer(name: str, lowercase: bool | None = None) -> transformers.PreTrainedTokenizerBase:
    path = Path(name).expanduser()
    if (path / "vocab.txt").is_file() and not any(path.glob("tokenizer*.json")):
        path /= "vocab.txt"
    if path.is_file():
        return _from_vocabulary_file(path, lowercase)
    if lowercase is not None:
        raise UserError(
            f"tokenizer.lowercase is set, but {name} has its own rule for letter case.",
            "Leave tokenizer.lowercase out: it is for a vocab.txt or a learnt tokenizer.",
        )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(path) if path.is_dir() else name, trust_remote_code=False
        )
    except Exception as error:  # the hub client and each file format have errors of their own
        raise UserError(
            f"tokenizer.name: cannot load {name}: {brief(error)}", "Give a hub id, a folder or a vocab.txt."
        ) from error
    # From a folder without tokenizer files, transformers makes one of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} holds no usable tokenizer.", "Name one in tokenizer.name.")
    return tokenizer


def wordpiece(pieces: list[str], lowercase: bool, strip_accents: bool | None) -> transformers.PreTrainedTokenizerBase:
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowercase, strip_accents=strip_accents)


def corpus_encoder(tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[Tokenizer, str]:
    """A copy that cuts and pads nothing and reads "[MASK]" as text, and a digest of how it behaves."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    description |= {"truncation": None, "padding": None, "post_processor": None, "decoder": None}
    if "dropout" in description["model"]:
        description["model"]["dropout"] = None
    encoder = Tokenizer.from_str(json.dumps(description))
    encoder.encode_special_tokens = True
    return encoder, digest(description)


def _from_vocabulary_file(path: Path, lowercase: bool | None) -> transformers.PreTrainedTokenizerBase:
    pieces = read_text(path).rstrip("\n").split("\n")
    if missing := [token for token in BERT_SPECIAL_TOKENS if token not in pieces]:
        raise UserError(
            f"tokenizer.name: {path} has no line for {', '.join(missing)}.",
            "A vocab.txt has one WordPiece a line. For other kinds, name the tokenizer's folder.",
        )
    if lowercase is None:
        # Chinese and uncased vocabularies hold a few capitals too, but only in markers like <S> and [CLS].
        lowercase = not any(piece.isalpha() and piece != piece.lower() for piece in pieces)
    return wordpiece(pieces, lowercase, strip_accents=None)
