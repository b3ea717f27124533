"""From `--vary KEY=A,B` to an experiment for each combination. Nothing here imports torch."""

import copy
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pretrain.config.experiment import Experiment
from pretrain.config.layers import FIELDS, apply_file, apply_flag, find_key
from pretrain.config.limits import MOST_TRIALS, too_large
from pretrain.config.section import suggest_key
from pretrain.errors import UserError, naming_errors, redact
from pretrain.storage.cache import digest

_EXAMPLE = "Write `--vary optimizer.lr=1e-4,1e-3`."
_FILE = "config"
_OF_THE_SWEEP = ("output", "time_limit")
_PART = re.compile(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", re.DOTALL)
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Point:
    settings: dict[str, Any]
    """The value of each varied key."""
    experiment: Experiment

    @property
    def name(self) -> str:
        """For its folder. If that cannot spell the settings out, a digest of them keeps it apart from the others."""
        spelled = ",".join(f"{key}={shown(value)}" for key, value in sorted(self.settings.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", spelled, flags=re.ASCII)[:_LONGEST_NAME]
        return safe if safe == spelled else f"{safe.rstrip('_')}-{digest(spelled)[:8]}"


def shown(value: Any) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False))


def grid(experiment: Experiment, variations: Sequence[str]) -> list[Point]:
    """The last key changes fastest."""
    axes: dict[str, list[str]] = {}
    for variation in variations:
        key, texts = _axis(variation)
        if key in axes:
            raise UserError(f"--vary names {key} twice.", "List all of its values in one, with commas.")
        axes[key] = texts
    if not axes:
        raise UserError("Nothing is varied.", _EXAMPLE)
    if (size := math.prod(map(len, axes.values()))) > MOST_TRIALS:
        raise too_large("The number of trials", size, MOST_TRIALS)
    return [_point(experiment, dict(zip(axes, texts, strict=True))) for texts in itertools.product(*axes.values())]


def _axis(variation: str) -> tuple[str, list[str]]:
    typed, _, values = variation.partition("=")
    typed = typed.strip().removeprefix("--")
    if not (found := (_FILE, []) if typed == _FILE else find_key(typed)):
        raise UserError(f"--vary: {typed} is not a setting.", suggest_key(typed, Experiment))
    if found[0] in _OF_THE_SWEEP:
        raise UserError(f"--vary: {typed} is that of the whole sweep.", f"Set it with `--{typed}`.")
    if not all(texts := _split(values)):
        raise UserError(f"--vary {variation} lacks a value.", _EXAMPLE)
    key, path = found
    # Inside a dictionary, quotes also say that a value is no number.
    texts = [text if path else re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", text) for text in texts]
    return ".".join([key, *path]) + "+" * typed.endswith("+"), texts


def _split(values: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    texts, depth = [""], 0
    for part in _PART.findall(values):
        depth += (part in "[{(") - (part in "]})")
        if part == "," and not depth:
            texts.append("")
        else:
            texts[-1] += part
    if depth:
        raise UserError(f"--vary: the brackets of {values} do not match.", "Put the flag's value in quotes.")
    return [text.strip() for text in texts]


def _point(base: Experiment, texts: dict[str, str]) -> Point:
    experiment = copy.deepcopy(base)
    for key, text in sorted(texts.items(), key=lambda entry: entry[0] != _FILE):  # flags win over files
        with naming_errors(f"--vary {key}={text}"):
            if key == _FILE:
                apply_file(experiment, text)
            else:
                apply_flag(experiment, key, text)
    tree = dataclasses.asdict(experiment)
    return Point({key: _value(tree, key, text) for key, text in texts.items()}, experiment)


def _value(tree: Any, key: str, text: str) -> Any:
    """In the key's type, so that 1e-3 and 0.001 are one trial. What changes only a part of its key stays as typed."""
    if key in (_FILE, "model.overrides") or key.endswith("+"):
        return text
    if key in FIELDS and dataclasses.is_dataclass(FIELDS[key].type):
        return text
    for name in key.split("."):
        branches = {phase["name"]: phase for phase in tree} if isinstance(tree, list) else tree
        if name not in branches:
            return text
        tree = branches[name]
    return tree
