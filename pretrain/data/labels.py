"""The classes of a labelled corpus."""

import json
from collections.abc import Sequence
from pathlib import Path

from pretrain.data.store import LABEL, LABEL_NAME, Shard
from pretrain.errors import UserError
from pretrain.storage.cache import Cache

MAX_CLASSES = 100_000


def label_of(shard: Shard, record: int) -> str:
    if LABEL_NAME in shard.layout:
        return shard.record(record, LABEL_NAME).tobytes().decode()
    return next(map(str, shard.record(record, LABEL).tolist()), "") if LABEL in shard.layout else ""


def find_classes(shards: Sequence[Shard], cache: Cache) -> dict[str, int]:
    """Each label's id. Whole numbers from 0 are their own ids; names are numbered in alphabetical order."""
    names: set[str] = set()
    for shard in shards:

        def collect(draft: Path, shard: Shard = shard) -> None:
            draft.write_text(json.dumps(sorted({label_of(shard, record) for record in range(shard.records)})))

        names.update(json.loads(cache.get("classes", shard.footer_digest, collect).read_text()))
    if "" in names:
        raise UserError("The data has no labels.", "Give a table with a column `label`, or set data.label_column.")
    if "-1" in names and "0" in names:
        raise UserError("Some records have the label -1, which often means none.", "Remove them, or name the classes.")
    if all(name.isdecimal() and len(name) < 6 and name == str(int(name)) for name in names) and len(names) > 1:
        return {str(number): number for number in range(max(map(int, names)) + 1)}
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"The data has {len(names):,} different labels, and a classifier takes 2 to {MAX_CLASSES:,}.",
            "Check data.label_column.",
        )
    return {name: number for number, name in enumerate(sorted(names))}
