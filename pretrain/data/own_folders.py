"""Recognizing runs, fine-tunings, checkpoints, models and caches, so that a search never takes them for data."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pretrain.data.files import DataFile, LocalFile
from pretrain.data.folder_contents import narrowed
from pretrain.data.store.prepared import MANIFEST
from pretrain.errors import UserError
from pretrain.storage.run_layout import FINETUNING, MARKER, SCORECARD, SWEEP

Folder = tuple[str, ...]

_MARKERS = (MARKER, FINETUNING, SWEEP, SCORECARD, "checkpoint.json")
_OUR_JSON = re.compile(rb'\s*\{\s*"format":\s*\d+\s*,')
"""How ours start. A user's data may have the same name."""
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin|model\.onnx")
_CACHE_ENTRY = re.compile(
    r"(digests|downloads|indexes|manifests|objects|shards|vocabularies)/([0-9a-f]{2})/\2[0-9a-f]{30}"
)


def without_own_folders(files: list[DataFile], depth: int, key: str, is_named: bool = False) -> list[DataFile]:
    """The search starts in a folder whose path has `depth` parts. With `is_named`, it is all that the setting names."""
    contents = folder_listing(files)
    caches = {
        file.parts[:at]
        for file in files
        for at in range(depth, len(file.parts) - 2)
        if _CACHE_ENTRY.match("/".join(file.parts[at : at + 3]))
    }

    def entry(folder: Folder, name: str) -> DataFile:
        return contents(folder)[name] or LocalFile(Path(*folder, name))

    def is_run(folder: Folder) -> bool:
        found = contents(folder)
        markers = [entry(folder, name) for name in _MARKERS if name in found]
        if not markers and "metrics.jsonl" in found:  # a glob at a URL lists nothing but its matches
            markers = list(filter(None, [entry(folder, "metrics.jsonl").sibling(MARKER)]))
        return any(_OUR_JSON.match(marker.start(64)) for marker in markers)

    @functools.cache
    def is_within_ours(folder: Folder) -> bool:
        if len(folder) <= depth:
            return False
        if is_within_ours(folder[:-1]) or folder in caches or is_run(folder):
            return True
        return "config.json" in contents(folder) and any(map(_WEIGHTS.fullmatch, contents(folder)))

    if is_named and files:
        root = files[0].parts[:depth]
        if is_run(root):
            raise UserError(f"{key} names the folder of a run, not data.", "Name the files that hold your text.")
        if root in caches and not any(file.parts[-1] == MANIFEST for file in files):
            caches |= {file.parts[: depth + 1] for file in files if _CACHE_ENTRY.match("/".join(file.parts[depth:]))}
    kept = [file for file in files if not is_within_ours(file.parts[:-1])]
    return narrowed(files, kept, key, "the files of runs, models and caches")


def folder_listing(files: Sequence[DataFile]) -> Callable[[Folder], Mapping[str, DataFile | None]]:
    """Gives a folder's names. At a URL, where a look costs a request, it knows only `files`, and gives them too."""

    @functools.cache
    def listed() -> dict[Folder, dict[str, DataFile]]:
        folders: dict[Folder, dict[str, DataFile]] = defaultdict(dict)
        for file in files:
            folders[file.parts[:-1]][file.parts[-1]] = file
        return folders

    @functools.cache
    def contents(folder: Folder) -> Mapping[str, DataFile | None]:
        with suppress(OSError):
            if not files or isinstance(files[-1], LocalFile):
                return dict.fromkeys(os.listdir(Path(*folder)))  # noqa: PTH208
        return listed()[folder]

    return contents
