"""What must stay the same for a run to go on from a checkpoint."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pretrain.build.data import Data
from pretrain.build.inputs import Inputs
from pretrain.build.starting_point import is_architecture
from pretrain.config.experiment import Experiment
from pretrain.errors import UserError, redact

# Config fields that may change, since the weights keep their meaning.
_FREE_FIELDS = (
    "initializer",
    "transformers_version",
    "architectures",
    "dtype",
    "_name_or_path",
    "use_cache",
    "drop",
    "problem_type",
    "classifier_pooling",
    "label",  # the classes are compared with the data
)

_FREE_IN_A_SECOND_STAGE = ("n_positions", "max_position", "rope", "is_decoder")

_FIXED = {
    "weights": ("model", "heads", "tokenizer"),
    "optimizer": ("model", "heads", "compress", "tokenizer", "optimizer"),
    "everything": ("model", "heads", "compress", "tokenizer", "optimizer", "stream", "data"),
    "resume": ("model", "heads", "compress", "tokenizer", "optimizer", "stream", "data", "learning"),
}


def identify(experiment: Experiment, inputs: Inputs, data: Data | None) -> dict[str, Any]:
    """Without data, the part that can be compared before the long work."""
    config = json.loads(inputs.config.to_json_string(use_diff=False))
    compress = experiment.compress
    identity = {
        "model": {f"the model's {k}": v for k, v in config.items() if not any(free in k for free in _FREE_FIELDS)},
        "heads": {"objective.disentangled": experiment.objective.disentangled},
        "compress": {"compress.width": compress.width}
        | ({"compress.strategy": compress.strategy} if compress.width else {}),
        "tokenizer": {
            "the tokenizer's size": inputs.vocabulary.size,
            "the tokenizer's fingerprint": inputs.vocabulary.fingerprint,
        },
        "learning": {
            "tokenizer.vocab_size": experiment.tokenizer.vocab_size,
            "tokenizer.kind": experiment.tokenizer.kind,
            "tokenizer.learn_words": experiment.tokenizer.learn_words,
            "tokenizer.lowercase": experiment.tokenizer.lowercase,
            "model.name": None if is_architecture(experiment.model.name or "") else _last_name(experiment.model.name),
            "start.checkpoint": _last_name(experiment.start.checkpoint),
        },
        "batch": {"sequences": experiment.batch.sequences},
        "optimizer": {"optimizer.name": experiment.optimizer.name, "objective.name": experiment.objective.name},
        "stream": {
            "seed": experiment.seed,
            "data.max_length": experiment.data.max_length,
            "data.weights": experiment.data.weights,
            "data.temperature": experiment.data.temperature,
            "objective.short_seq_prob": experiment.objective.short_seq_prob,
        },
    }
    if data:
        identity["data"] = {
            "the number of documents in data.train": data.whole.num_documents,
            "the number of tokens in data.train": data.whole.num_tokens,
            **_split(data),
            **{f"the fingerprint of its column {name}": value for name, value in data.whole.other_fingerprints.items()},
            "the number of classes": len(inputs.objective.classes),
            "the number of examples in an epoch": len(data.train_examples),
            "the number of documents by source and epoch": [
                [sum(shard.records for shard in shards) for shards in source.epochs] for source in data.sources
            ],
        }
    return identity


def _last_name(place: str | None) -> str | None:
    """Stands for what resuming does not open again, since paths move."""
    return PurePath(redact(place)).name if place else None


def _split(data: Data) -> dict[str, Any]:
    return {
        "the fingerprint of data.train": data.whole.fingerprint,
        "the number of tokens held out of data.train": data.whole.num_tokens - data.train.num_tokens,
    }


def is_same_split(stored: dict[str, Any], data: Data) -> bool:
    """Whether a run held the same part out of the same text."""
    return not any(_differences(stored, {"data": _split(data)}, ("data",)))


def check_identity(stored: dict[str, Any], now: dict[str, Any], purpose: str, origin: object) -> None:
    """`purpose` is "resume", or a value of `start.restore`."""
    if purpose == "weights":  # a second stage may take longer rows
        now = now | {
            "model": {k: v for k, v in now["model"].items() if not any(free in k for free in _FREE_IN_A_SECOND_STAGE)}
        }
    stored = {"compress": {"compress.width": None}} | stored  # a run that does not say was not compressing
    differences = list(_differences(stored, now, _FIXED[purpose]))
    if not differences:
        return
    remedies = {
        "resume": "Undo that, or choose another output. There, start.checkpoint can take over this run's weights.",
        "everything": "Undo that, or set start.restore: optimizer or weights.",
        "optimizer": "Undo that, or set start.restore: weights.",
        "weights": "Use the checkpoint's own model and tokenizer, or start from that run's model/ in model.name.",
    }
    raise UserError("\n".join([f"The experiment does not fit {origin}:", *differences[:6]]), remedies[purpose])


def _differences(stored: dict[str, Any], now: dict[str, Any], sections: tuple[str, ...]) -> Iterator[str]:
    for section in sections:
        for name, value in now.get(section, {}).items():
            # A newer transformers may add config fields.
            if (before := stored.get(section, {}).get(name, value)) != value:
                yield f"  {name} was {before} and is now {value}"
