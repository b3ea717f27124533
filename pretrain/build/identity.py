"""A run's identity: what must stay the same for it to resume from a checkpoint, and be the same on all its ranks.

The sections and keys are stored in every checkpoint. To add, rename or remove one, raise the checkpoint format and add
a step to `checkpoints/state_migration.py`. The labels appear in messages only, and may be reworded freely.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from transformers import PreTrainedConfig

from pretrain.build.data import Data
from pretrain.build.earlier_run import ONE_SOURCE
from pretrain.build.few_examples import draw_settings
from pretrain.build.inputs import Inputs
from pretrain.build.settings import Settings
from pretrain.build.starting_point import StartingPoint, is_architecture
from pretrain.build.validation import COLUMN, describe_text
from pretrain.checkpoints.state_migration import UNRECORDED
from pretrain.config.experiment import Experiment
from pretrain.conversion.formats.huggingface import local_folder
from pretrain.data.store.bundles import is_store
from pretrain.distributed import Ranks
from pretrain.errors import UserError, redact
from pretrain.objectives.builtin.contrastive import Contrastive
from pretrain.runs.trained_with import weights_digest

# Config fields whose names contain one of these may change, since the weights keep their meaning. Labels are compared
# as part of the data.
_FREE_FIELDS = "initializer transformers_version architectures dtype _name_or_path use_cache drop".split()
_FREE_FIELDS += ["problem_type", "classifier_pooling", "label"]
_FREE_IN_A_SECOND_STAGE = ["n_positions", "max_position", "rope", "is_decoder"]

_COMPARED_SECTIONS = {
    "weights": ("model", "heads", "tokenizer"),
    "optimizer": ("model", "heads", "compress", "tokenizer", "optimizer"),
    "everything": ("model", "heads", "compress", "tokenizer", "optimizer", "stream", "selection", "data"),
    "resume": ("model", "heads", "compress", "tokenizer", "optimizer", "stream", "selection", "data", "origin"),
}
_REMEDIES = {
    "weights": "Use the checkpoint's model and tokenizer, or start from that run's model/ in model.name.",
    "optimizer": "Undo that, or set start.restore: weights.",
    "everything": "Undo that, or set start.restore: optimizer or weights.",
    "resume": "Undo that, or choose another output. There, start.checkpoint can load this run's weights.",
}

_LABELS = {
    "tokenizer.size": "the tokenizer's size",
    "tokenizer.fingerprint": "the tokenizer's fingerprint",
    "data.documents": "the number of documents in data.train",
    "data.tokens": "the number of tokens in data.train",
    "data.fingerprint": "the fingerprint of data.train",
    "data.validation_tokens": "the number of validation tokens split off data.train",
    "data.holdout": "data.holdout, the fraction of validation tokens,",
    "data.classes": "the number of classes",
    "data.examples_per_epoch": "the number of examples in an epoch",
    "data.documents_by_source": "the number of documents by source and epoch",
    "teacher.weights": "the fingerprint of the teacher's weights",
    ONE_SOURCE: "the size of the batches with one source",
}

log = logging.getLogger(__name__)


def check_compatibility(
    settings: Settings,
    start: StartingPoint,
    inputs: Inputs,
    data: Data | None,
    ranks: Ranks,
    compares_model: bool = True,
) -> dict[str, Any]:
    """Gives the run's identity, which its checkpoints store. Without data, it checks what it can before tokenizing."""
    experiment = settings.experiment
    with ranks.together():
        identity = _identify(experiment, inputs, data)
        if start.state:
            stored: dict[str, Any] = start.state.identity | ({} if compares_model else {"model": {}})
            excused = _excused(stored["data"], identity["data"], data) if data else {}
            _refuse_changes(identity, start, stored | {"data": excused or stored["data"]}, experiment.output)
            if data and excused and start.restore in ("resume", "everything") and not start.finished:
                _announce(stored["data"], identity["data"], data)
            before = start.state.identity["batch"]["batch.sequences"]
            is_resized = before not in (experiment.batch.sequences, UNRECORDED)
            if start.restore == "resume" and settings.batch_follows_ranks and is_resized:
                raise UserError(
                    f"On {ranks.size} ranks {settings.engine.json_file.name} gives a batch of "
                    f"{experiment.batch.sequences} sequences, but this run's was {before}.",
                    f'Set batch.sequences: {before}, and write "auto" for gradient_accumulation_steps.',
                )
        starts = data.record["streams"] if data else None
    if data:
        facts = {_label(section, key): value for section, values in identity.items() for key, value in values.items()}
        facts["the number of validation examples"] = len(data.eval_examples or ())
        facts["the start of the example streams"] = [(one["seed"], one["offset"]) for one in starts or ()]
        ranks.require_same(facts, "Give every host the same data, tokenizer and model.")
    return identity


def changed_model_fields(before: PreTrainedConfig, after: PreTrainedConfig) -> list[tuple[str, Any, Any]]:
    """Those under which the weights would lose their meaning, each with both values."""
    old, new = (_without(one.to_dict(), _FREE_FIELDS + _FREE_IN_A_SECOND_STAGE) for one in (before, after))
    return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def is_same_split(stored: dict[str, Any], data: Data, holdout: float) -> bool:
    """Whether a run took its validation split from the same text, and with the same fraction."""
    facts = {"data.fingerprint": data.whole.fingerprint, "data.validation_tokens": data.left_out_tokens}
    is_same = data.split.is_reread or all(stored["data"][key] == value for key, value in facts.items())
    return is_same and holdout == data.split.holdout


def _excused(stored: dict[str, Any], now: dict[str, Any], data: Data) -> dict[str, Any]:
    """The stored facts without their differences, if those come from another version of pretrain. Otherwise empty."""
    differing = {key for key in now | stored if stored.get(key) not in (now.get(key), UNRECORDED)}
    if data.split.is_reread or differing == {"data.examples_per_epoch"}:
        return now | {key: stored[key] for key in ("data.holdout", "data.classes")}
    return {}


def _announce(stored: dict[str, Any], now: dict[str, Any], data: Data) -> None:
    before, after = (
        f"{facts['data.examples_per_epoch']:,} examples from {facts['data.tokens']:,} tokens" for facts in (stored, now)
    )
    is_lost = stored["data.validation_tokens"] and not data.eval_sets
    log.warning(
        "This version of pretrain reads data.train differently: an epoch had %s, and now has %s. The run goes on at "
        "the same fraction of its epoch, in a new order%s",
        *(before, after, ". Its validation text cannot be found again: set data.eval" if is_lost else ""),
    )


def _identify(experiment: Experiment, inputs: Inputs, data: Data | None) -> dict[str, Any]:
    compress = experiment.compress
    identity: dict[str, Any] = {
        "model": _without(json.loads(inputs.config.to_json_string(use_diff=False)), _FREE_FIELDS),
        "heads": {"objective.disentangled": experiment.objective.disentangled},
        "compress": {"compress.width": compress.width, "compress.strategy": compress.width and compress.strategy},
        "tokenizer": {"tokenizer.size": inputs.vocabulary.size, "tokenizer.fingerprint": inputs.vocabulary.fingerprint},
        "origin": {
            "tokenizer.vocab_size": experiment.tokenizer.vocab_size,
            "tokenizer.kind": experiment.tokenizer.kind,
            "tokenizer.learn_words": experiment.tokenizer.learn_words,
            "tokenizer.replace": experiment.tokenizer.replace,
            "tokenizer.lowercase": experiment.tokenizer.lowercase,
            "tokenizer.straight_quotes": experiment.tokenizer.straight_quotes,
            "tokenizer.character_coverage": experiment.tokenizer.character_coverage,
            "model.name": None if is_architecture(experiment.model.name or "") else _base_name(experiment.model.name),
            "start.checkpoint": _base_name(experiment.start.checkpoint),
        },
        "batch": {"batch.sequences": experiment.batch.sequences},
        "optimizer": {"optimizer.name": experiment.optimizer.name, "objective.name": experiment.objective.name},
        "stream": {
            "seed": experiment.seed,
            "data.max_length": inputs.objective.max_length,
            "data.weights": experiment.data.weights,
            "data.temperature": experiment.data.temperature,
            "objective.short_seq_prob": experiment.objective.short_seq_prob,
            "objective.join_documents": experiment.objective.join_documents,
            **draw_settings(experiment.data),
        },
    }
    if inputs.objective.needs.label_kind == "answers":
        identity["stream"]["objective.doc_stride"] = experiment.objective.doc_stride
    if isinstance(objective := inputs.objective, Contrastive):
        identity["stream"] |= {
            "objective.pairs": experiment.objective.pairs,
            "objective.pooling": objective.embedding.pooling,
            "objective.query_prefix": objective.prefixes[0],
            "objective.document_prefix": objective.prefixes[1],
            ONE_SOURCE: experiment.batch.sequences if experiment.objective.one_source_per_batch else None,
        }
    if teacher := inputs.teacher:
        identity["optimizer"]["objective.distillation"] = experiment.objective.distillation
        identity["origin"]["teacher.weights"] = weights_digest(local_folder(teacher.source.name), inputs.files.cache)
    if not any(map(is_store, (files := inputs.files).train_files)):  # of a store, the fingerprint tells all
        cleaning = files.cleaning.settings
        identity["selection"] = {f"data.{key}": cleaning[key] for key in cleaning} | {
            "data.max_tokens": files.max_tokens
        }
    if data:
        identity["data"] = {
            **describe_text(data.sources),
            "data.validation_tokens": data.left_out_tokens,
            "data.holdout": data.split.holdout if experiment.data.eval else experiment.data.holdout,
            "data.classes": len(inputs.objective.classes),
            "data.examples_per_epoch": len(data.train_examples),
        }
    return identity


def _refuse_changes(identity: dict[str, Any], start: StartingPoint, stored: dict[str, Any], output: str | None) -> None:
    purpose, origin = str(start.restore), start.checkpoint.name if start.checkpoint else output
    now = identity | {"model": {}} if start.has_only_compressed_model else identity
    if purpose == "weights":  # a second stage may have a longer sequence length
        now = now | {"model": _without(now["model"], _FREE_IN_A_SECOND_STAGE)}
    stored = {"selection": now.get("selection")} | stored  # an older run, or one that began on a store, has none
    sections = [section for section in _COMPARED_SECTIONS[purpose] if section in now]
    if lines := [line for section in sections for line in _differences(section, stored.get(section, {}), now[section])]:
        raise UserError("\n".join([f"The experiment does not fit {origin}:", *lines[:6]]), _REMEDIES[purpose])


def _differences(section: str, stored: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    # Only the model's config may gain or lose keys, since they depend on the version of transformers.
    for key in [key for key in now if key in stored] if section == "model" else now | stored:
        before, after = stored.get(key, "absent"), now.get(key, "absent")
        if before not in (after, UNRECORDED):
            yield f"  {_label(section, key)} was {before} and is now {after}"


def _label(section: str, key: str) -> str:
    if key.startswith(COLUMN):
        return f"the fingerprint of its column {key.removeprefix(COLUMN)}"
    return f"the model's {key}" if section == "model" else _LABELS.get(key, key)


def _without(config: dict[str, Any], free: list[str]) -> dict[str, Any]:
    return {field: value for field, value in config.items() if not any(part in field for part in free)}


def _base_name(location: str | None) -> str | None:
    """Identifies a source that resuming does not open again. The rest of its path may change."""
    return PurePath(redact(location)).name if location else None
