"""A run's config.yaml: an experiment file whose first line, a comment, gives the version of its format."""

import re
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import yaml_text
from pretrain.config.experiment import Experiment
from pretrain.config.objective_settings import unused_keys
from pretrain.errors import UserError, brief, refuse_newer
from pretrain.storage.run_layout import FINETUNING, MARKER

FORMAT = 3

# The keys that config.yaml and finetune.json store, by section. A test compares them with the experiment's. To add,
# rename or remove one, raise the FORMAT of both files and add a step to `_migrate` here and in `finetuning/folder.py`.
_STORED = {
    "output": "",
    "seed": "",
    "model": "name overrides layers attention deep_init activation_checkpointing optimized compile",
    "teacher": "name layer",
    "tokenizer": "name kind target replace add_words learn_words vocab_size lowercase straight_quotes "
    "character_coverage",
    "data": "train weights temperature eval probe holdout max_length format text_column target_column label_column "
    "class_names words_column layout quoting encoding skip_bad_records filters dedup max_tokens "
    "examples_per_class max_examples minimal_pairs pairs_per_set similarity retrieval cache",
    "objective": "name masking mask_rate final_mask_rate eval_mask_rate max_predictions mask_share random_share masks "
    "span_prob longest_span segmenter short_seq_prob join_documents gap_sentences generator_size rtd_weight "
    "disentangled doc_stride max_answer_length null_threshold pairs pooling query_prefix document_prefix scale "
    "matryoshka_dims mask_duplicates one_source_per_batch max_negatives distillation temperature mlm_weight "
    "relation_heads",
    "batch": "sequences tokens micro_tokens ramp ramp_from",
    "optimizer": "name lr betas eps momentum weight_decay independent_decay",
    "schedule": "name warmup decay min_lr_ratio cycles power decay_from_start",
    "compress": "width strategy every penalty lr compactors_only",
    **dict.fromkeys("steps epochs tokens phases time_limit hang_timeout log_every eval_every profile".split(), ""),
    "checkpoint": "every keep keep_every keep_best background",
    "start": "checkpoint restore",
    "guard": "max_skipped spike max_rollbacks",
    "tracking": "wandb mlflow",
    "deepspeed": "",
    "device": "",
}
KEYS = [f"{section}.{name}".rstrip(".") for section, names in _STORED.items() for name in names.split(" ")]

ADDED_IN_3: dict[str, Any] = {
    "model.layers": None,
    "teacher.name": None,
    "teacher.layer": None,
    "tokenizer.replace": False,
    "tokenizer.straight_quotes": False,
    "tokenizer.character_coverage": 1.0,
    "data.class_names": None,
    "data.filters": [],
    "data.dedup": "none",
    "data.max_tokens": None,
    "data.examples_per_class": None,
    "data.max_examples": None,
    "data.minimal_pairs": [],
    "data.pairs_per_set": None,
    "data.similarity": None,
    "data.retrieval": None,
    "objective.join_documents": False,
    "objective.doc_stride": 128,
    "objective.max_answer_length": 30,
    "objective.null_threshold": None,
    "objective.pairs": "records",
    "objective.pooling": None,
    "objective.query_prefix": None,
    "objective.document_prefix": None,
    "objective.scale": 20.0,
    "objective.matryoshka_dims": None,
    "objective.mask_duplicates": True,
    "objective.one_source_per_batch": False,
    "objective.max_negatives": 7,
    "objective.distillation": "logits",
    "objective.temperature": 2.0,
    "objective.mlm_weight": 0.4,
    "objective.relation_heads": None,
    "schedule.min_lr_ratio": None,
    "phases": [],
}
"""With the values that describe a run of an earlier format."""


def settings_of(experiment: Experiment) -> dict[str, Any]:
    """By dotted key, without the keys of other objectives."""
    return for_objective({key: attrgetter(key)(experiment) for key in KEYS}, experiment.objective.name)


def for_objective(settings: dict[str, Any], objective_name: str) -> dict[str, Any]:
    """Without the keys that this objective does not use."""
    unused = {f"objective.{name}" for name in unused_keys(objective_name)}
    return {key: value for key, value in settings.items() if key not in unused}


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """By section, as an experiment file has them."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def config_text(settings: dict[str, Any]) -> str:
    return f"# pretrain config format {FORMAT}\n" + yaml_text.dump(nested(settings))


def read_config(content: bytes | str, name: object) -> dict[str, Any]:
    """The settings of a stored config.yaml by dotted key, in the current format. Every reader goes through this."""
    text = content if isinstance(content, str) else content.decode(errors="replace")
    header = re.match(r"# pretrain config format (\d+)", text)
    version = int(header[1]) if header else 1
    refuse_newer(name, version, FORMAT)
    try:
        tree = yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not YAML: {brief(error)}", "Fix or remove it.") from None
    if not isinstance(tree, dict):
        return {}
    settings: dict[str, Any] = {}
    for section, entry in tree.items():
        is_section = _STORED.get(section) and isinstance(entry, dict)
        settings |= {f"{section}.{key}": value for key, value in entry.items()} if is_section else {section: entry}
    return _migrate(settings, version)


def recorded_settings(output: str | None) -> dict[str, Any]:
    """Those of the run or the fine-tuning in a local folder, which must not stop it from resuming."""
    with suppress(OSError, ValueError, RuntimeError):
        folder = Path(output or "").expanduser()
        finetuning = folder.parent if (folder.parent / FINETUNING).is_file() else folder
        for run in [folder, *sorted(finetuning.glob("seed-*"))] if output else []:
            if (run / MARKER).is_file():
                return read_config((run / "config.yaml").read_bytes(), run / "config.yaml")
    return {}


def _migrate(settings: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:  # it had no version line, and listed the keys of every objective
        settings = for_objective(settings, str(settings.get("objective.name") or "mlm"))
        settings.setdefault("model.optimized", True)
        settings.setdefault("data.format", None)
    if version < 3:
        settings = for_objective(ADDED_IN_3, str(settings.get("objective.name") or "mlm")) | settings
    return settings
