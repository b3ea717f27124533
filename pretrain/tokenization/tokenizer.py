"""Loading a tokenizer, and the facts about it that training needs."""

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer

from pretrain.errors import PretrainError, UserError, brief
from pretrain.storage.cache import digest
from pretrain.tokenization.files import FILE_PATTERNS, from_file, refuse_settings

SENTINEL = "<extra_id_{}>"


@dataclass(frozen=True)
class Vocabulary:
    size: int
    cls_id: int
    sep_id: int
    mask_id: int | None
    pad_id: int
    is_special: np.ndarray
    """A flag for each id."""
    fingerprint: str
    has_start: bool = True
    """If not, `cls_id` is the padding id, on which T5 starts its decoder."""
    sentinels: tuple[int, ...] = ()
    surfaces: Callable[[], list[str]] = list
    """Returns each token as it appears in running text."""
    pair_separators: int = 1
    """How many separators the tokenizer puts between the texts of a pair. RoBERTa's puts two."""
    marks_segments: bool = True
    """Whether it gives the second text of a pair another token type id."""
    keeps_case: bool = True
    """Cased and lowercasing tokenizers may have the same tokens, so `fingerprint` does not show this."""

    @classmethod
    def of(cls, tokenizer: transformers.PreTrainedTokenizerBase) -> "Vocabulary":
        start = tokenizer.bos_token_id if tokenizer.cls_token is None else tokenizer.cls_token_id
        separator = tokenizer.eos_token_id if tokenizer.sep_token is None else tokenizer.sep_token_id
        if separator is None:
            raise UserError(
                f"tokenizer.name: {tokenizer.name_or_path} has no separator or end token.",
                "Use a language model's tokenizer, or leave tokenizer.name out to train one.",
            )
        padding = separator if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        ids = {"start": start, "separator": separator, "mask": tokenizer.mask_token_id, "padding": padding}
        pieces = tokenizer.get_vocab()
        names = itertools.takewhile(pieces.__contains__, map(SENTINEL.format, itertools.count()))
        sentinels = tuple(pieces[name] for name in names)
        is_special = np.zeros(max(pieces.values()) + 1, bool)
        is_special[[*tokenizer.all_special_ids, *sentinels]] = True
        pair, normalizer = tokenizer.backend_tokenizer.encode("", ""), tokenizer.backend_tokenizer.normalizer
        return cls(
            size=len(is_special),
            cls_id=padding if start is None else start,
            sep_id=separator,
            mask_id=tokenizer.mask_token_id,
            pad_id=padding,
            is_special=is_special,
            fingerprint=digest([pieces, ids]),
            has_start=start is not None,
            sentinels=sentinels,
            surfaces=functools.partial(_surfaces, tokenizer, len(is_special)),
            pair_separators=max(
                1, list(itertools.compress(pair.ids, pair.attention_mask)).count(separator) - 1 - (start == separator)
            ),
            marks_segments="token_type_ids" in tokenizer.model_input_names and any(pair.type_ids),
            keeps_case=not normalizer or "A" in normalizer.normalize_str("A"),
        )


def _surfaces(tokenizer: transformers.PreTrainedTokenizerBase, size: int) -> list[str]:
    """Decoded after another token, so that the tokenizer's own decoder says where a space goes."""
    backend = tokenizer.backend_tokenizer
    anchor = tokenizer.all_special_ids[0]
    before = len(backend.decode([anchor], skip_special_tokens=False))
    return [
        text[before:] for text in backend.decode_batch([[anchor, n] for n in range(size)], skip_special_tokens=False)
    ]


def load_tokenizer(
    name: str, lowercase: bool | None = None, kind: str | None = None, key: str = "tokenizer.name"
) -> transformers.PreTrainedTokenizerBase:
    path = Path(name).expanduser()
    if path.name == "tokenizer.json" and path.is_file() and path.with_name("tokenizer_config.json").exists():
        path = path.parent  # the config says which token is which
    file = path if path.is_file() else _bare_file_in(path)
    try:
        if file:
            return from_file(file, kind, lowercase, key)
        refuse_settings(name, kind, lowercase)
        source = str(path) if path.is_dir() else name
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except PretrainError:
        raise
    except Exception as error:  # tokenizers raises plain Exceptions, and protobuf and the hub client other types
        remedy = "Check that the file is complete." if file else "Give a hub id, a folder or a tokenizer's file."
        raise UserError(f"{key}: cannot load {file or name}: {brief(error)}", remedy) from error
    # From a folder without tokenizer files, transformers builds a tokenizer that has only special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} holds no usable tokenizer.", f"Name one in {key}.")
    return tokenizer


def _bare_file_in(folder: Path) -> Path | None:
    """None if transformers can infer the tokenizer's class from the folder."""
    files = [file for pattern in FILE_PATTERNS for file in sorted(folder.glob(pattern))] if folder.is_dir() else []
    if not files or (folder / "tokenizer_config.json").exists():
        return None
    return files[0] if files[0].name == "vocab.txt" or not (folder / "config.json").exists() else None


def corpus_encoder(tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[Tokenizer, str]:
    """A copy that neither truncates nor pads and reads "[MASK]" as text, and a digest of how it behaves."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    description |= {"truncation": None, "padding": None, "post_processor": None, "decoder": None}
    if "dropout" in description["model"]:
        description["model"]["dropout"] = None
    _hide_special_tokens(description)
    encoder = Tokenizer.from_str(json.dumps(description))
    encoder.encode_special_tokens = True
    return encoder, digest(description)


def _hide_special_tokens(description: dict[str, Any]) -> None:
    """Unigram and word-level models find "</s>" in their own vocabulary. Under names that no text has, they cannot."""
    special = [token for token in description["added_tokens"] if token["special"]]
    hidden = {token["content"]: f"\ufffe {token['id']}" for token in special}
    for token in special:
        token["content"] = hidden[token["content"]]
    model = description["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): index for piece, index in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if hidden.keys().isdisjoint([*pair, "".join(pair)])]


def save_tokenizer(tokenizer: transformers.PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(str(error)) from error  # how `tokenizers` reports a full disk
