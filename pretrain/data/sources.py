"""From the files, folders and globs of a setting to a list of files."""

import glob
import os
from pathlib import Path

from pretrain.data.readers import READERS, format_of
from pretrain.errors import UserError


def as_list(setting: list[str] | str) -> list[str]:
    return [setting] if isinstance(setting, str) else setting


def find_files(setting: list[str] | str, key: str) -> list[Path]:
    """In the order given, and by name within an entry. A file that is named twice counts once."""
    if not as_list(setting) or not all(as_list(setting)):
        raise UserError(f"{key} is empty.", f"Name text files, folders or globs, as in `{key}: [corpus/*.jsonl]`.")
    files: dict[Path, Path] = {}
    for entry in as_list(setting):
        for file in _expand(entry, key):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _expand(entry: str, key: str) -> list[Path]:
    path = Path(entry).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        cause = "matches no file" if glob.escape(entry) != entry else "does not exist"
        raise UserError(f"{key}: {entry} {cause}.", f"Relative paths start from {Path.cwd()}.")
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    readable = f"The formats are {', '.join(READERS)}."
    if not files:
        raise UserError(f"{key}: {entry} holds no text files.", readable)
    for file in files:
        if not file.is_file():
            raise UserError(f"{key}: {file} is a broken link, or not a regular file.", "Mend or remove it.")
        if not format_of(file):
            raise UserError(f"{key}: {file} is in no known format.", readable)
    return files


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if format_of(file))


def absolute(entry: str) -> str:
    """An entry that means the same from any working folder."""
    path = Path(entry).expanduser()
    return str(path.absolute() if path.exists() else Path(glob.escape(str(Path.cwd()))) / path)
