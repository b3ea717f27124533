"""The settings that decide a run's model. Once it has taken its last step, other values are refused."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.checkpoints.locating import find_model
from pretrain.checkpoints.state import RunState
from pretrain.config.config_file import settings_of
from pretrain.config.experiment import Experiment
from pretrain.data.files import LocalFile
from pretrain.engine.settings import DTYPE_NAMES, EngineSettings
from pretrain.errors import redact
from pretrain.runs.folder import RunFolder
from pretrain.runs.settings import recorded_settings, with_absolute_paths
from pretrain.storage.cache import Cache, digest

WITHOUT_EFFECT = """
    output data.cache time_limit hang_timeout log_every eval_every profile checkpoint tracking deepspeed device
    batch.micro_tokens guard.max_skipped guard.max_rollbacks data.minimal_pairs data.pairs_per_set data.similarity
    data.retrieval model.attention model.activation_checkpointing model.optimized model.compile
""".split()
"""Keys and sections that change neither the model nor its validation loss."""
# The data, the tokenizer and the teacher are left to the run's identity, which compares their contents.
_NOT_COMPARED = {*WITHOUT_EFFECT, "data", "tokenizer", "teacher.name", "objective.eval_mask_rate"}
_SOURCES = ("model.name", "start.checkpoint")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin")


def trained_with(
    experiment: Experiment, engine: EngineSettings, config: dict[str, Any], chooses_best: bool
) -> dict[str, Any]:
    """`config` is the model's. With `chooses_best`, `checkpoint.keep_best` decides which step is exported."""
    settings, json_file = with_absolute_paths(settings_of(experiment)), engine.json_file
    keys = [key for key in settings if not {key, key.partition(".")[0]} & _NOT_COMPARED]
    if chooses_best:
        keys += ["checkpoint.keep_best", *["eval_every"] * bool(experiment.checkpoint.keep_best)]
    facts = {key: settings[key] for key in keys} | {"DeepSpeed's gradient_clipping": engine.clipping}
    facts |= {f"DeepSpeed's {key}": json_file.entries[key] for key in ("optimizer", "scheduler") if json_file.get(key)}
    facts |= {f"the model's {key}": config[key] for key in config if "drop" in key}  # which a resume may change
    if not {"bf16.enabled", "fp16.enabled"} & json_file.automatic:  # otherwise it follows the hardware
        facts["the precision"] = DTYPE_NAMES[engine.dtype]
    return as_stored(facts)


def last_trained_with(folder: RunFolder, state: RunState) -> dict[str, Any]:
    """What `trained_with` gave for the phase of this state, or at the last start of a run without phases."""
    if state.phase:
        return state.phase.trained_with
    return folder.marker().trained_with or as_stored(recorded_settings(folder))


def changes(before: dict[str, Any], now: dict[str, Any], cache: Cache) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs, with both values. A key that only one has is not compared."""
    for key in (key for key in now if key in before and before[key] != now[key]):
        if key not in _SOURCES or _are_other_weights(before[key], now[key], cache):
            yield key, before[key], now[key]


def weights_digest(name: str | Path, cache: Cache) -> str | None:
    """Of a model's or a checkpoint's folder, or of a file. None if there is none here."""
    path = Path(name).expanduser()
    files = [path] if path.is_file() else sorted(file for names in _MODEL_FILES for file in path.glob(names))
    return digest([LocalFile(file).identity(cache) for file in files]) if files else None


def _are_other_weights(before: str | None, now: str | None, cache: Cache) -> bool:
    """The identity compares the last part of these names. A path that is gone may just have moved."""
    if not (before and now):
        return False
    if not all(Path(name).is_absolute() and Path(name).exists() for name in (before, now)):
        return all(_HUB_ID.fullmatch(name) for name in (before, now))
    one, other = (weights_digest(find_model(name), cache) for name in (before, now))
    return one != other or not (one or Path(before).samefile(now))


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return _redacted(json.loads(json.dumps(settings, default=str)))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
