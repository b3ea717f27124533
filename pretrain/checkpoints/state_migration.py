"""Bringing the state in an older checkpoint.json or run.json to the current format."""

from typing import Any

from pretrain.config.objective_settings import unused_keys

UNRECORDED = "<unrecorded>"
"""In an identity, stands for a value that the run did not store. It is the only value that is not compared."""

# Format 1 used the phrases of its error messages as keys. These are stored data, so never reword them.
_FORMAT_1_KEYS = {
    "the tokenizer's size": "tokenizer.size",
    "the tokenizer's fingerprint": "tokenizer.fingerprint",
    "sequences": "batch.sequences",
    "the number of documents in data.train": "data.documents",
    "the number of tokens in data.train": "data.tokens",
    "the fingerprint of data.train": "data.fingerprint",
    "the number of tokens held out of data.train": "data.validation_tokens",
    "the number of classes": "data.classes",
    "the number of examples in an epoch": "data.examples_per_epoch",
    "the number of documents by source and epoch": "data.documents_by_source",
}

# Format 1 gained these keys over time. Most came with their feature, so a run that lacks one had that feature off.
_FORMAT_1_LATER_KEYS: dict[str, dict[str, Any]] = {
    "heads": {"objective.disentangled": False},
    "compress": {"compress.width": None, "compress.strategy": None},
    "origin": {
        "tokenizer.kind": None,
        "tokenizer.learn_words": 0,
        "model.name": UNRECORDED,
        "start.checkpoint": UNRECORDED,
    },
    "batch": {"batch.sequences": UNRECORDED},
    "stream": {"data.weights": None, "data.temperature": None},
    "data": {"data.classes": 0, "data.documents_by_source": UNRECORDED},
}


def migrate_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        progress = {"source_tokens": [], "skipped_examples": 0} | state["progress"]
        state = state | {"progress": progress, "identity": _identity_of_format_1(state["identity"])}
    if version < 3:
        facts = {"data.holdout": UNRECORDED} | state["identity"].get("data", {})
        added = {"tokenizer.replace": False, "tokenizer.straight_quotes": False, "tokenizer.character_coverage": 1.0}
        origin = added | state["identity"]["origin"]
        stream = {"objective.join_documents": False} | state["identity"]["stream"]
        identity = state["identity"] | {"data": facts, "origin": origin, "stream": stream}
        state = state | {"identity": identity, "data": None, "ranking": {}}
    return state


def _identity_of_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    identity = {section: dict(facts) for section, facts in _FORMAT_1_LATER_KEYS.items()}
    for section, facts in stored.items():
        renamed = identity.setdefault("origin" if section == "learning" else section, {})
        for phrase, value in facts.items():
            key = phrase.removeprefix("the model's ").replace("the fingerprint of its column ", "data.column.")
            renamed[_FORMAT_1_KEYS.get(key, key)] = value
    # Keys of other objectives were ignored then and are errors now, so the run must resume without them.
    unused = unused_keys(identity["optimizer"]["objective.name"])
    if "disentangled" in unused:
        identity["heads"]["objective.disentangled"] = False
    if "short_seq_prob" in unused:
        identity["stream"]["objective.short_seq_prob"] = None
    return identity
