"""A proposal as the settings that `train` takes, and as a file."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pretrain.config import yaml_text
from pretrain.config.config_file import nested, settings_of
from pretrain.config.experiment import Experiment
from pretrain.errors import UserError
from pretrain.runs.settings import with_absolute_paths
from pretrain.storage.atomic import atomic, publish_new
from pretrain.storage.remote import is_url

_DEFAULT_OUTPUT = "runs/budget"


def unused_path(path: Path) -> Path:
    """It, or the first of NAME-2, NAME-3 and so on that holds nothing."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    names = itertools.chain([path], (path.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(2)))
    return next(one for one in names if not one.exists() or (one.is_dir() and not any(one.iterdir())))


def check_writable(path: Path) -> None:
    if path.exists():
        raise UserError(f"--write: {path} exists.", "Name a new file, or remove that one.")
    if not path.parent.is_dir():
        raise UserError(f"--write: there is no folder {path.parent}.", "Create it, or name another file.")


def as_tree(experiment: Experiment) -> tuple[dict[str, Any], list[str]]:
    """The keys that differ from their defaults, with paths that work from any folder, and notes on the output."""
    settings, defaults, notes = with_absolute_paths(settings_of(experiment)), settings_of(Experiment()), []
    if not is_url(output := settings["output"] or _DEFAULT_OUTPUT):
        wanted = Path(output).expanduser().absolute()
        settings["output"] = str(unused_path(wanted))  # else `train` would resume the run that is there
        if experiment.output and settings["output"] != str(wanted):
            notes.append(f"{experiment.output} is in use, so the experiment's output is {settings['output']}.")
    if settings["data.cache"]:
        settings["data.cache"] = str(Path(settings["data.cache"]).expanduser().absolute())
    return nested({key: value for key, value in settings.items() if value != defaults.get(key)}), notes


def write_file(path: Path, tree: Mapping[str, Any], comment: str) -> None:
    with atomic(path, publish_new) as draft:
        draft.write_text(f"# {comment}\n{yaml_text.dump(dict(tree))}", encoding="utf-8")
