"""A fine-tuning's folder, and its finetune.json.

A finished seed is not run again, so other settings or inputs are refused: its results would pass for theirs.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.checkpoints.locating import CHECKPOINTS, find_model, run_of
from pretrain.config.config_file import ADDED_IN_3, for_objective, settings_of
from pretrain.config.experiment import Experiment, as_list
from pretrain.data.cleaning import Cleaning
from pretrain.data.file_patterns import find_files, named_sets
from pretrain.data.store.manifests import identities
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.errors import UserError, redact, refuse_newer
from pretrain.finetuning.starting_weights import held_weights, hold_weights
from pretrain.runs.folder import RunFolder
from pretrain.runs.lock import significant_names
from pretrain.runs.settings import recorded_settings, with_absolute_paths
from pretrain.runs.trained_with import weights_digest
from pretrain.storage.atomic import remove_unfinished, write_json
from pretrain.storage.cache import Cache, digest
from pretrain.storage.run_layout import FINETUNING, MODEL
from pretrain.storage.text import read_text
from pretrain.storage.visibility import exists

FORMAT = 3

_COMPARED = "model tokenizer data objective batch optimizer schedule compress steps epochs tokens".split()
_FREE = "data.cache batch.micro_tokens model.attention model.activation_checkpointing model.optimized model.compile"
_FREE += " data.minimal_pairs data.pairs_per_set data.similarity data.retrieval"
_COMPARED_IN_JSON = ["optimizer", "scheduler", "gradient_clipping", "train_batch_size"]
_BATCH_IN_JSON = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
_PATHS = ("model.name", "tokenizer.name", "tokenizer.target", "tokenizer.add_words", "data.probe")
_READING = ("data.text_column", "data.target_column", "data.label_column", "data.layout", "data.class_names")
_UNDO = "Undo that, or choose another output."


def recorded_values(output: Path) -> dict[str, Any]:
    """The settings of the seeds that have begun, with the defaults that they got."""
    if not (exists(output / FINETUNING) and _has_begun(output)):
        return {}
    seed = run_of(output)
    stored = {key: json.loads(text) for key, text in _read(output / FINETUNING)[0].items()}
    recorded = (recorded_settings(RunFolder(seed)) if seed else {}) | {k: v for k, v in stored.items() if v is not None}
    if seed and _is_older(output) and recorded["objective.name"] in ("cls", "tagging"):
        recorded["data.class_names"] = _classes(seed)  # its labels may now be merged, or refused
    return recorded


def _classes(seed: Path) -> list[str] | None:
    for config in (*seed.glob(f"{MODEL}/config.json"), *seed.glob(f"{CHECKPOINTS}/step-*/config.json")):
        with suppress(UserError, ValueError, KeyError):
            names = json.loads(read_text(config))["id2label"]
            return [names[str(number)] for number in range(len(names))]
    return None


def _is_older(output: Path) -> bool:
    return bool(json.loads(read_text(output / FINETUNING))["format"] < FORMAT)


def claim(output: Path, experiment: Experiment, json_file: DeepSpeedJson) -> str:
    """Record a new fine-tuning, or check that this is the one in the folder. Gives the model that seeds start from."""
    name, cache, file = str(experiment.model.name), Cache(experiment.data.cache), output / FINETUNING
    settings, contents = _settings(experiment, json_file), content_digests(experiment)
    remove_unfinished(output)
    if not _has_begun(output):
        write_json(file, {"format": FORMAT, "settings": settings, "contents": contents})
        hold_weights(output, name, cache)
        return str(held_weights(output) or name)
    stored_settings, stored_contents = _read(file)
    held, before = held_weights(output), str(json.loads(stored_settings.get("model.name", "null")))
    if not held and Path(before).parent.name == CHECKPOINTS and _is_same_path(str(run_of(before)), name):
        # Before starting weights were held, a run's name was stored as that of its newest checkpoint.
        name, settings["model.name"] = before, stored_settings["model.name"]
        contents.pop("model.name", None)
    if is_older := _is_older(output):
        # Its files may now be refused until one of these says how they were read.
        stored_settings |= {key: settings[key] for key in _READING if stored_settings.get(key) in ("null", '"auto"')}
    same_files = {key for key, _ in contents.items() & stored_contents.items()}
    _refuse_other_settings(output, stored_settings, settings, same_files)
    if held and (held.name != MODEL or not (output / MODEL).exists()):
        contents.pop("model.name", None)  # their run may have gone on, and that must not keep the seeds from finishing
    for key, now in contents.items():  # seeds that have begun no longer need their model, so it may be gone
        if stored_contents.get(key) != now:
            raise UserError(f"output: the files of {key} have changed since {output} was fine-tuned.", _UNDO)
    if is_older:
        write_json(file, {"format": FORMAT, "settings": stored_settings, "contents": stored_contents})
    return str(held or find_model(name))


def _has_begun(output: Path) -> bool:
    return any(name == MODEL or name.startswith("seed-") for name in significant_names(output))


def _refuse_other_settings(output: Path, stored: dict[str, str], settings: dict[str, str], same: set[str]) -> None:
    """`same` has the keys whose files have the same contents, whatever they are now called."""
    recorded = recorded_values(output)
    for key in settings | stored:
        before, now = stored.get(key, "absent"), settings.get(key, "absent")
        if before == now or (key.removeprefix("deepspeed.") in _BATCH_IN_JSON and "absent" in (before, now)):
            continue  # one of the two gives the global batch, as a resume does, and that is compared
        if "absent" not in (before, now):
            old, new = recorded.get(key), json.loads(now)
            if old == new or key in same or (key in _PATHS and old and new and _is_same_path(str(old), new)):
                continue
        raise UserError(f"output: {output} was fine-tuned with {key} {before}, which is now {now}.", _UNDO)


def _is_same_path(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _read(file: Path) -> tuple[dict[str, str], dict[str, str]]:
    try:
        stored = json.loads(read_text(file))
        refuse_newer(file, stored["format"], FORMAT)
        return _migrate(dict(stored["settings"]), stored["format"]), dict(stored["contents"])
    except (ValueError, LookupError, TypeError):
        raise UserError(f"output: {file} is damaged.", "Choose another folder.") from None


def _migrate(settings: dict[str, str], version: int) -> dict[str, str]:
    if version < 2:  # it listed the keys of every objective
        settings = {"data.format": "null"} | for_objective(settings, json.loads(settings["objective.name"]))
    if version < 3:
        added = _compared(for_objective(ADDED_IN_3, json.loads(settings["objective.name"])))
        settings = added | {key: redact(text) for key, text in settings.items()}
    return settings


def _settings(experiment: Experiment, json_file: DeepSpeedJson) -> dict[str, str]:
    """The settings that affect the results, each as JSON text."""
    given = settings_of(experiment)
    given |= {key: value for key, value in with_absolute_paths(given).items() if key in _PATHS}
    has_batch = experiment.batch.sequences or experiment.batch.tokens or json_file.get("train_batch_size")
    in_json = {f"deepspeed.{key}": json_file.get(key) for key in _COMPARED_IN_JSON + _BATCH_IN_JSON * (not has_batch)}
    return _compared(given) | {key: _as_text(value) for key, value in in_json.items()}


def _compared(settings: dict[str, Any]) -> dict[str, str]:
    keys = [key for key in settings if key.partition(".")[0] in _COMPARED and key not in _FREE.split()]
    return {key: _as_text(settings[key]) for key in keys}


def _as_text(value: Any) -> str:
    return redact(json.dumps(value, sort_keys=True))


def content_digests(experiment: Experiment) -> dict[str, str]:
    """Digests of the files that the settings name."""
    cache = Cache(experiment.data.cache)
    validation = [entry for entries in named_sets(experiment.data.eval).values() for entry in entries]
    contents = {
        key: digest(identities(find_files(entries, key, cache.folder), cache))
        for key, entries in (("data.train", as_list(experiment.data.train)), ("data.eval", validation))
        if entries
    }
    if experiment.data.filters:  # a function or a language model counts by its content
        contents["data.filters"] = digest(Cleaning.of(experiment.data).settings["filters"])
    weights = weights_digest(find_model(str(experiment.model.name)), cache)
    return contents | ({"model.name": weights} if weights else {})
