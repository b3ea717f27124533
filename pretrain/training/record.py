"""What a run writes down about its own settings."""

import copy
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import Experiment
from pretrain.data.sources import absolute, as_list
from pretrain.engine.settings import EngineSettings
from pretrain.experiment_files import dump_experiment
from pretrain.models.exporting import save_tokenizer
from pretrain.models.presets import PRESETS
from pretrain.storage.atomic import write_json, write_text, writing
from pretrain.training.inputs import Inputs
from pretrain.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def record_settings(folder: RunFolder, experiment: Experiment, settings: EngineSettings) -> None:
    text = dump_experiment(_with_absolute_paths(experiment))
    try:
        former = yaml.safe_load(folder.config.read_bytes())
    except (OSError, yaml.YAMLError):
        former = None
    if changes := list(_changes(former, yaml.safe_load(text))):
        log.info("Changed since the last start: %s", "; ".join(changes))
    write_text(folder.config, text)
    write_json(folder.path / "deepspeed.json", settings.for_deepspeed())


def model_files(inputs: Inputs) -> dict[str, bytes]:
    """The config and the tokenizer, which make a checkpoint usable on its own."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as scratch:
        inputs.config.save_pretrained(scratch)
        save_tokenizer(inputs.tokenizer, Path(scratch))
        return {file.name: file.read_bytes() for file in Path(scratch).iterdir() if file.is_file()}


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
        (resolved.data, "cache"),
        (resolved.start, "checkpoint"),
    ]:
        setattr(section, key, if_local(getattr(section, key)))
    resolved.data.train = [absolute(entry) for entry in as_list(resolved.data.train)]
    resolved.data.eval = [absolute(entry) for entry in as_list(resolved.data.eval or [])]
    return resolved


def _changes(former: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(former, dict) and isinstance(now, dict):
        for name in now:
            yield from _changes(former.get(name), now[name], f"{key}.{name}".lstrip("."))
    elif key and former != now:
        yield f"{key} from {former} to {now}"
