"""The files in which a run describes itself, for those who write them and those who read them without torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import UserError, brief, redact, refuse_newer

MARKER = "run.json"
FINETUNING = "finetune.json"
"""In the folder that holds a run for each seed."""
CONFIG = "config.yaml"
ENGINE = "deepspeed.json"
METRICS = "metrics.jsonl"
LOG = "train.log"
PROFILE = "profile"
STARTS = "starts.json"
STARTS_FORMAT = 1
PHASES = ("data", "forward", "backward", "optimizer", "checkpoint")
"""A step's line of the metrics has PHASE_seconds for each."""


def run_of(name: str) -> Path | None:
    """The run that this is, or whose checkpoint or model it is. For a fine-tuning, any seed's: they share data."""
    path = Path(name).expanduser().absolute()
    folder = path.parents[1] if path.parent.name == "checkpoints" else path.parent if path.name == "model" else path
    runs = sorted(folder.glob("seed-*")) if (folder / FINETUNING).is_file() else [folder]
    return next((run for run in runs if (run / MARKER).is_file()), None)


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from leaves(branch, f"{key}.{name}".lstrip("."))
    else:
        yield key, tree


def parse_settings(content: bytes | str, name: object) -> dict[str, Any]:
    """config.yaml by dotted key, without credentials. A list is given as JSON text."""
    try:
        tree = yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not YAML: {brief(error)}", "Mend or remove it.") from None
    return {key: _scalar(value) for key, value in leaves(tree) if key}


def _scalar(value: Any) -> str | float | None:
    if value is None or isinstance(value, int | float):
        return value
    return redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def parse_starts(content: bytes, name: object) -> dict[str, Any]:
    """starts.json: the run's `id`, and its `starts` from the first on."""
    try:
        stored = json.loads(content)
        refuse_newer(name, stored["format"], STARTS_FORMAT)
        starts = [start | {"time": float(start["time"]), "step": int(start["step"])} for start in stored["starts"]]
        return {"format": STARTS_FORMAT, "id": str(stored["id"]), "starts": starts}
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{name} is cut short or corrupt.", "Copy it again, or remove it.") from None
