"""Setting an experiment's keys from a file or a flag, over what earlier ones have set."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import yaml

from pretrain.config import yaml_text
from pretrain.config.config_file import config_text, read_config
from pretrain.config.experiment import Experiment, as_list
from pretrain.config.phases import LENGTH, keys_set_by, refuse_fixed_key
from pretrain.config.section import keys_of, suggest_key
from pretrain.config.values import Unquoted, converted, takes
from pretrain.errors import UserError, brief, naming_errors, suggest
from pretrain.storage import shipped
from pretrain.storage.run_layout import MARKER
from pretrain.storage.text import read_text

FIELDS = keys_of(Experiment)

_MERGED = "model.overrides"


def find_key(typed: str) -> tuple[str, list[str]] | None:
    """The key that a name sets, and the path inside it if the key holds a dictionary."""
    parts = typed.removesuffix("+").split(".")
    for length in range(len(parts), 0, -1):
        if (key := ".".join(parts[:length]).replace("-", "_")) in FIELDS:
            has_paths = key == "phases" or takes(FIELDS[key].type, dict)
            return (key, parts[length:]) if length == len(parts) or has_paths else None
    return None


def set_key(experiment: Experiment, typed: str, value: Any) -> None:
    """`KEY+` appends to a list."""
    key, path = _known_key(typed)
    field, former = FIELDS[key], attrgetter(key)(experiment)
    if dataclasses.is_dataclass(field.type):
        if not isinstance(value, dict | None):
            example = dataclasses.fields(field.type)[0].name
            raise UserError(f"{key} is a section.", f"Write `{key}: {{{example}: ...}}`, or `--{key}.{example}`.")
        for name, entry in (value or {}).items():
            set_key(experiment, f"{key}.{name}", entry)
        return
    if key == "phases":
        experiment.phases = _changed_phases(former, path, value, appends=typed.endswith("+"))
        return
    if path:
        value = _with_entry(former, path, value)
    elif typed.endswith("+"):
        if not takes(field.type, list) or isinstance(former, dict):
            raise UserError(f"{key} is not a list.", "Remove the + from its name.")
        value = [*as_list(former or []), *(value if isinstance(value, list) else [value])]
    value = converted(value, field, key)
    section, _, name = key.rpartition(".")
    setattr(getattr(experiment, section) if section else experiment, name, former | value if key == _MERGED else value)


def apply_flag(experiment: Experiment, typed: str, text: str) -> None:
    """The text is YAML only where the key takes a list or a dictionary: elsewhere, `#` and `: ` mean nothing."""
    key, path = _known_key(typed)
    kind = FIELDS[key].type
    # Readers take a column's number as text too, and fine-tunings have recorded a flag's that way.
    value: Any = text if kind == str | int | None and text.isdecimal() else Unquoted(text)
    is_nested = takes(kind, list) or takes(kind, dict) or dataclasses.is_dataclass(kind)
    if (is_nested and text.lstrip().startswith(("[", "{"))) or (path and text.startswith(("'", '"', "null"))):
        with suppress(yaml.YAMLError):  # a glob may start with a bracket too
            value = yaml_text.load(text)
    set_key(experiment, typed, value)


def apply_file(experiment: Experiment, name: str) -> None:
    path = shipped.find("recipes", name, "--config")
    text = read_text(path)
    if path.name == "config.yaml" and path.with_name(MARKER).is_file():  # a run stored it, maybe in an older format
        # The folder may be a copy, or have moved. Its file stands for the run that is here.
        text = config_text(read_config(text, path) | {"output": str(path.parent.absolute())})
    apply_text(experiment, text, str(path))


def apply_text(experiment: Experiment, text: str, name: str) -> None:
    # Text that is pasted from a web page has no-break spaces, which YAML does not count as spaces.
    text = re.sub(r"(?m)^[- \xa0]*(?:[\w.+-]+:[ \xa0]*)?", lambda start: start[0].replace("\xa0", " "), text)
    try:
        entries = list(_entries(text, name))
    except yaml.YAMLError as error:
        raise yaml_error(error, name) from None
    for key, value, line in entries:
        with naming_errors(f"{name}, line {line}"):
            set_key(experiment, key, value)


def yaml_error(error: yaml.YAMLError, name: str) -> UserError:
    mark = getattr(error, "problem_mark", None)
    where = f"{name}, line {mark.line + 1}" if mark else name
    cause = getattr(error, "problem", None) or brief(error)
    return UserError(f"{where}: {cause}.", "Indent with spaces, and quote values that start with * or %.")


def _known_key(typed: str) -> tuple[str, list[str]]:
    if not (found := find_key(typed)):
        raise UserError(f"{typed} is not a setting.", suggest_key(typed, Experiment))
    return found


def _entries(text: str, name: str) -> Iterator[tuple[str, Any, int]]:
    """Each dotted key, with its value and its line. Of a repeated key, YAML would silently keep the last."""
    loader, lines = yaml_text.Loader(text), dict[str, int]()

    def walk(node: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, Any, int]]:
        own = [key_node for key_node, _ in node.value]
        loader.flatten_mapping(node)  # the entries of `<<` come first
        for key_node, value in node.value:
            key, line = f"{prefix}{key_node.value}", key_node.start_mark.line + 1
            if key in lines:
                raise UserError(f"{name}, line {line}: {key} is already set on line {lines[key]}.", "Keep one of them.")
            if key_node in own:
                lines[key] = line
            if key == "phases" and isinstance(value, yaml.SequenceNode):
                for number, phase in enumerate(value.value, 1):
                    list(walk(phase, f"{key}.{number}.") if isinstance(phase, yaml.MappingNode) else ())
            if key in FIELDS and dataclasses.is_dataclass(FIELDS[key].type) and isinstance(value, yaml.MappingNode):
                yield from walk(value, f"{key}.")
            else:
                yield key, loader.construct_object(value, deep=True), line

    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        raise UserError(f"{name} holds no settings.", "An experiment file has lines like `steps: 1000`.")
    return walk(root, "")


def _with_entry(tree: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    entries = tree if isinstance(tree, dict) else {}
    return entries | {path[0]: _with_entry(entries.get(path[0]), path[1:], value)}


def _changed_phases(former: list[dict[str, Any]], path: list[str], value: Any, appends: bool) -> list[dict[str, Any]]:
    """`phases.NAME.KEY` sets a key of one phase."""
    if path:
        name, typed, names = path[0], ".".join(path[1:]) + "+" * appends, [entry["name"] for entry in former]
        if name not in names:
            raise UserError(f"There is no phase {name}.", suggest(name, names, "`--print_config` shows the phases."))
        changes = {typed: value} if path[1:] else value
        return [_phase(changes, name, entry) if entry["name"] == name else entry for entry in former]
    if value is None or value in ("null", "None"):
        return []
    phases = list(former) if appends else []
    for entry in value if isinstance(value, list | tuple) else [value]:
        phases.append(_phase(entry, str(len(phases) + 1)))
        if (name := phases[-1]["name"]) in [other["name"] for other in phases[:-1]]:
            raise UserError(f"Two phases are named {name}.", "Rename one.")
    return phases


def _phase(changes: Any, name: str, former: dict[str, Any] | None = None) -> dict[str, Any]:
    """An entry of `Experiment.phases`: its name, and its keys by section, each in the type that it has elsewhere."""
    if not isinstance(changes, Mapping):
        raise UserError(f"Phase {name} is not a section of settings.", "Write it as `- {name: long, steps: 100}`.")
    name = name if changes.get("name") is None else str(changes["name"])
    if not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"A phase is named {name!r}.", "Use only letters, digits, hyphens and underscores.")
    own, scratch = keys_set_by(former) if former else {}, Experiment()
    for key, value in own.items():
        set_key(scratch, key, value)
    with naming_errors(f"Phase {name}"):
        typed_keys = dict(_leaves({typed: value for typed, value in changes.items() if typed != "name"}))
        if set(typed_keys) & set(LENGTH):
            own = {key: value for key, value in own.items() if key not in LENGTH}
        for typed, value in typed_keys.items():
            refuse_fixed_key(key := _known_key(typed)[0])
            if typed.endswith("+") and key not in own:
                raise UserError(f"it has no {key} of its own to append to.", "List all of its entries.")
            set_key(scratch, typed, value)
            own[key] = attrgetter(key)(scratch)
    entry = {"name": name}
    for key, value in own.items():
        if value is not None or key not in LENGTH:
            entry = _with_entry(entry, key.split("."), value)
    return entry


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if not (key in FIELDS and dataclasses.is_dataclass(FIELDS[key].type)):
            yield key, value
        elif isinstance(value, Mapping | None):
            yield from _leaves(value or {}, f"{key}.")
        else:
            raise UserError(f"{key} is a section.", f"Write `{key}: {{KEY: ...}}`, with the keys that change.")
