"""The DeepSpeed JSON files and recipes that come with the package."""

from importlib import resources
from pathlib import Path
from typing import Literal

from pretrain.errors import UserError, suggest

Kind = Literal["ds_configs", "recipes"]

_SUFFIXES = {"ds_configs": ".json", "recipes": ".yaml"}


def shipped(kind: Kind) -> dict[str, Path]:
    package = Path(str(resources.files("pretrain")))
    folder = package / kind if (package / kind).is_dir() else package.parent / kind  # a wheel, or a clone
    return {path.stem: path for path in sorted(folder.glob(f"*{_SUFFIXES[kind]}"))}


def find(kind: Kind, name: str, key: str) -> Path:
    """The user's file of that name, else the shipped one: `zero1`, `zero1.json` or `ds_configs/zero1.json`."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    stem = name.removeprefix(f"{kind}/").removesuffix(_SUFFIXES[kind])
    files = shipped(kind)
    if stem not in files:
        raise UserError(f"{key}: {name} is neither a file nor one of the shipped {kind}.", suggest(stem, files))
    return files[stem]
