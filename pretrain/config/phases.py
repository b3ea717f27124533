"""The phases of a run. Each is the experiment with some of its keys overridden."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pretrain.config.experiment import Experiment, ScheduleConfig, TeacherConfig
from pretrain.config.objective_settings import ObjectiveConfig, unused_keys
from pretrain.errors import UserError

LENGTH = ("steps", "epochs", "tokens")
ALTERNATIVES = (LENGTH, ("batch.sequences", "batch.tokens"), ("data.weights", "data.temperature"))
"""Of each group, an experiment sets at most one key."""

_CHANGEABLE = """
    steps epochs tokens data objective batch optimizer schedule log_every eval_every checkpoint.every
    model.overrides model.activation_checkpointing model.attention model.compile
""".split()
_FIXED = """
    data.cache data.holdout data.label_column data.class_names optimizer.name objective.generator_size
    objective.disentangled
""".split()


@dataclass(frozen=True)
class Phase:
    name: str | None
    """None for the only phase of an experiment that lists none."""
    number: int
    """From 0."""
    count: int
    """Of the run's phases."""
    experiment: Experiment
    """Complete, with the phase's own length, and without phases."""

    @property
    def is_last(self) -> bool:
        return self.number == self.count - 1

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self.name is None or error.problem.startswith("Phase "):
                raise
            raise type(error)(f"Phase {self.name}: {error.problem}", error.remedy) from error.__cause__


def phases_of(experiment: Experiment) -> list[Phase]:
    """In order. The experiment comes from `load_experiment` or `checked_copy`, and is not changed."""
    if not experiment.phases:
        return [Phase(None, 0, 1, experiment)]
    phases, overrides = [], experiment.model.overrides
    for number, entry in enumerate(experiment.phases):
        own = keys_set_by(entry)
        # It is one model that is trained on, so it keeps the positions and the RoPE base that a phase gave it.
        overrides = own["model.overrides"] = overrides | own.get("model.overrides", {})
        phases.append(Phase(entry["name"], number, len(experiment.phases), _overridden(experiment, own)))
    return phases


def keys_set_by(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an entry of `Experiment.phases`, by dotted key."""
    keys: dict[str, Any] = {}
    for section, value in entry.items():
        keys |= {f"{section}.{key}": value[key] for key in value} if isinstance(value, dict) else {section: value}
    del keys["name"]
    return keys


def may_change(key: str) -> bool:
    return key not in _FIXED and bool({key, key.partition(".")[0]} & set(_CHANGEABLE))


def refuse_fixed_key(key: str) -> None:
    if not may_change(key):
        raise UserError(f"{key} cannot change between phases.", "Set it outside `phases`, for the whole run.")


def _overridden(experiment: Experiment, own: dict[str, Any]) -> Experiment:
    """What the phase's own keys contradict is not inherited."""
    unset: dict[str, Any] = {
        key: None for group in ALTERNATIVES if any(own.get(key) is not None for key in group) for key in group
    }
    if "data.train" in own:
        unset["data.weights"] = None
    if own.get("schedule.name", experiment.schedule.name) != experiment.schedule.name:
        unset["schedule"] = ScheduleConfig()
    if "objective.name" in own:
        unset |= {f"objective.{key}": getattr(ObjectiveConfig(), key) for key in unused_keys(own["objective.name"])}
    result = copy.deepcopy(experiment)
    result.phases = []
    for key, value in [*unset.items(), *copy.deepcopy(own).items()]:
        section, _, name = key.rpartition(".")
        setattr(getattr(result, section) if section else result, name, value)
    if result.objective.name != "distill":
        result.teacher = TeacherConfig()
    return result
