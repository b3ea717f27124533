"""Reading a suite: a YAML file of named tasks, and of settings for all of them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import chdir
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import yaml_text
from pretrain.config.experiment import AUTO, FINETUNING_HOLDOUT, Experiment, as_list
from pretrain.config.layers import FIELDS, find_key, set_key, yaml_error
from pretrain.config.parsing import checked_copy
from pretrain.config.phases import LENGTH
from pretrain.config.section import suggest_key
from pretrain.config.values import converted
from pretrain.data.file_patterns import absolute
from pretrain.errors import UserError, naming_errors, suggest
from pretrain.scorecards.glue import glue_tasks
from pretrain.scorecards.kinds import KINDS
from pretrain.scorecards.kinds.base import SuiteTask
from pretrain.storage.text import read_text

Override = Callable[[Experiment], None]
"""Sets the caller's keys, over those of the suite."""

_SHORT_NAMES = {"examples_per_class": "data.examples_per_class", "max_examples": "data.max_examples"}
_FOR_ALL_TASKS = ("seeds", "learning_rates")
_MAY_NAME_FILES = ("deepspeed", "tokenizer.name", "tokenizer.target", "tokenizer.add_words", "data.probe")
_REFUSED = {
    "model.name": "Name the models after `pretrain scorecard`.",
    "start.checkpoint": "Name the models after `pretrain scorecard`.",
    "data.train": "Give each task its `train`.",
    "data.eval": "Give each task its `validation` and its `test`.",
    "phases": "A fine-tuning has only one phase.",
}


@dataclasses.dataclass(frozen=True)
class Suite:
    experiment: Experiment
    """The settings for all tasks."""
    tasks: list[SuiteTask]


def read_suite(file: Path, override: Override, seeds: int | None = None) -> Suite:
    """It opens none of the tasks' files. `seeds` replaces the suite's."""
    entries, folder = _load(file), file.absolute().parent
    shared = Experiment()
    shared.objective.name, shared.data.holdout = AUTO, FINETUNING_HOLDOUT
    options = {key: entries.pop(key) for key in _FOR_ALL_TASKS if key in entries}
    with naming_errors(str(file)):
        named = _named_tasks(entries.pop("tasks", None) or {}, entries.pop("glue", None) or [], folder)
        _apply(shared, entries, folder, ["tasks", "glue", *_FOR_ALL_TASKS])
        if not named:
            raise UserError("there are no tasks.", "Write `tasks: {NAME: {train: FILE, test: FILE}}`.")
    tasks = []
    for name, own in named.items():
        with naming_errors(f"{file}, task {name}"):
            kind = _kind_of(own)
            fields = {field.name: field for field in dataclasses.fields(kind) if field.kw_only}
            given = options | own | ({"seeds": seeds} if seeds else {})
            with chdir(folder):
                values = {key: _value(given[key], field) for key, field in fields.items() if key in given}
            experiment = copy.deepcopy(shared)
            if own.get("learning_rates"):
                experiment.optimizer.lr = None  # else the rate for all tasks would win over the task's own
            _apply(experiment, {key: value for key, value in own.items() if key not in fields}, folder, list(fields))
            tasks.append(kind(name, _overridden(experiment, override), **values))
    return Suite(_overridden(shared, override), tasks)


def _load(file: Path) -> dict[str, Any]:
    text = read_text(file)
    try:
        _refuse_repeated_keys(yaml.compose(text, yaml_text.Loader), file)
        entries = yaml_text.load(text)
    except yaml.YAMLError as error:
        raise yaml_error(error, str(file)) from None
    if not isinstance(entries, dict):
        raise UserError(f"{file} is not a suite.", "Write `tasks: {NAME: {train: FILE, test: FILE}}`.")
    return entries


def _refuse_repeated_keys(node: yaml.Node | None, file: Path) -> None:
    """YAML would keep the last in silence."""
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise UserError(f"{file}, line {line}: {name} is already on line {lines[name]}.", "Keep one of them.")
        lines[name] = line
        _refuse_repeated_keys(value, file)


def _named_tasks(listed: Any, glue: Any, folder: Path) -> dict[str, dict[str, Any]]:
    """A listed task with the name of one of GLUE's changes that one."""
    if not isinstance(listed, dict) or not all(isinstance(task, dict) for task in listed.values()):
        raise UserError("tasks must give each task a name and its keys.", "Write `NAME: {train: FILE, test: FILE}`.")
    tasks: dict[str, dict[str, Any]] = {}
    for entry in as_list(glue):
        tasks |= glue_tasks(folder / Path(str(entry)).expanduser())
    return tasks | {str(name): tasks.get(name, {}) | own for name, own in listed.items()}


def _kind_of(entries: Mapping[str, Any]) -> type[SuiteTask]:
    if len(found := [key for key in KINDS if entries.get(key)]) == 1:
        return KINDS[found[0]]
    hints = [f"{key}: {hint}" for key in entries if not found and (hint := suggest(str(key), KINDS, " ").strip())]
    remedy = hints[0] if hints else "That key says what kind of task it is."
    raise UserError(f"it needs exactly one of the keys {', '.join(KINDS)}.", remedy)


def _value(given: Any, field: dataclasses.Field) -> Any:
    value = converted(given, field, field.name)
    return [absolute(entry) for entry in as_list(value)] if field.metadata.get("names_files") else value


def _apply(experiment: Experiment, entries: Mapping[str, Any], folder: Path, other_keys: list[str]) -> None:
    if entries.keys() & set(LENGTH):
        for key in LENGTH:
            set_key(experiment, key, None)
    for typed, value in entries.items():
        if not find_key(key := _SHORT_NAMES.get(typed, str(typed))):
            remedy = suggest(key, [*other_keys, *_SHORT_NAMES, *FIELDS], suggest_key(key, Experiment))
            raise UserError(f"{key} is not a key here.", remedy)
        set_key(experiment, key, value)
    if experiment.output:
        raise UserError("output is set.", "Name the folder in --output.")
    for key in (*_MAY_NAME_FILES, "data.cache"):
        path = folder / Path(name).expanduser() if isinstance(name := attrgetter(key)(experiment), str) else None
        if path and (path.exists() or key == "data.cache"):  # else it is a hub id or a shipped config
            set_key(experiment, key, str(path))


def _overridden(experiment: Experiment, override: Override) -> Experiment:
    override(experiment)
    for key, remedy in _REFUSED.items():
        if attrgetter(key)(experiment):
            raise UserError(f"{key} cannot be set in a scorecard.", remedy)
    return checked_copy(experiment)
