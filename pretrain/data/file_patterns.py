"""Expanding the files, folders, globs and URLs of a setting into a list of files."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from pretrain.config.experiment import as_list
from pretrain.data.files import DataFile, LocalFile, UrlFile
from pretrain.data.readers import known_suffixes, suffix_of
from pretrain.data.store.prepared import MANIFEST
from pretrain.errors import UserError
from pretrain.storage import remote
from pretrain.storage.visibility import refresh

_NOT_DATA = re.compile(
    r"\..*|_SUCCESS|_(common_)?metadata|_(started|committed)_.*|(README|LICEN[CS]E)(\.\w+)?|epoch_\d+_metrics\.json"
    r"|dataset_(infos?|dict)\.json|state\.json|cache-.*\.arrow"
    r"|vocab\.(txt|json)|merges\.txt|tokenizer(_config)?\.json|special_tokens_map\.json"
)
_NUMBERED = re.compile(r"(part-|epoch_)(\d+)")
_EXAMPLES = re.compile(r"epoch_\d+\.json.*|.*\.(npz|tfrecords?|ofrecord|hdf5|h5|pt)(\.gz|-\d+-of-\d+)?")
_SET_NAME = re.compile(r"[^\W\d_][\w-]*")

log = logging.getLogger(__name__)


def named_sets(setting: Mapping[str, list[str] | str] | list[str] | str) -> dict[str, list[str]]:
    """The entries of `data.eval` by set. A single unnamed set has the name ""."""
    if not isinstance(setting, Mapping):
        return {"": as_list(setting)} if setting else {}
    for name in setting:
        if not _SET_NAME.fullmatch(str(name)):
            remedy = "Use a letter, then letters, digits and _, as in `news_2024`."
            raise UserError(f"data.eval: {name!r} cannot name a set.", remedy)
    return {name: as_list(entries) for name, entries in setting.items()}


def find_files(setting: list[str] | str, key: str, cache: Path | None = None) -> list[DataFile]:
    """The files in the order given, sorted by name within an entry. A file that is named twice counts once.

    A folder's search does not enter `cache`, so that what a run writes there never becomes its data.
    """
    if not as_list(setting) or not all(entry.strip(", ") for entry in as_list(setting)):
        raise UserError(f"{key} is empty.", f"Name text files, folders or globs, as in `{key}: [corpus/*.jsonl]`.")
    files: dict[str, DataFile] = {}
    for pattern in (pattern for entry in as_list(setting) for pattern in _patterns(entry)):
        found = _at_url(pattern, key) if remote.is_url(pattern) else _on_disk(pattern, key, cache)
        if not found:
            remedy = f"A folder is searched for {', '.join(known_suffixes())}. Name other files with a glob."
            raise UserError(f"{key}: {pattern} holds no text files.", remedy)
        for file in found:
            files.setdefault(file.address, file)
    return list(files.values())


def absolute(entry: str) -> str:
    """An entry that means the same from any working folder."""
    patterns, here = _patterns(entry), Path(glob.escape(str(Path.cwd())).replace(",", "[,]"))

    def of(pattern: str) -> str:
        if remote.is_url(pattern):
            return pattern
        path = Path(pattern).expanduser()
        is_plain = path.exists() and (len(patterns) == 1 or "," not in str(Path.cwd()))
        return str(path.absolute() if is_plain else here / (glob.escape(str(path)) if path.exists() else path))

    return ",".join(map(of, patterns))


def _patterns(entry: str) -> list[str]:
    """Split an entry at its commas, unless they are part of a file's name."""
    if remote.is_url(entry):
        return re.split(r", *(?=[A-Za-z][A-Za-z0-9+]*://)", entry)
    if "," not in entry or _matches(entry):
        return [entry]
    return [pattern.strip() for pattern in re.split(r",(?!\])", entry) if pattern.strip()]


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    # Unlike Path.exists, this accepts a comma-separated list that is too long for a file name.
    return [path] if os.path.exists(path) else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH110, PTH207


def _on_disk(pattern: str, key: str, cache: Path | None) -> list[DataFile]:
    if not (matches := _matches(pattern)):
        refresh(Path(pattern).expanduser())  # another host may have just written it
    if not (matches := matches or _matches(pattern)):
        cause = "matches no file" if glob.escape(pattern) != pattern else "does not exist"
        raise UserError(f"{key}: {pattern} {cause}.", f"Relative paths start from {Path.cwd()}.")
    files: list[DataFile] = []
    for match in sorted(matches, key=lambda path: _sort_key(path.parts)):
        if match.is_dir():
            files += _of_folder(_walk(match, cache and cache.resolve()), len(match.parts), key)
        elif len(matches) == 1 or not _NOT_DATA.fullmatch(match.name):
            files.append(LocalFile(match))
    for file in files:
        if not Path(*file.parts).is_file():
            raise UserError(f"{key}: {file} is a broken link, or not a regular file.", "Fix or remove it.")
    return files


def _at_url(url: str, key: str) -> list[DataFile]:
    files: list[DataFile] = [UrlFile(file) for file in remote.list_files(url, key)]
    root = remote.connect(url)[1].rstrip("/")
    if all(isinstance(file, UrlFile) and file.file.path.startswith(f"{root}/") for file in files):
        return _of_folder(files, len(root.split("/")), key)
    kept = [file for file in files if len(files) == 1 or not _NOT_DATA.fullmatch(file.parts[-1])]
    return sorted(kept, key=lambda file: _sort_key(file.parts))


def _walk(folder: Path, cache: Path | None) -> list[DataFile]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.")

    files: list[DataFile] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and Path(parent, name).resolve() != cache]
        files += [LocalFile(Path(parent, name)) for name in names]
    return files


def _of_folder(files: list[DataFile], depth: int, key: str) -> list[DataFile]:
    """Select the data files among all the files in a folder. The folder's path has `depth` parts."""
    files = [file for file in files if not any(part.startswith(".") for part in file.parts[depth:])]
    files.sort(key=lambda file: _sort_key(file.parts))
    if stores := [file for file in files if file.parts[-1] == MANIFEST]:
        is_cache = any(file.parts[depth] == "shards" for file in files)
        if len(stores) > 1 or not (is_cache or len(stores[0].parts) == depth + 1):
            raise UserError(
                f"{key}: a folder holds prepared stores among other files, such as {stores[0]}.",
                "Name the folder of each store that you want, or the text with a glob.",
            )
        return stores
    has_splits = any(file.parts[depth:] == ("dataset_dict.json",) for file in files)
    suffixes = {"", *known_suffixes()}
    files = [file for file in files if not _NOT_DATA.fullmatch(file.parts[-1])]
    files = _narrowed(files, [f for f in files if suffix_of(f.parts[-1]) in suffixes], key, may_be_empty=True)
    files = _narrowed(files, [file for file in files if _EXAMPLES.fullmatch(file.parts[-1].lower())], key)
    if has_splits:
        files = _narrowed(files, [f for f in files if (f.parts[depth] == "train") == (key == "data.train")], key)
    if all(suffix_of(file.parts[-1]) == ".hdf5" for file in files):
        files = _narrowed(files, [f for f in files if ("_test_" in f.parts[-1]) != (key == "data.train")], key)
    return files


def _narrowed(files: list[DataFile], kept: list[DataFile], key: str, may_be_empty: bool = False) -> list[DataFile]:
    if kept and len(kept) < len(files):
        example = min(set(files) - set(kept), key=lambda file: file.parts)
        log.info("%s: leaving out %d of a folder's files, such as %s", key, len(files) - len(kept), example)
    return kept if kept or may_be_empty else files


def _sort_key(parts: tuple[str, ...]) -> tuple[str, ...]:
    """By name, but with part-10 after part-9."""
    return (*parts[:-1], *(_NUMBERED.sub(lambda found: found[1] + found[2].zfill(20), name) for name in parts[-1:]))
