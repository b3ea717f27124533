"""What was installed: the package, its DeepSpeed JSON files and recipes, and optional libraries."""

import functools
import hashlib
import importlib
from importlib import metadata, resources
from pathlib import Path
from types import ModuleType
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


@functools.cache
def installation() -> dict[str, str]:
    """What has to be the same on every host of a job."""
    package = Path(str(resources.files("pretrain")))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))).hexdigest()[:12]
    libraries = ("torch", "deepspeed", "transformers", "tokenizers", "numpy")
    return {"the code of pretrain": code} | {f"the version of {name}": metadata.version(name) for name in libraries}


def optional_library(module: str, user: str, extra: str = "all") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        remedy = f"Run `pip install {package}`, or install the extra `{extra}`."
        raise UserError(f"{user} needs {package}.", remedy) from None
