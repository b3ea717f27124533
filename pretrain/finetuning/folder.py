"""A fine-tuning's folder. A finished seed is not run again, so its figures must not pass for those of other inputs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pretrain.config.experiment import Experiment, as_list
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.data.files import LocalFile
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.errors import UserError, redact, refuse_newer
from pretrain.runs.files import FINETUNING
from pretrain.runs.folder import HARMLESS
from pretrain.storage.atomic import is_unfinished, write_json, writing
from pretrain.storage.cache import Cache, digest
from pretrain.storage.text import read_text
from pretrain.storage.visibility import list_names, refresh

FORMAT = 1

_DECIDING = "model tokenizer data objective batch optimizer schedule compress steps epochs tokens".split()
_FREE = ("data.cache", "batch.micro_tokens", "model.attention", "model.activation_checkpointing", "model.compile")
_DECIDING_IN_JSON = ["optimizer", "scheduler", "gradient_clipping", "train_batch_size"]
_BATCH_IN_JSON = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
_MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin")


def claim(output: Path, experiment: Experiment, json_file: DeepSpeedJson) -> None:
    refresh(output)
    with writing(output):
        names = [name for name in list_names(output) if not is_unfinished(Path(name)) and name not in HARMLESS]
    if names and FINETUNING not in names:
        raise UserError(f"output: {output} holds {names[0]}, and is no fine-tuning's.", "Choose a new or empty folder.")
    marker = {"format": FORMAT, "settings": _settings(experiment, json_file), "contents": _contents(experiment)}
    if any(name.startswith("seed-") for name in names):
        _refuse_changes(output, marker)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    write_json(output / FINETUNING, marker)


def _refuse_changes(output: Path, marker: dict[str, Any]) -> None:
    try:
        stored = json.loads(read_text(output / FINETUNING))
        refuse_newer(output, stored["format"], FORMAT)
        settings, contents = dict(stored["settings"]), dict(stored["contents"])
    except (ValueError, LookupError, TypeError):
        raise UserError(f"output: {output / FINETUNING} is damaged.", "Choose another folder.") from None
    remedy = "Undo that, or choose another output."
    for key, now in marker["settings"].items():
        if settings.get(key, now) != now:
            raise UserError(f"output: {output} was fine-tuned with {key} {settings[key]}, which is now {now}.", remedy)
    for key, now in marker["contents"].items():
        if contents.get(key, now) != now:
            raise UserError(f"output: the files of {key} have changed since {output} was fine-tuned.", remedy)


def _settings(experiment: Experiment, json_file: DeepSpeedJson) -> dict[str, str]:
    """Those that decide the figures."""
    flat: dict[str, Any] = {}
    for section, entry in dataclasses.asdict(experiment).items():
        if section in _DECIDING:
            flat |= {f"{section}.{key}": v for key, v in entry.items()} if isinstance(entry, dict) else {section: entry}
    has_batch = experiment.batch.sequences or experiment.batch.tokens or json_file.get("train_batch_size")
    flat |= {f"deepspeed.{key}": json_file.get(key) for key in _DECIDING_IN_JSON + _BATCH_IN_JSON * (not has_batch)}
    return {key: redact(json.dumps(value, sort_keys=True)) for key, value in flat.items() if key not in _FREE}


def _contents(experiment: Experiment) -> dict[str, str]:
    """Digests of what the settings only name."""
    cache, model = Cache(experiment.data.cache), Path(str(experiment.model.name)).expanduser()
    held_out = [entry for entries in named_sets(experiment.data.eval).values() for entry in entries]
    contents = {
        key: digest([file.identity(cache) for file in find_files(entries, key, cache.folder)])
        for key, entries in (("data.train", as_list(experiment.data.train)), ("data.eval", held_out))
        if entries
    }
    files = [model] if model.is_file() else sorted(file for names in _MODEL_FILES for file in model.glob(names))
    # Seeds that have begun need their model no more, so it may be gone.
    return contents | ({"model.name": digest([LocalFile(file).identity(cache) for file in files])} if files else {})
