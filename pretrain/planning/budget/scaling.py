"""The settings for an amount of compute, interpolated between the reference points on logarithmic scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.config.experiment import DEFAULT_LENGTH
from pretrain.config.phases import phases_of
from pretrain.models.learning_rate import default_learning_rate
from pretrain.models.presets import PRESETS
from pretrain.planning.budget import references
from pretrain.planning.budget.given import Given
from pretrain.planning.budget.point import SHAPE_FIELDS, PhaseOfPoint, Point, Settings, Shape, token_flops

_ENOUGH_STEPS = 1000
"""A batch is lowered to leave this many."""
_USUAL_POSITIONS = 512
_ADAPTING_BATCH = 256 * 512
"""That of task-adaptive pretraining."""
_SCALED = ("data.max_length", "batch.tokens", "optimizer.lr")
_NOTICEABLY_LARGER = 1.2


@dataclass(frozen=True)
class Limits:
    corpus_tokens: float | None = None
    least_batch: int = 512
    largest_size: float = math.inf
    """What memory allows, as `Shape.size`."""
    own_token_flops: float | None = None
    """Those of a model that the user has named."""


@dataclass(frozen=True)
class Choice:
    settings: Settings
    """Only the keys that the user left open."""
    phases: Sequence[PhaseOfPoint]
    flops: float
    """The budget's, or fewer if the corpus cannot use them."""
    nearest: Point
    shape: Shape | None
    """None for the user's model."""
    unlimited_shape: Shape
    """What the compute alone would call for."""
    same_optimizer: Sequence[Point]


def most_tokens(given: Given, corpus_tokens: float | None) -> float:
    epochs = references.MOST_EPOCHS_TO_ADAPT if given.is_pretrained else references.MOST_EPOCHS
    return epochs * (corpus_tokens or math.inf)


def choose(given: Given, flops: float, limits: Limits) -> Choice:
    points, unlimited_shape = references.points(), _shape(flops, math.inf)
    sizing = min(flops, _flops_to_read(references.MOST_EPOCHS_FOR_SIZE * (limits.corpus_tokens or math.inf)))
    shape = _shape(sizing, limits.largest_size)
    model = _model(given, shape, sizing)
    per_token = limits.own_token_flops or token_flops(_nearest(points, sizing).settings | model)
    flops = min(flops, per_token * most_tokens(given, limits.corpus_tokens))
    nearest = _nearest(points, flops)
    phases = nearest.phases if _can_take_phases(given, nearest) else ()
    settings = {key: value for key, value in nearest.settings.items() if not key.startswith("optimizer.")} | model
    if nearest.phases and not phases:
        settings = {key: value for key, value in settings.items() if not key.startswith("schedule.")}
        settings |= {f"schedule.{key}": value for key, value in references.PLAIN_SCHEDULE.items()}
    longest = max([model["data.max_length"], *(_scaled_length(phase, nearest, model) for phase in phases)])
    settings["batch.tokens"] = _batch(given, flops, flops / per_token, limits.least_batch, longest)
    if given.is_pretrained:  # the points trained from random weights, so the defaults for trained ones stay
        settings = {"batch.tokens": min(settings["batch.tokens"], max(_ADAPTING_BATCH, limits.least_batch))}
        settings["data.max_length"] = model["data.max_length"]
    settings = {key: value for key, value in settings.items() if given.leaves_open(key)}
    name = given.experiment.optimizer.name or "adamw" if "optimizer" in given.kept else _optimizer_of(nearest)
    same = [] if given.is_pretrained else [point for point in points if _optimizer_of(point) == name]
    own = given.experiment.batch
    batch = settings.get("batch.tokens") or own.tokens or (own.sequences or 1) * model["data.max_length"]
    settings |= _optimizer(given, same, flops, per_token, batch) if same else {}
    phases = [_scaled(phase, nearest.settings, settings) for phase in phases]
    return Choice(settings, phases, flops, nearest, None if "model" in given.kept else shape, unlimited_shape, same)


def _between(points: Sequence[Point], flops: float, value: Callable[[Point], float], power_below: float = 0) -> float:
    """Above the last point, its value holds. Below the first, the value falls with this power of the compute."""
    known = np.log([[point.flops, value(point)] for point in points])
    return math.exp(np.interp(math.log(flops), *known.T)) * min(1, flops / points[0].flops) ** power_below


def _setting(key: str) -> Callable[[Point], float]:
    return lambda point: point.settings[key]


def _nearest(points: Sequence[Point], flops: float) -> Point:
    return min(points, key=lambda point: abs(math.log(point.flops / flops)))


def _round(value: float, key: str) -> int:
    """To a power of two, or to a point's own value."""
    choices = [2 ** round(math.log2(value)), *(point.settings[key] for point in references.points())]
    return min(choices, key=lambda choice: abs(math.log(choice / value)))


def _flops_to_read(tokens: float) -> float:
    """The compute at which the points' runs are that long. Size and length share less compute equally."""
    points = references.points()
    if tokens >= max(point.tokens for point in points):
        return math.inf
    lengths = np.maximum.accumulate([point.tokens for point in points])
    logarithm = np.interp(math.log(tokens), np.log(lengths), np.log([point.flops for point in points]))
    return math.exp(logarithm) * min(1, tokens / points[0].tokens) ** 2


def _shape(flops: float, largest: float) -> Shape:
    size, ladder = _between(references.points(), flops, lambda point: point.shape.size, 0.5), references.ladder()
    fitting = [shape for shape in ladder if shape.size <= largest] or ladder[:1]
    return min(fitting, key=lambda shape: abs(math.log(shape.size / size)))


def _model(given: Given, shape: Shape, flops: float) -> Settings:
    """With its vocabulary and its sequence length."""
    points, batch = references.points(), given.experiment.batch
    vocabulary = _round(_between(points, flops, _setting("tokenizer.vocab_size")), "tokenizer.vocab_size")
    length = _round(_between(points, flops, _setting("data.max_length")), "data.max_length")
    if "model" in given.kept:
        length = DEFAULT_LENGTH if given.is_pretrained else min(length, _USUAL_POSITIONS)
    others = _nearest(points, flops).settings["model.overrides"]
    return {
        "model.name": shape.preset,
        "model.overrides": {name: others[name] for name in others if name not in SHAPE_FIELDS} | dict(shape.overrides),
        "tokenizer.vocab_size": vocabulary,
        "data.max_length": given.experiment.data.max_length
        or min(filter(None, (length, batch.tokens, batch.micro_tokens))),
    }


def _usual_batch(flops: float) -> float:
    return _between(references.points(), flops, _setting("batch.tokens"), 0.5)


def _batch(given: Given, flops: float, tokens: float, least: int, length: int) -> int:
    lengths = [phase.experiment.data.max_length or length for phase in phases_of(given.experiment)]
    return max(_round(min(_usual_batch(flops), max(1, tokens / _ENOUGH_STEPS)), "batch.tokens"), least, *lengths)


def _optimizer_of(point: Point) -> str:
    return point.settings["optimizer.name"]


def _optimizer(given: Given, points: Sequence[Point], flops: float, per_token: float, batch: int) -> Settings:
    """The points all have one optimizer, since a learning rate means nothing to another."""
    lr = _between(points, flops, _setting("optimizer.lr"))
    if (growth := per_token / _between(points, flops, lambda point: point.flops / point.tokens)) > _NOTICEABLY_LARGER:
        lr /= growth**0.25  # about the square root of the width
    if batch < _usual_batch(flops) / 2:
        lr *= math.sqrt(batch / _usual_batch(flops))
    nearest, name = _nearest(points, flops), given.experiment.model.name or ""
    is_other_family = "model" in given.kept and PRESETS.get(name, {}).get("model_type") != "modernbert"
    if is_other_family and _optimizer_of(nearest) != "muon":  # at Cramming's rate, a post-norm BERT fails
        lr = min(lr, default_learning_rate(given.experiment))
    settings = {key: value for key, value in nearest.settings.items() if key.startswith("optimizer.")}
    settings["optimizer.lr"] = float(f"{lr:.3g}")
    kept = {key for entry in given.experiment.phases for key in _optimizer_keys(entry)} | given.keys
    if kept & (decay := {"optimizer.weight_decay", "optimizer.independent_decay"}):
        kept |= decay
    return {key: value for key, value in settings.items() if key not in kept}


def _optimizer_keys(phase: dict) -> list[str]:
    return [f"optimizer.{name}" for name in phase.get("optimizer", {})]


def _can_take_phases(given: Given, point: Point) -> bool:
    """A point's phases must change nothing that the user has decided."""
    keys = [key for phase in point.phases for key in phase.changes]
    return not (given.experiment.phases or "model" in given.kept) and all(map(given.leaves_open, keys))


def _scaled_length(phase: PhaseOfPoint, point: Point, model: Settings) -> int:
    return round(phase.changes.get("data.max_length", 0) * model["data.max_length"] / point.settings["data.max_length"])


def _scaled(phase: PhaseOfPoint, before: Settings, now: Settings) -> PhaseOfPoint:
    """Its sizes keep their ratios to those of the main phase."""
    changes = dict(phase.changes)
    for key in changes.keys() & _SCALED:
        value = changes[key] * now[key] / before[key]
        changes[key] = float(f"{value:.3g}") if key == "optimizer.lr" else round(value)
    return PhaseOfPoint(phase.name, phase.share, changes)
