"""Refusing settings that are out of range, before any work."""

import codecs
import functools
import math
from collections.abc import Callable
from typing import Any

from pretrain.config.experiment import CompressConfig, Experiment, as_list
from pretrain.errors import UserError

_Rule = tuple[Callable[[Any], bool], str]


def _at_least(least: float) -> _Rule:
    return lambda value: least <= value < math.inf, f"at least {least}"


def _is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode(b"", name), str)
    except LookupError:
        return False


_SHARE: _Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
_BELOW_ONE: _Rule = (lambda value: 0 <= value < 1, "at least 0 and below 1")
_POSITIVE: _Rule = (lambda value: 0 < value < math.inf, "above 0")

_RULES: dict[str, _Rule] = {
    "output": (bool, "a folder"),
    "seed": (lambda value: 0 <= value < 2**63, "from 0 to 2^63"),
    "steps": _at_least(1),
    "epochs": _POSITIVE,
    "profile": _at_least(0),
    "tokenizer.vocab_size": _at_least(16),
    "data.holdout": (lambda value: 0 <= value <= 0.5, "from 0 to 0.5"),
    "data.weights": (lambda weights: all(0 < w < math.inf for w in weights), "numbers above 0"),
    "data.temperature": _POSITIVE,
    "data.encoding": (_is_text_encoding, "an encoding that Python knows, such as cp1252"),
    "objective.mask_rate": _SHARE,
    "tokenizer.learn_words": _at_least(0),
    "objective.final_mask_rate": _SHARE,
    "objective.eval_mask_rate": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "objective.max_predictions": _at_least(1),
    "objective.span_prob": _SHARE,
    "objective.longest_span": (lambda value: 1 <= value <= 10_000, "from 1 to 10,000"),
    "objective.generator_size": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "objective.rtd_weight": _at_least(0),
    "objective.mask_share": _SHARE,
    "objective.random_share": _SHARE,
    "objective.short_seq_prob": _SHARE,
    "batch.sequences": _at_least(1),
    "batch.ramp_from": _SHARE,
    "optimizer.lr": _at_least(0),
    "optimizer.betas": (lambda betas: len(betas) == 2 and all(0 <= b < 1 for b in betas), "two numbers below 1"),
    "optimizer.eps": _POSITIVE,
    "optimizer.momentum": _BELOW_ONE,
    "optimizer.weight_decay": _at_least(0),
    "schedule.cycles": _at_least(1),
    "schedule.power": _POSITIVE,
    "compress.width": _at_least(1),
    "compress.penalty": (lambda value: 1e-3 <= value < math.inf, "at least 0.001"),
    "compress.lr": _at_least(0),
    "checkpoint.keep": _at_least(1),
    "guard.max_skipped": _at_least(1),
    "guard.spike": (lambda value: value > 1, "above 1"),
    "guard.max_rollbacks": _at_least(1),
}
_EXCLUSIVE = (("steps", "epochs", "tokens"), ("batch.sequences", "batch.tokens"), ("data.weights", "data.temperature"))


def validate(experiment: Experiment) -> None:
    def value_of(key: str) -> Any:
        return functools.reduce(getattr, key.split("."), experiment)

    for key, (holds, wanted) in _RULES.items():
        if (value := value_of(key)) is not None and not holds(value):
            raise UserError(f"{key} is {value!r}.", f"It must be {wanted}.")
    for keys in _EXCLUSIVE:
        if len(given := [key for key in keys if value_of(key) is not None]) > 1:
            raise UserError(f"Both {given[0]} and {given[1]} are set.", f"Keep one: `--{given[0]} null` unsets it.")
    for key in ("batch.tokens", "batch.micro_tokens"):
        if (value := value_of(key)) is not None and value < experiment.data.max_length:
            raise UserError(f"{key} is {value}.", f"It must be at least data.max_length, {experiment.data.max_length}.")
    if (weights := experiment.data.weights) is not None and len(weights) != len(as_list(experiment.data.train)):
        entries = len(as_list(experiment.data.train))
        raise UserError(f"data.weights has {len(weights)} numbers, and data.train {entries} entries.", "Give one each.")
    if experiment.tokenizer.target and experiment.objective.name != "mt":
        raise UserError("tokenizer.target is set, but only translation has a use for it.", "Set objective.name: mt.")
    for key in ("objective.segmenter", "data.words_column"):
        if value_of(key) and experiment.objective.masking != "word":
            raise UserError(f"{key} is set, but masking is not by word.", "Set objective.masking: word.")
    if experiment.objective.mask_share + experiment.objective.random_share > 1 + 1e-9:
        raise UserError("objective.mask_share and objective.random_share add up to more than 1.", "Lower one.")
    _validate_compression(experiment)
    if experiment.checkpoint.keep_best and not experiment.eval_every:
        raise UserError("checkpoint.keep_best needs evaluations, but eval_every is 0.", "Set eval_every.")
    if experiment.data.probe and not experiment.eval_every:
        raise UserError("data.probe runs with each evaluation, but eval_every is 0.", "Set eval_every.")
    if experiment.start.restore != "weights" and not experiment.start.checkpoint:
        raise UserError(f"start.restore is {experiment.start.restore}, but from what?", "Set start.checkpoint.")


def _validate_compression(experiment: Experiment) -> None:
    compress = experiment.compress
    changed = [key for key, default in vars(CompressConfig()).items() if getattr(compress, key) != default]
    if changed and compress.width is None:
        raise UserError(f"compress.{changed[0]} is set, but compress.width is not.", "Give the width to end with.")
    if compress.lr and experiment.optimizer.lr == 0:
        raise UserError(
            "compress.lr is set, but it follows the schedule of optimizer.lr, which is 0.",
            "Leave optimizer.lr out, and set compress.compactors_only: true.",
        )
    if compress.compactors_only and compress.lr == 0:
        raise UserError("compress.compactors_only is set and compress.lr is 0, so nothing would train.", "Raise it.")
