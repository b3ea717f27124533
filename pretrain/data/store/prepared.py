"""A prepared store: a folder with a source's shards and their tokenizer, which needs neither the text nor the cache."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from pretrain.data.store.shard import Shard
from pretrain.errors import UserError, refuse_newer
from pretrain.storage.cache import Cache, digest
from pretrain.storage.text import read_text
from pretrain.tokenization.tokenizer import Vocabulary, save_tokenizer

MANIFEST = "pretrain-store.json"
FORMAT = 1
TARGET_TOKENIZER = "target_tokenizer"

Epochs = Sequence[Sequence[Shard]]
"""The shards of each epoch. Training cycles through them, and most sources have only one."""


def write_store(
    epochs: Epochs,
    tokenizer: transformers.PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    cache: Cache,
    target: transformers.PreTrainedTokenizerBase | None = None,
) -> Path:
    names = [[f"{shard.path.stem}.shard" for shard in shards] for shards in epochs]

    def write(draft: Path) -> None:
        save_tokenizer(tokenizer, draft / "tokenizer")
        if target is not None:
            save_tokenizer(target, draft / TARGET_TOKENIZER)
        for name, path in {f"{shard.path.stem}.shard": shard.path for shards in epochs for shard in shards}.items():
            try:
                os.link(path.resolve(), draft / name)
            except OSError:  # not every file system has hard links
                shutil.copyfile(path, draft / name)
        manifest = {
            "format": FORMAT,
            "vocabulary": vocabulary.fingerprint,
            "keeps_case": vocabulary.keeps_case,
            "epochs": names,
            "footers": _footers(epochs),
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")

    return cache.get("stores", [FORMAT, vocabulary.fingerprint, names], write)


def open_store(folder: Path, vocabulary: Vocabulary) -> Epochs:
    try:
        manifest = _migrated(json.loads(read_text(folder / MANIFEST)), folder)
        paths = [[folder / Path(name).name for name in names] for names in manifest["epochs"]]
        if not paths or not all(paths):
            raise ValueError
        fingerprint, keeps_case, footers = manifest["vocabulary"], manifest["keeps_case"], manifest["footers"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{folder / MANIFEST} is cut short or corrupt.", "Copy the store again.") from None
    if fingerprint != vocabulary.fingerprint or keeps_case not in (None, vocabulary.keeps_case):
        raise UserError(
            f"{folder} was prepared with another tokenizer than this run's.",
            f"Set tokenizer.name to {folder / 'tokenizer'}, or prepare the text again.",
        )
    epochs = [[Shard(path) for path in group] for group in paths]
    if _footers(epochs) != footers:
        raise UserError(f"{folder}: the shards are not those that {MANIFEST} lists.", "Copy the store again.")
    return epochs


def _migrated(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A stored manifest of any known format, with all the keys of the current one."""
    refuse_newer(folder, manifest["format"], FORMAT)
    return {"keeps_case": None} | manifest


def _footers(epochs: Epochs) -> str:
    return digest([[shard.footer_digest for shard in shards] for shards in epochs])
