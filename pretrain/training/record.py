"""What a run writes down about its own settings."""

import copy
import dataclasses
import json
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from pretrain.config import Experiment
from pretrain.data.prepared import TARGET_TOKENIZER
from pretrain.data.sources import absolute, as_list, named_sets
from pretrain.data.tokenizer import save_tokenizer
from pretrain.engine.settings import EngineSettings
from pretrain.errors import UserError, redact
from pretrain.experiment_files import dump_experiment
from pretrain.models.exporting import UNTRAINED_FILE, save_weights
from pretrain.models.presets import PRESETS
from pretrain.storage.atomic import write_json, write_text, writing
from pretrain.training.inputs import Inputs
from pretrain.training.run_files import ENGINE, leaves, parse_settings
from pretrain.training.run_folder import RunFolder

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


def model_files(inputs: Inputs, model: Any, untrained: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """The config, the tokenizer and what no optimizer holds, which make a checkpoint usable on its own."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs.config.save_pretrained(folder)
        save_tokenizer(inputs.tokenizer, folder)
        save_generation_files(inputs, model, folder)
        if untrained:
            save_weights(untrained, folder / UNTRAINED_FILE)
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def save_generation_files(inputs: Inputs, model: Any, folder: Path) -> None:
    """The model's settings for generating text, and its decoder's own tokenizer, if it has them."""
    if model.can_generate():
        with suppress(ValueError):  # a stored one may hold settings that transformers now refuses
            model.generation_config.save_pretrained(folder)
    if inputs.objective.target_vocabulary.fingerprint != inputs.vocabulary.fingerprint:
        save_tokenizer(inputs.target_tokenizer, folder / TARGET_TOKENIZER)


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
