"""The labels that a corpus stores."""

import functools
import json
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from pretrain.data.readers.base import WORD_BREAK
from pretrain.data.store.shard import LABEL, LABEL_NAME, Shard
from pretrain.errors import DataSettingNeeded
from pretrain.storage.cache import Cache


class Labels(NamedTuple):
    source: str
    """Names the data in messages."""
    found: Set[str]
    """Every label or tag that occurs."""
    declared: Mapping[str, int] = {}
    """The classes that the files name in their metadata, each with its number in the first file that has it."""


def label_of(shard: Shard, record: int) -> str:
    """Where the file names its classes, the name. So files that number them differently agree."""
    stored = _stored_label(shard, record)
    return WORD_BREAK.join(_named(shard, one) for one in stored.split(WORD_BREAK)) if shard.class_names else stored


def read_labels(shards: Sequence[Shard], source: str, cache: Cache, may_be_empty: bool = False) -> Labels:
    """With `may_be_empty`, a record may have no class."""
    found: set[str] = set()
    declared: dict[str, int] = {}
    for shard in shards:
        stored = cache.get("classes", shard.footer_digest, functools.partial(_collect, shard))
        found.update(_named(shard, label) for label in json.loads(stored.read_text()))
        declared |= {name: number for number, name in enumerate(shard.class_names) if name not in declared}
    if "" in found and not may_be_empty:
        raise DataSettingNeeded(f"{source} has no labels.", "Add a column `label`, or set data.label_column.")
    return Labels(source, found - {""}, declared)


def _collect(shard: Shard, draft: Path) -> None:
    labels = {_stored_label(shard, record) for record in range(shard.records)}
    draft.write_text(json.dumps(sorted({name for label in labels for name in label.split(WORD_BREAK)})))


def _stored_label(shard: Shard, record: int) -> str:
    if LABEL_NAME in shard.layout:
        return shard.record(record, LABEL_NAME).tobytes().decode()
    return next(map(str, shard.record(record, LABEL).tolist()), "") if LABEL in shard.layout else ""


def _named(shard: Shard, label: str) -> str:
    return shard.class_names[int(label)] if label.isdecimal() and int(label) < len(shard.class_names) else label
