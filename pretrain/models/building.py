"""From `model.name` to a stock transformers model."""

import copy
import logging
import math
import re
from collections.abc import Container, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain.config.values import like
from pretrain.errors import UserError, brief, suggest
from pretrain.models.adapting import copy_into, share_input_embeddings, untie
from pretrain.models.config_checks import is_read, refuse_ignored_fields, refuse_other_code
from pretrain.models.presets import PRESETS, TRAINED_NAMESAKES
from pretrain.models.subclasses import is_bare
from pretrain.storage.text import read_json
from pretrain.tokenization.tokenizer import Vocabulary

_WHAT_NAMES_A_MODEL = (
    "Give a preset, a config file, a folder, or a hub id with its owner (google-bert/bert-base-cased)."
)

FIX_CONFIG = "Fix the config or model.overrides."
_TIED = "tie_word_embeddings"
_POSITIONS = "max_position_embeddings"
_LEFTOVERS = r"pooler\.|\.(position_ids|token_type_ids|masked_bias|inv_freq|attn\.bias|_weight)$"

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
            advice = f"{suggest(name, PRESETS.keys() - TRAINED_NAMESAKES.keys())} " if "/" not in name else ""
            raise UserError(
                f"model.name: {name} is neither a preset nor a path that exists.", advice + _WHAT_NAMES_A_MODEL
            )
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        except Exception as error:  # the hub client has many errors of its own
            raise UserError(f"model.name: cannot fetch {name}: {brief(error)}", _WHAT_NAMES_A_MODEL) from error
        return cls(name, fields, is_trained=True)

    def check(self, overrides: Mapping[str, Any]) -> None:
        """Refuse a source of which the stock class would be another model than the one that it describes."""
        refuse_other_code(self.name, self.fields, overrides)
        if self.is_trained and Path(self.name, "adapter_config.json").is_file():
            raise UserError(
                f"{self.name} holds a PEFT adapter.", "Merge it with merge_and_unload, and name the result."
            )
        config = self.config(overrides, None)
        overrides = _with_dropout_off(overrides, config)
        refuse_ignored_fields(self.name, self.fields, overrides, config, self.is_trained or self.name in PRESETS)

    def config(self, overrides: Mapping[str, Any], vocabulary: Vocabulary | None) -> transformers.PreTrainedConfig:
        """Without a vocabulary, the config serves to check settings before a tokenizer has been trained."""
        fields = {**self.fields, "model_type": overrides.get("model_type", self.fields.get("model_type"))}
        fields |= self._sized_for(vocabulary, fields) if vocabulary and not self.is_trained else {}
        base = self._make_config(fields)
        overrides = {key: like(getattr(base, key, None), value) for key, value in overrides.items()}
        overrides = _with_dropout_off(overrides, base)
        config = self._make_config(fields | {k: v for k, v in overrides.items() if self._is_field(k, v, fields, base)})
        if not vocabulary and not self.is_trained and (getattr(config, "pad_token_id", 0) or 0) >= config.vocab_size:
            config.pad_token_id = 0  # the family's default, which the tokenizer's will replace
        if vocabulary and vocabulary.size > config.vocab_size:
            raise UserError(
                f"The tokenizer has {vocabulary.size:,} tokens, but {self.name} has embeddings for "
                f"{config.vocab_size:,}.",
                "Use the model's own tokenizer, or set tokenizer.replace to give the model this one."
                if self.is_trained and "vocab_size" not in overrides
                else "Leave vocab_size out of model.overrides.",
            )
        return config

    def _sized_for(self, vocabulary: Vocabulary, given: Mapping[str, Any]) -> dict[str, Any]:
        size = max(vocabulary.size, given.get("vocab_size") or 0)
        fields = {
            "vocab_size": size,
            "pad_token_id": vocabulary.pad_id,
            **dict.fromkeys(["bos_token_id", "cls_token_id"], vocabulary.cls_id),
            **dict.fromkeys(["eos_token_id", "sep_token_id"], vocabulary.sep_id),
        }
        base = self._make_config(given)
        if hasattr(base, "mask_token_id"):
            fields["mask_token_id"] = vocabulary.mask_id
        if base.is_encoder_decoder:
            fields["decoder_start_token_id"] = vocabulary.cls_id
            extra = {"forced_eos_token_id": vocabulary.sep_id, "decoder_vocab_size": size}
            fields |= {name: value for name, value in extra.items() if hasattr(base, name)}
        if self.name in PRESETS and "roberta" in base.model_type:  # whose positions start after the padding id
            fields["max_position_embeddings"] = 512 + max(2, vocabulary.pad_id + 1)
        return fields

    def _make_config(self, fields: Mapping[str, Any]) -> transformers.PreTrainedConfig:
        family = fields.get("model_type")
        if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
            raise UserError(f"model.name: {self.name} has the unknown model_type {family!r}.", _WHAT_NAMES_A_MODEL)
        # The checkpoint's own choices of kernel and precision are not this run's.
        kept = {key: value for key, value in fields.items() if key not in {"torch_dtype", "dtype", "auto_map"}}
        try:
            return transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(kept))
        except Exception as error:  # configs validate with errors of several libraries
            raise UserError(f"{self.name}: {brief(error)}", FIX_CONFIG) from error

    def _is_field(self, key: str, value: Any, fields: Mapping[str, Any], base: transformers.PreTrainedConfig) -> bool:
        if key in fields or key == "auto_map" or hasattr(base, key) or is_read(key, base):
            return True
        changed = self._make_config({**fields, key: value}).to_dict()
        if {name: entry for name, entry in changed.items() if name != key} != base.to_dict():
            return True  # an argument that the config turns into other fields
        raise UserError(
            f"model.overrides: {key} is not a field of {type(base).__name__}.", suggest(key, base.to_dict())
        )


def _with_dropout_off(overrides: Mapping[str, Any], base: transformers.PreTrainedConfig) -> Mapping[str, Any]:
    """BERT's names for turning dropout off work for every family, so that `model.name` is all that has to change."""
    translated, dropouts = dict(overrides), [n for n, v in base.to_dict().items() if "drop" in n and type(v) is float]
    for key in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
        if overrides.get(key) == 0 and not hasattr(base, key):
            del translated[key]
            translated = {name: 0.0 for name in dropouts if ("att" in name) == ("att" in key)} | translated
    return translated


def build_model(model_class: type, config: transformers.PreTrainedConfig, seed: int) -> transformers.PreTrainedModel:
    torch.manual_seed(seed)
    try:
        model = model_class._from_config(copy.deepcopy(config), dtype=torch.float32)  # type: ignore[attr-defined]
    except (ValueError, AssertionError, KeyError, RuntimeError, ZeroDivisionError) as error:
        raise UserError(f"Cannot build the model: {brief(error)}", FIX_CONFIG) from error
    share_input_embeddings(model)
    if is_bare(model) and (pooler := getattr(model, "pooler", None)) is not None:
        pooler.requires_grad_(False)  # no loss reads it, so it would only decay
    return model


def load_model(
    model_class: type,
    config: transformers.PreTrainedConfig,
    name: str,
    seed: int,
    stored: Mapping[str, Any],
    needs_head: bool = False,
) -> transformers.PreTrainedModel:
    """`stored` is the source's own config. The model may have more tokens and more positions than that."""
    torch.manual_seed(seed)  # for heads that the source lacks
    try:
        model, report = model_class.from_pretrained(  # type: ignore[attr-defined]
            name,
            config=_as_stored(config, stored),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # the hub client and each weight format have errors of their own
        raise UserError(
            f"model.name: cannot load the weights of {name}: {brief(error)}",
            "To start from random weights, name its config.json instead.",
        ) from error
    mismatched = sorted(report["mismatched_keys"])
    for key, found, wanted in (entry for entry in mismatched if not entry[0].startswith("classifier.")):
        raise UserError(
            f"{name} has {key} of shape {list(found)}, but the config asks for {list(wanted)}.",
            "model.overrides cannot change the shape of loaded weights.",
        )
    prefix = "" if is_bare(model) else f"{model.base_model_prefix}."
    missing = sorted([*report["missing_keys"], *(key for key, *_ in mismatched)])
    missing = [key for key in missing if not key.startswith("pooler.") or prefix]  # a bare encoder's is not used
    share_input_embeddings(model, only_if_equal=True)
    for key in [key for key in missing if key.endswith(".decoder.bias")]:  # transformers 4 stores it as the head's
        if (twin := key.removesuffix("decoder.bias") + "bias") in model.state_dict() and twin not in missing:
            model.get_parameter(key).data.copy_(model.get_parameter(twin))
            missing.remove(key)
    if lacking := [key for key in missing if key.startswith(prefix) and "pooler" not in key]:
        raise UserError(
            f"{name} lacks {len(lacking)} of the encoder's weights, such as {lacking[0]}.",
            "Check that its config and model.overrides describe its weights.",
        )
    if missing and needs_head:
        raise UserError(f"{name} has no trained head: it lacks {missing[0]}.", "Name a model that has one.")
    if missing:
        log.warning("%s lacks these weights, which start at random: %s", name, ", ".join(missing))
    _refuse_unused(model, report["unexpected_keys"], name, stored)
    if all(
        getattr(config, size, None) == getattr(model.config, size, None) for size in ("vocab_size", _POSITIONS, _TIED)
    ):
        with torch.device("meta"):  # loading makes frozen parameters trainable
            frozen = [n for n, p in build_model(model_class, config, seed).named_parameters() if not p.requires_grad]
        for key in frozen:
            model.get_parameter(key).requires_grad_(False)
        return model
    return with_weights(model_class, config, seed, model.state_dict(), dict(model.named_parameters()))


def with_weights(
    model_class: type,
    config: transformers.PreTrainedConfig,
    seed: int,
    weights: Mapping[str, torch.Tensor],
    untied: Container[str],
) -> transformers.PreTrainedModel:
    """A model that may have more tokens and positions than the weights. `untied` names the distinct parameters."""
    resized = build_model(model_class, config, seed)
    untie(resized, untied)
    for key, tensor in resized.state_dict(keep_vars=True).items():
        is_computed = not tensor.requires_grad and "positions" in key  # sinusoids
        if not is_computed and not copy_into(tensor, key, weights[key], reserved_rows(resized)):
            tensor.data[tuple(map(slice, weights[key].shape))] = weights[key]  # the old tokens' rows
    return resized


def _refuse_unused(model: transformers.PreTrainedModel, keys: Set[str], name: str, stored: Mapping[str, Any]) -> None:
    """Weights that the source's own config has a place for were left out by the overrides, and so on purpose."""
    names = (key.removeprefix(f"{model.base_model_prefix}.") for key in keys)
    if unused := {name for name in names if is_inside_encoder(model, name)}:
        with torch.device("meta"), torch.random.fork_rng([]):
            original = build_model(type(model), stored_config(model.config, stored), seed=0)
        if unused := unused - original.base_model.state_dict().keys():
            raise UserError(
                f"{name} holds {len(unused)} weights that a {type(model).__name__} of its config has no place for, "
                f"such as {min(unused)}.",
                "Check that its config describes its weights. To keep fewer layers, say so in model.overrides.",
            )


def is_inside_encoder(model: transformers.PreTrainedModel, name: str) -> bool:
    """Whether the stored model computes something else without this tensor, which is named without the prefix."""
    parts = tuple(f"{part}." for part, _ in model.base_model.named_children())
    harmless = [_LEFTOVERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    if not getattr(model.config, "position_biased_input", True):  # DeBERTa's files hold the table all the same
        harmless.append(r"position_embeddings\.")
    names = name, f"{model.base_model_prefix}.{name}"
    return name.startswith(parts) and not any(re.search(pattern, one) for pattern in harmless for one in names)


def stored_config(config: transformers.PreTrainedConfig, stored: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    return type(config).from_dict(copy.deepcopy({**stored, "model_type": config.model_type}))


def _as_stored(config: transformers.PreTrainedConfig, stored: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    fitting, original = copy.deepcopy(config), stored_config(config, stored)
    fitting.vocab_size = min(original.vocab_size, config.vocab_size)
    if getattr(original, _TIED, False):  # so that a head that is being untied starts from the embeddings
        setattr(fitting, _TIED, True)
    if getattr(original, _POSITIONS, math.inf) < getattr(config, _POSITIONS, 0):
        setattr(fitting, _POSITIONS, getattr(original, _POSITIONS))
    return fitting


def reserved_rows(model: transformers.PreTrainedModel) -> int:
    """Rows at the start of the position table that stand for no position."""
    return 2 if model.config.model_type == "bart" else first_position(model)


def first_position(model: transformers.PreTrainedModel) -> int:
    """RoBERTa and its relatives do not use the position embeddings up to the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def max_positions(model: transformers.PreTrainedModel) -> int | None:
    """The longest sequence that the model takes, if it has a limit."""
    rows = getattr(model.config, _POSITIONS, None)
    return rows - first_position(model) if rows else None


def check_length(model: transformers.PreTrainedModel, max_length: int) -> None:
    if (positions := max_positions(model)) is not None and max_length > positions:
        raise UserError(
            f"data.max_length is {max_length:,}, but the model has {positions:,} positions.",
            "Lower data.max_length, or raise max_position_embeddings in model.overrides.",
        )


def _read_config(path: Path) -> dict[str, Any]:
    fields = read_json(path, _WHAT_NAMES_A_MODEL)
    if not fields.keys() & {"model_type", "num_hidden_layers"}:
        raise UserError(f"{path} is not a transformers config: it has no model_type.", _WHAT_NAMES_A_MODEL)
    return {"model_type": "bert", **fields}  # Google's bert_config.json names no type


def enable_activation_checkpointing(model: Any) -> None:
    """Activation checkpointing, which older versions of transformers call gradient checkpointing."""
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{model.config.model_type} has no activation checkpointing.", "Turn it off.")
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
