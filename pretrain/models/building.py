"""From `model.name` to a stock transformers model."""

import copy
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.data.tokenizer import Vocabulary
from pretrain.errors import UserError, brief, suggest
from pretrain.models.presets import PRESETS
from pretrain.storage.text import read_text

_WHAT_NAMES_A_MODEL = (
    "Give a preset, a config file, a folder, or a hub id with its owner (google-bert/bert-base-cased)."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    name: str
    fields: Mapping[str, Any]
    """The transformers config, as far as the source gives it."""
    is_trained: bool = False
    """Whether `name` is a folder or a hub id with weights, which fix the vocabulary."""

    @classmethod
    def find(cls, name: str) -> "ModelSource":
        path = Path(name).expanduser()
        if name in PRESETS:
            if (path / "config.json").exists():
                raise UserError(
                    f"model.name: {name} is both a preset and a folder here.",
                    f"Write ./{name} for the folder, or run from elsewhere for the preset.",
                )
            return cls(name, PRESETS[name])
        if path.is_file():
            return cls(name, _read_config(path))
        if path.is_dir():
            return cls(str(path), _read_config(path / "config.json"), is_trained=True)
        if name.count("/") != 1 or name.startswith(("/", ".", "~")) or name.endswith(".json"):
            advice = f"{suggest(name, PRESETS)} " if "/" not in name else ""
            raise UserError(
                f"model.name: {name} is neither a preset nor a path that exists.", advice + _WHAT_NAMES_A_MODEL
            )
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        except Exception as error:  # the hub client has many errors of its own
            raise UserError(f"model.name: cannot fetch {name}: {brief(error)}", _WHAT_NAMES_A_MODEL) from error
        return cls(name, fields, is_trained=True)

    def config(self, overrides: Mapping[str, Any], vocabulary: Vocabulary | None) -> transformers.PreTrainedConfig:
        """Without a vocabulary, the config serves to check settings before a tokenizer has been learnt."""
        fields = {**self.fields, **(self._sized_for(vocabulary) if vocabulary and not self.is_trained else {})}
        plain = self._make_config(fields)
        config = self._make_config(fields | {k: v for k, v in overrides.items() if self._is_field(k, v, fields, plain)})
        if vocabulary and vocabulary.size > config.vocab_size:
            raise UserError(
                f"The tokenizer has {vocabulary.size:,} tokens, but {self.name} has embeddings for "
                f"{config.vocab_size:,}.",
                "Use the model's own tokenizer." if self.is_trained else "Leave vocab_size out of model.overrides.",
            )
        return config

    def _sized_for(self, vocabulary: Vocabulary) -> dict[str, Any]:
        return {
            "vocab_size": max(vocabulary.size, self.fields.get("vocab_size") or 0),
            "pad_token_id": vocabulary.pad_id,
            **dict.fromkeys(["bos_token_id", "cls_token_id"], vocabulary.cls_id),
            **dict.fromkeys(["eos_token_id", "sep_token_id"], vocabulary.sep_id),
        }

    def _make_config(self, fields: Mapping[str, Any]) -> transformers.PreTrainedConfig:
        family = fields.get("model_type")
        if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
            raise UserError(f"model.name: {self.name} has the unknown model_type {family!r}.", _WHAT_NAMES_A_MODEL)
        # The checkpoint's own choices of kernel and precision are not this run's.
        kept = {key: value for key, value in fields.items() if key not in {"torch_dtype", "dtype", "auto_map"}}
        try:
            return transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(kept))
        except Exception as error:  # configs validate with errors of several libraries
            raise UserError(f"{self.name}: {brief(error)}", "Mend the config or model.overrides.") from error

    def _is_field(self, key: str, value: Any, fields: Mapping[str, Any], plain: transformers.PreTrainedConfig) -> bool:
        if key in fields or hasattr(plain, key):
            return True
        changed = self._make_config({**fields, key: value}).to_dict()
        if {name: entry for name, entry in changed.items() if name != key} != plain.to_dict():
            return True  # an argument that the config turns into other fields
        if "dropout" in key and value == 0 and hasattr(transformers.BertConfig(), key):
            own = {name: entry for name, entry in plain.to_dict().items() if "dropout" in name and entry}
            if not own:
                return False  # BERT's way to turn dropout off, for a family in which it is off
        raise UserError(
            f"model.overrides: {key} is not a field of {type(plain).__name__}.", suggest(key, plain.to_dict())
        )


def build_model(model_class: type, config: transformers.PreTrainedConfig, seed: int) -> transformers.PreTrainedModel:
    torch.manual_seed(seed)
    try:
        return model_class._from_config(copy.deepcopy(config), dtype=torch.float32)  # type: ignore[attr-defined]
    except (ValueError, AssertionError, KeyError, RuntimeError, ZeroDivisionError) as error:
        raise UserError(f"Cannot build the model: {brief(error)}", "Mend the config or model.overrides.") from error


def load_model(
    model_class: type, config: transformers.PreTrainedConfig, name: str, seed: int
) -> transformers.PreTrainedModel:
    torch.manual_seed(seed)  # for heads that the source lacks
    try:
        model, report = model_class.from_pretrained(  # type: ignore[attr-defined]
            name,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # the hub client and each weight format have errors of their own
        raise UserError(
            f"model.name: cannot load the weights of {name}: {brief(error)}",
            "To start from random weights, name its config.json instead.",
        ) from error
    for key, stored, wanted in sorted(report["mismatched_keys"]):
        raise UserError(
            f"{name} has {key} of shape {list(stored)}, but the config asks for {list(wanted)}.",
            "model.overrides cannot change the shape of loaded weights.",
        )
    prefix = f"{model.base_model_prefix}."
    missing = sorted(report["missing_keys"])
    if lacking := [key for key in missing if key.startswith(prefix) and "pooler" not in key]:
        raise UserError(
            f"{name} lacks {len(lacking)} of the encoder's weights, such as {lacking[0]}.",
            "Check that its config and model.overrides describe its weights.",
        )
    if missing:
        log.warning("%s lacks these weights, which start at random: %s", name, ", ".join(missing))
    if unused := sorted(key for key in report["unexpected_keys"] if ".layer" in key):
        log.warning("%d weights of %s are left out, such as %s", len(unused), name, unused[0])
    return model


def first_position(model: transformers.PreTrainedModel) -> int:
    """RoBERTa and its kin keep the rows up to the padding id out of use."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def check_length(model: transformers.PreTrainedModel, max_length: int, is_trained: bool) -> None:
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and max_length > positions - first_position(model):
        grow = "" if is_trained else ", or raise max_position_embeddings in model.overrides"
        raise UserError(
            f"data.max_length is {max_length:,}, but the model has {positions - first_position(model):,} positions.",
            f"Lower data.max_length{grow}.",
        )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).", _WHAT_NAMES_A_MODEL) from None
    if not isinstance(fields, dict) or not fields.keys() & {"model_type", "num_hidden_layers"}:
        raise UserError(f"{path} is not a transformers config: it has no model_type.", _WHAT_NAMES_A_MODEL)
    return {"model_type": "bert", **fields}  # Google's bert_config.json names no type
