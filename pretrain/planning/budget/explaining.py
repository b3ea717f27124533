"""What a proposal rests on, and where it has nothing to rest on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pretrain.config.phases import LENGTH
from pretrain.metrics.formatting import count
from pretrain.planning.budget import references
from pretrain.planning.budget.given import Given
from pretrain.planning.budget.point import Point
from pretrain.planning.budget.scaling import Choice, Limits
from pretrain.planning.devices import GPUS

_CLOSE = 1.5
"""Within this factor of its compute, a proposal is taken to repeat a point."""


def explain(
    given: Given, choice: Choice, limits: Limits, plan: Mapping[str, Any], flags: Sequence[str], ends_early: bool
) -> dict[str, Any]:
    """Keys of the plan's `budget`."""
    used, relation = _place(references.points(), choice.flops)
    if given.is_pretrained:
        used, relation = [], "extrapolated"
        basis = [
            "No reference run continues a trained model. The optimizer, the schedule and the masking are yours or "
            "the defaults for trained weights. The batch is extrapolated from runs that began with random weights."
        ]
    else:
        basis = [_compute(used, relation, choice.flops), _learning_rate(given, choice), *_transfers(given, choice)]
    basis += [*_corpus(choice, limits, plan, ends_early), *_speed(plan)]
    if limits.largest_size < math.inf:
        basis.append("A larger model would not fit in memory.")
    if flags:
        basis.append(f"To fit in memory, the experiment has {' '.join(flags)}.")
    if given.experiment.phases:
        basis.append("Your phases keep their shares of the tokens, and the budget replaces their lengths.")
    elif key := next((key for key in LENGTH if key in given.keys), None):
        basis.append(f"The budget replaces your {key}: {getattr(given.experiment, key)}.")
    return {
        "relation": relation,
        "references": [_described(point, point in used) for point in references.points()],
        "kept": sorted(given.kept),
        "basis": basis,
    }


def _place(points: Sequence[Point], flops: float) -> tuple[list[Point], str]:
    below, above = [one for one in points if one.flops <= flops], [one for one in points if one.flops > flops]
    around = below[-1:] + above[:1]
    nearest = min(around, key=lambda point: abs(math.log(point.flops / flops)))
    if 1 / _CLOSE < nearest.flops / flops < _CLOSE:
        return [nearest], "close"
    return around, "interpolated" if below and above else "extrapolated"


def _named(point: Point) -> str:
    return f"{point.name} ({'measured by us' if point.is_ours else 'published'}, {point.flops:.2g} FLOPs)"


def _compute(used: Sequence[Point], relation: str, flops: float) -> str:
    start = f"The run has about {flops:.2g} FLOPs"
    if relation == "close":
        return f"{start}, and follows {_named(used[0])}."
    if relation == "interpolated":
        between = " and ".join(map(_named, used))
        return f"{start}. Its sizes are interpolated between {between}. We have measured no run in between."
    if flops < used[0].flops:
        return f"{start}. It is extrapolated below {_named(used[0])}: model and batch shrink with the square root."
    return f"{start}. It is extrapolated above {_named(used[0])}, whose sizes it keeps."


def _learning_rate(given: Given, choice: Choice) -> str:
    if "optimizer.lr" not in choice.settings:
        if "optimizer.lr" in given.keys or choice.same_optimizer:
            return "The learning rate is yours."
        return f"No reference run uses {given.experiment.optimizer.name}, so its learning rate is the default. Tune it."
    used, relation = _place(choice.same_optimizer, choice.flops)
    how = {"close": "follows", "interpolated": "is interpolated between", "extrapolated": "is extrapolated from"}
    return (
        f"The learning rate {how[relation]} {' and '.join(point.name for point in used)}, since only runs with "
        f"{used[0].settings['optimizer.name']} count for it. It is lowered for a larger model or a much smaller batch."
    )


def _transfers(given: Given, choice: Choice) -> list[str]:
    nearest, notes = choice.nearest, []
    if parts := [part for part in ("optimizer", "schedule", "masking") if part not in given.kept]:
        notes.append(
            f"From the nearest run, {nearest.name}, come: {', '.join(parts + ['phases'] * bool(choice.phases))}."
        )
    if not nearest.is_ours:
        notes.append("We have not repeated any published run. Batch ramps and long-context phases are left out.")
    if "model" in given.kept:
        notes.append("The reference runs train other models than yours, so their settings are extrapolated to it.")
    return notes


def _corpus(choice: Choice, limits: Limits, plan: Mapping[str, Any], ends_early: bool) -> list[str]:
    if not limits.corpus_tokens:
        return ["The size of the corpus is unknown, so it is taken to be large enough."]
    epochs = plan["tokens"] / limits.corpus_tokens
    notes = [f"The run makes about {count(epochs)} epochs over {count(limits.corpus_tokens)} tokens."]
    if choice.shape and choice.shape.size < choice.unlimited_shape.size and limits.largest_size == math.inf:
        notes.append(
            f"With more text, the model would be {choice.unlimited_shape} instead of {choice.shape}. By a rule of "
            f"thumb, epochs beyond {references.MOST_EPOCHS_FOR_SIZE} do not earn a larger one."
        )
    if ends_early:
        notes.append("The run ends before the budget does, since more epochs are unlikely to help. More text would.")
    if epochs > references.MOST_EPOCHS_FOR_SIZE:
        notes.append("We have measured no run of so many epochs. Watch the validation loss for overfitting.")
    return notes


def _speed(plan: Mapping[str, Any]) -> list[str]:
    if plan["device"] in GPUS:
        return [
            "We have never measured a GPU, so the speed rests on --peak_share, which a small model will not reach. "
            "Plan again on that machine, where steps are timed.",
            "The budget leaves out preparing the data. Run `pretrain prepare` with the experiment beforehand.",
        ]
    return ["One process was timed. The other ranks and their communication are estimated."] * (plan["ranks"] > 1)


def _described(point: Point, is_used: bool) -> dict[str, Any]:
    return {
        "name": point.name,
        "origin": "measured" if point.is_ours else "published",
        "source": point.source,
        "is_used": is_used,
        "flops": point.flops,
        "tokens": point.tokens,
        "shape": str(point.shape),
        "batch_tokens": point.settings["batch.tokens"],
        "optimizer": point.settings["optimizer.name"],
        "lr": point.settings["optimizer.lr"],
    }
