"""Finding the files that `data` names, and how to read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from pretrain.config.experiment import DataConfig, as_list
from pretrain.data.cleaning import Cleaning
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.data.files import DataFile
from pretrain.data.readers.base import ReadOptions
from pretrain.data.store.bundles import is_store
from pretrain.data.store.corpus import Corpus
from pretrain.data.store.manifests import Manifest, hash_files
from pretrain.data.store.source import Source
from pretrain.data.tasks import Executor
from pretrain.distributed import ALONE, Ranks
from pretrain.errors import UserError
from pretrain.objectives.base import Objective
from pretrain.objectives.examples import Examples
from pretrain.storage.cache import Cache

Value = TypeVar("Value")


class FileGroup(NamedTuple):
    key: str
    """The setting that names them."""
    entries: Sequence[str]
    files: Sequence[DataFile]


@dataclass(frozen=True)
class DataFiles:
    train: Sequence[FileGroup]
    """A group for each source of a mixture."""
    eval: Mapping[str, FileGroup]
    probe: FileGroup | None
    options: ReadOptions
    cache: Cache
    cleaning: Cleaning
    max_tokens: int | None
    checks_stores: bool = True
    """Only an estimate may do without, and it then needs a cache of its own."""

    @property
    def groups(self) -> list[FileGroup]:
        return [*self.train, *self.eval.values(), *([self.probe] if self.probe else [])]

    def selects_from(self, group: FileGroup) -> bool:
        """Whether this source of data.train has text that is cleaned, or read only in part."""
        return bool(self.cleaning or self.max_tokens) and not all(map(is_store, group.files))

    def with_prefixes(self, prefixes: tuple[str, str]) -> "DataFiles":
        """Pairs are tokenized with them, as they are when the model is used."""
        return replace(self, options=replace(self.options, prefixes=prefixes)) if self.options.needs_column else self

    @cached_property
    def train_files(self) -> list[DataFile]:
        return list(dict.fromkeys(file for group in self.train for file in group.files))


class Probe(NamedTuple):
    examples: Examples
    corpus: Corpus


@dataclass(frozen=True)
class Sources:
    """The files, once they are tokenized."""

    train: Sequence[Source]
    eval: Mapping[str, Source]
    probe: Probe | None = None


def find_data_files(
    data: DataConfig, objective: type[Objective], cache: Cache, trains: bool = True, ranks: Ranks = ALONE
) -> DataFiles:
    """Only the first rank looks at the files. Without `trains`, only `data.eval` is looked at."""

    def find(entries: list[str], key: str) -> FileGroup:
        return FileGroup(key, entries, find_files(entries, key, cache.folder))

    def find_all() -> tuple[list[FileGroup], dict[str, FileGroup], FileGroup | None]:
        train = [find(source, "data.train") for source in sources if trains]
        sets = {name: find(entries, "data.eval") for name, entries in named_sets(data.eval).items()}
        probe = find([data.probe], "data.probe") if data.probe and trains else None
        for name in sets.keys() & set(objective.terms):
            raise UserError(f"data.eval: {name} is also the name of a loss term.", "Give the set another name.")
        return train, sets, probe

    with ranks.together():
        cleaning = Cleaning.of(data if trains else DataConfig())
    entries = as_list(data.train)
    sources = [[entry] for entry in entries] if entries and (data.weights or data.temperature) else [entries]
    train, sets, probe = _from_first_rank([sources, data.eval, data.probe], find_all, ranks)
    options = ReadOptions.of(data, objective.needs.column, objective.needs.label_kind)
    return DataFiles(train, sets, probe, options, cache, cleaning, data.max_tokens if trains else None)


def identify_files(files: DataFiles, ranks: Ranks, executor: Executor) -> None:
    """The first rank looks up the manifests. The others only help to read new large files.

    The first time, this reads all the text, so it comes after the quick checks. A second call has nothing left to do.
    """
    groups = files.groups[len(files.train) if files.max_tokens else 0 :]  # a budget reads only a part
    manifests, setting = [Manifest(group.files, files.cache) for group in groups], [group[:2] for group in groups]
    unread = _from_first_rank(setting, lambda: [manifest.unread() for manifest in manifests], ranks)
    with ranks.together():
        large = [manifest.files[n] for manifest, places in zip(manifests, unread, strict=True) for n in places]
        own = [one.path for file in large[ranks.rank :: ranks.size] for one in (file, file.index) if one]
        hash_files(own, executor, files.cache)
    digests = _from_first_rank(setting, lambda: [manifest.digests() for manifest in manifests], ranks)
    for manifest, found in zip(manifests, digests, strict=True):
        manifest.apply(found)


def _from_first_rank(setting: Any, find: Callable[[], Value], ranks: Ranks) -> Value:
    """A rank with another setting finds its own, and is told so when the ranks compare their data."""
    found: Any = None
    with ranks.together():
        if ranks.is_main:
            found = find()
    theirs, found = ranks.broadcast((setting, found))
    with ranks.together():
        found = found if theirs == setting else find()
    return found
