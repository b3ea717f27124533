"""The classes of a labelled corpus."""

import difflib
import json
import logging
import re
from collections.abc import Sequence, Set
from pathlib import Path

from pretrain.data.readers.base import MAX_CLASSES, WORD_BREAK
from pretrain.data.readers.columns import listed
from pretrain.data.store.shard import LABEL, LABEL_NAME, Shard
from pretrain.errors import DataSettingNeeded, UserError
from pretrain.storage.cache import Cache
from pretrain.storage.text import printable

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NO_VALUE = re.compile(r"nan|n/?a|null|inf|#.+|[-?]", re.IGNORECASE)

log = logging.getLogger(__name__)


def label_of(shard: Shard, record: int) -> str:
    if LABEL_NAME in shard.layout:
        return shard.record(record, LABEL_NAME).tobytes().decode()
    return next(map(str, shard.record(record, LABEL).tolist()), "") if LABEL in shard.layout else ""


def label_names(shards: Sequence[Shard], cache: Cache) -> set[str]:
    """Every label or tag that occurs."""
    names: set[str] = set()
    for shard in shards:

        def collect(draft: Path, shard: Shard = shard) -> None:
            labels = {label_of(shard, record) for record in range(shard.records)}
            draft.write_text(json.dumps(sorted({name for label in labels for name in label.split(WORD_BREAK)})))

        names.update(json.loads(cache.get("classes", shard.footer_digest, collect).read_text()))
    if "" in names:
        raise DataSettingNeeded("The data has no labels.", "Add a column `label`, or set data.label_column.")
    return names


def refuse_constant(names: Set[str], source: str) -> None:
    if len(names) == 1:
        raise DataSettingNeeded(
            f"{source} has only one label, {listed(names)}, so there is nothing to learn.",
            "Add records with other labels, or check data.label_column.",
        )


def number_classes(names: Set[str], source: str) -> dict[str, int]:
    """Each label's id: integers by value, so that 0, 1, 2 keep their numbers, and names alphabetically."""
    refuse_constant(names, source)
    if "-1" in names and "0" in names:
        raise UserError(f"{source} has the label -1, which often means none.", "Remove those, or name the classes.")
    if len(names) > MAX_CLASSES:
        problem = f"{source} has {len(names):,} different labels, and a classifier takes up to {MAX_CLASSES:,}."
        raise DataSettingNeeded(problem, "Check data.label_column.")
    words = sorted(name for name in names if not _INTEGER.fullmatch(name))
    if words and len(names) - len(words) > len(words):
        if all(map(_NO_VALUE.fullmatch, words)):
            raise UserError(f"{source} has the label {listed(words)} among numbers.", "Fix or remove those records.")
        log.warning("The labels of %s are numbers, except for %s", source, listed(words))
    if twins := [name for name in words if name != name.lower() and name.lower() in names]:
        log.warning("%s has the labels %s, which count as two", source, listed([twins[0], twins[0].lower()]))
    return {name: number for number, name in enumerate(sorted(names) if words else sorted(sorted(names), key=int))}


def refuse_unseen(names: Set[str], known: Set[str], source: str) -> None:
    if unseen := sorted(names - known):
        close = difflib.get_close_matches(unseen[0], sorted(known), n=1)
        remedy = f"Did you mean {printable(close[0])}?" if close else f"Fix them. Known: {listed(sorted(known))}."
        raise UserError(f"{source} has labels that were not in the training data: {listed(unseen)}.", remedy)
