"""A reference run, in a form that can be scaled to another length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from pretrain.config.config_file import settings_of
from pretrain.config.durations import Duration, token_count
from pretrain.config.experiment import DEFAULT_LENGTH, Experiment
from pretrain.config.parsing import experiment_from_text
from pretrain.config.phases import phases_of
from pretrain.engine.deepspeed_json import DeepSpeedJson
from pretrain.engine.json_merge import merge_json
from pretrain.models.building import ModelSource
from pretrain.models.flops import flops_per_token
from pretrain.models.presets import PRESETS
from pretrain.storage.shipped import shipped
from pretrain.storage.text import read_text

Settings = dict[str, Any]
"""By dotted key."""

DURATIONS = ("schedule.warmup", "schedule.decay", "batch.ramp")
SHAPE_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")

_TUNED = (
    *("model.name", "model.overrides", "model.deep_init", "data.max_length", "batch.tokens", "batch.ramp"),
    *("tokenizer.", "objective.", "optimizer.", "schedule."),
)
"""How the keys begin that a proposal takes from a point."""


@dataclass(frozen=True)
class Shape:
    preset: str
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, preset: str, layers: int, width: int, feed_forward: int) -> "Shape":
        sizes = zip(SHAPE_FIELDS, (layers, width, width // 64, feed_forward), strict=True)
        return cls(preset, {name: size for name, size in sizes if size != PRESETS[preset][name]})

    @property
    def size(self) -> int:
        """The weights of the layers."""
        layers, width, _, feed_forward = self._sizes
        return layers * width * (4 * width + 3 * feed_forward)

    @property
    def _sizes(self) -> list[int]:
        return [self.overrides.get(name, PRESETS[self.preset][name]) for name in SHAPE_FIELDS]

    def __str__(self) -> str:
        return "{} x {}".format(*self._sizes)


@dataclass(frozen=True)
class PhaseOfPoint:
    name: str
    share: float
    """Of the tokens."""
    changes: Settings


@dataclass(frozen=True)
class Point:
    name: str
    source: str
    is_ours: bool
    settings: Settings
    """Those of its longest masked phase. The batch is in tokens, and durations are fractions."""
    phases: Sequence[PhaseOfPoint]
    tokens: float
    flops: float

    @classmethod
    def of_recipe(cls, name: str) -> "Point":
        """A user's file of the same name must not stand in for it."""
        recipe = experiment_from_text(read_text(shipped("recipes")[name]))
        return cls.of(name, recipe, "our recipe, tuned and trained on two CPU cores", is_ours=True)

    @classmethod
    def of(cls, name: str, experiment: Experiment, source: str, is_ours: bool = False) -> "Point":
        phases = phases_of(experiment)
        parts = [_scalable(phase.experiment) for phase in phases]
        main, _ = max(parts, key=lambda part: (part[0]["objective.name"] == "mlm", part[1]))
        total = sum(tokens for _, tokens in parts)
        listed = [
            PhaseOfPoint(phase.name, tokens / total, _changes(main, settings))
            for phase, (settings, tokens) in zip(phases, parts, strict=True)
            if phase.name
        ]
        flops = sum(tokens * token_flops(settings) for settings, tokens in parts)
        return cls(name, source, is_ours, main, listed, total, flops)

    @property
    def shape(self) -> Shape:
        overrides = self.settings["model.overrides"]
        return Shape(self.settings["model.name"], {name: overrides[name] for name in SHAPE_FIELDS if name in overrides})


def token_flops(settings: Settings) -> float:
    """Of a preset, counted as `plan` counts them."""
    name, overrides = settings["model.name"], settings["model.overrides"]
    source = ModelSource(name, PRESETS[name] | {"vocab_size": settings["tokenizer.vocab_size"]})
    with torch.device("meta"):
        model = transformers.AutoModelForMaskedLM.from_config(source.config(overrides, None))
    labelled = max(settings.get("objective.mask_rate", 1.0), settings.get("objective.final_mask_rate") or 0)
    return flops_per_token(model, settings["data.max_length"], labelled)


def _scalable(experiment: Experiment) -> tuple[Settings, float]:
    """A phase's settings and its tokens."""
    complete = merge_json(experiment, DeepSpeedJson("", {}), 1)
    length = complete.data.max_length or DEFAULT_LENGTH
    batch = complete.batch.tokens or (complete.batch.sequences or 1) * length
    tokens = complete.steps * batch if complete.steps else token_count(str(complete.tokens))
    settings = {key: value for key, value in settings_of(complete).items() if key.startswith(_TUNED)}
    for key in DURATIONS:
        if settings[key] and (duration := Duration.parse(settings[key], key)).unit != "fraction":
            fraction = duration.amount * (batch if duration.unit == "steps" else 1) / tokens
            settings[key] = min(round(fraction, 4), 0.9999)  # 1 would be a step
    return settings | {"data.max_length": length, "batch.tokens": batch}, tokens


def _changes(main: Settings, own: Settings) -> Settings:
    """A phase that names another schedule inherits none of its keys, so a changed schedule is listed whole."""
    changed = {key for key, value in own.items() if value != main.get(key)}
    if "schedule.name" in changed:
        changed |= {key for key, value in own.items() if key.startswith("schedule.") and value is not None}
    return {key: value for key, value in own.items() if key in changed}
