"""Recording a run's settings, and comparing them between starts and between ranks."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from pretrain.config.config_file import config_text, read_config, settings_of
from pretrain.config.experiment import Experiment, as_list
from pretrain.data.cleaning.references import with_absolute_files
from pretrain.data.file_patterns import absolute, named_sets
from pretrain.engine.settings import EngineSettings
from pretrain.errors import NewerFormat, UserError, redact
from pretrain.models.presets import PRESETS
from pretrain.runs.files import ENGINE, leaves, parse_settings
from pretrain.runs.folder import RunFolder
from pretrain.runs.single_texts import NO_SECOND_TEXT, read_single_texts
from pretrain.storage.atomic import write_json, write_text

_SOURCES = ("model.name", "tokenizer.name", "tokenizer.target")
_PATHS = (*_SOURCES, "output", "data.cache", "start.checkpoint", "teacher.name")
_FILE_KEYS = ("train", "eval", "probe", "minimal_pairs", "similarity", "retrieval")
_DATA_PATTERNS = tuple(f"data.{name}" for name in _FILE_KEYS)
_DATA_KEYS = (*_FILE_KEYS, "filters")

log = logging.getLogger(__name__)


def record_settings(folder: RunFolder, experiment: Experiment, settings: EngineSettings) -> None:
    text = redact(config_text(with_absolute_paths(settings_of(experiment))))
    engine_file = folder.path / ENGINE
    now = parse_settings(text, folder.config) | {"the engine": settings.describe()}
    try:
        former = parse_settings(config_text(recorded_settings(folder)), folder.config)
        former |= {"the engine": json.loads(engine_file.read_bytes())["_summary"]}
    except (OSError, ValueError, KeyError):
        former = {}
    changes = [f"{key} from {former.get(key)} to {new}" for key, new in now.items() if former.get(key) != new]
    if changes and "output" in former:
        log.info("Changed since the last start: %s", "; ".join(changes))
    write_text(folder.config, text)
    write_json(engine_file, {"_summary": settings.describe()} | settings.for_deepspeed())


def unchanged_sources(folder: RunFolder, experiment: Experiment) -> set[str]:
    """The keys of the model and the tokenizers that have the same value as at the run's last start."""
    former, now = recorded_settings(folder), settings_of(experiment)
    return {key for key in _SOURCES if now[key] and former.get(key) in (redact(now[key]), _absolute(now[key]))}


def shared_settings(experiment: Experiment, settings: EngineSettings) -> dict[str, Any]:
    """What must be the same on all ranks. The paths of inputs may differ, since their contents are compared later."""
    shared = {key: value for key, value in settings_of(experiment).items() if key not in _PATHS + _DATA_PATTERNS}
    return dict(leaves(shared | {"deepspeed": settings.json_file.entries, "the engine": settings.describe()}))


def recorded_settings(folder: RunFolder) -> dict[str, Any]:
    """Those of the run's last start, by dotted key. Empty if there are none."""
    try:
        settings = read_config(folder.config.read_bytes(), folder.config)
    except NewerFormat:
        raise
    except (OSError, UserError):
        return {}
    return settings | dict([NO_SECOND_TEXT]) if read_single_texts(folder.path) else settings


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """So that config.yaml runs from any folder."""
    resolved = dict(settings)
    for key in (*_PATHS, "deepspeed", "tokenizer.add_words"):
        if isinstance(name := settings[key], str) and name not in PRESETS and Path(name).expanduser().exists():
            resolved[key] = _absolute(name)
    resolved |= {f"data.{name}": _absolute_data(name, settings[f"data.{name}"]) for name in _DATA_KEYS}
    resolved["phases"] = copy.deepcopy(settings["phases"])
    for data in (phase["data"] for phase in resolved["phases"] if "data" in phase):
        data |= {name: _absolute_data(name, data[name]) for name in _DATA_KEYS if name in data}
    return resolved


def _absolute_data(name: str, value: Any) -> Any:
    if name in ("train", "minimal_pairs"):
        return [absolute(entry) for entry in as_list(value)]
    if name == "eval":
        sets = {own: list(map(absolute, entries)) for own, entries in named_sets(value).items()}
        return sets.get("") or sets or []
    return with_absolute_files(value) if name == "filters" else value and absolute(value)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
