"""What a run writes down about its own settings."""

import copy
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import yaml

from pretrain.config.experiment import Experiment, as_list
from pretrain.config.parsing import dump_experiment
from pretrain.data.file_patterns import absolute, named_sets
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError, redact
from pretrain.models.presets import PRESETS
from pretrain.runs.files import ENGINE, leaves, parse_settings
from pretrain.runs.folder import RunFolder
from pretrain.storage.atomic import write_json, write_text

log = logging.getLogger(__name__)


def record_settings(folder: RunFolder, experiment: Experiment, settings: EngineSettings) -> None:
    text = redact(dump_experiment(_with_absolute_paths(experiment)))
    engine_file = folder.path / ENGINE
    try:
        former, now = (dict(leaves(yaml.safe_load(version))) for version in (folder.config.read_bytes(), text))
        former["the engine"], now["the engine"] = json.loads(engine_file.read_bytes())["_summary"], settings.describe()
    except (OSError, ValueError, KeyError, yaml.YAMLError):
        former = now = {}
    if changes := [f"{key} from {former.get(key)} to {new}" for key, new in now.items() if former.get(key) != new]:
        log.info("Changed since the last start: %s", "; ".join(changes))
    write_text(folder.config, text)
    write_json(engine_file, {"_summary": settings.describe()} | settings.for_deepspeed())


def unchanged_sources(folder: RunFolder, experiment: Experiment) -> set[str]:
    """The keys of the model and the tokenizers that name what they did at the run's last start."""
    try:
        former = parse_settings(folder.config.read_bytes(), folder.config)
    except (OSError, UserError):
        return set()
    tokenizer = experiment.tokenizer
    names = {
        "model.name": experiment.model.name,
        "tokenizer.name": tokenizer.name,
        "tokenizer.target": tokenizer.target,
    }
    return {
        key
        for key, name in names.items()
        if name and former.get(key) in (redact(name), str(Path(name).expanduser().absolute()))
    }


def shared_settings(experiment: Experiment, settings: EngineSettings) -> dict[str, Any]:
    """What must be the same on all ranks. Where inputs lie may differ: their contents are compared later."""
    flat = dict(leaves(dataclasses.asdict(experiment) | {"deepspeed": settings.json_file.entries}))
    places = (
        "data.train",
        "data.eval",
        *(f"data.eval.{name}" for name in named_sets(experiment.data.eval)),
        "data.probe",
        "data.cache",
        "model.name",
        "tokenizer.name",
        "tokenizer.target",
        "start.checkpoint",
        "output",
    )
    return {key: value for key, value in flat.items() if key not in places} | {"the engine": settings.describe()}


def _with_absolute_paths(experiment: Experiment) -> Experiment:
    """So that config.yaml runs from any folder."""

    def if_local(name: Any) -> Any:
        is_path = isinstance(name, str) and name not in PRESETS and Path(name).expanduser().exists()
        return str(Path(name).expanduser().absolute()) if is_path else name

    resolved = copy.deepcopy(experiment)
    for section, key in [
        (resolved, "output"),
        (resolved, "deepspeed"),
        (resolved.model, "name"),
        (resolved.tokenizer, "name"),
        (resolved.tokenizer, "target"),
        (resolved.tokenizer, "add_words"),
        (resolved.data, "cache"),
        (resolved.start, "checkpoint"),
    ]:
        setattr(section, key, if_local(getattr(section, key)))
    resolved.data.train = [absolute(entry) for entry in as_list(resolved.data.train)]
    sets: Any = {name: list(map(absolute, entries)) for name, entries in named_sets(resolved.data.eval).items()}
    resolved.data.eval = sets.get("") or sets or []
    resolved.data.probe = resolved.data.probe and absolute(resolved.data.probe)
    return resolved
