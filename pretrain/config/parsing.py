"""Experiments from YAML files and flags, and back to YAML.

jsonargparse gives the help, the completion and a command's own flags. It does not read the experiment's values, since
it takes any text for YAML.
"""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings

from pretrain.config import yaml_text
from pretrain.config.experiment import Experiment
from pretrain.config.layers import FIELDS, apply_file, apply_flag, apply_text, find_key, set_key
from pretrain.config.section import suggest_key
from pretrain.config.values import Unchosen, takes
from pretrain.errors import UserError, brief

DEEPSPEED_FLAG = "deepspeed_config"
"""Programs that use `deepspeed.add_config_arguments` start with `--deepspeed --deepspeed_config FILE`."""

_KEYS = [key for key, field in FIELDS.items() if not dataclasses.is_dataclass(field.type)]


def load_experiment(*configs: str | Path, flags: Sequence[str] = ()) -> Experiment:
    """Layer experiment files or shipped recipes, then flags such as `--optimizer.lr=3e-4`."""
    return parse(_plain_parser(), [*(f"--config={config}" for config in configs), *flags])[0]


def dump_experiment(experiment: Experiment) -> str:
    tree = dataclasses.asdict(checked_copy(experiment))
    if isinstance(experiment.objective.name, Unchosen):  # else it would be read back as a choice
        tree["objective"]["name"] = None
    return yaml_text.dump(tree)


def experiment_from_text(text: str) -> Experiment:
    """The inverse of `dump_experiment`."""
    apply_text(experiment := Experiment(), text, "The experiment")
    return experiment


def checked_copy(experiment: Experiment | Namespace) -> Experiment:
    """A copy whose values are read as a file's are, for experiments that were built in Python."""
    copy = Experiment()
    for key in _KEYS:
        set_key(copy, key, experiment[key] if isinstance(experiment, Namespace) else attrgetter(key)(experiment))
    return copy


def experiment_parser(program: str, description: str | None = None) -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(
        prog=program, description=description, exit_on_error=False, allow_abbrev=False, print_config=None
    )
    parser.usage = f"{program} [--config FILE]... [--KEY VALUE]..."
    parser.add_argument("--config", action="config", help="An experiment file or a shipped recipe. Later ones win.")
    parser.add_argument(
        "--print_config", action="store_true", default=argparse.SUPPRESS, help="Print the experiment, and exit."
    )
    parser.add_class_arguments(Experiment)
    return parser


@functools.cache
def _plain_parser() -> ArgumentParser:
    return experiment_parser("pretrain")  # slow to make: it reads the docstrings from the source


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> tuple[Experiment, Namespace]:
    """The experiment, and the command's additional flags."""
    others = _split(arguments)[1]
    try:
        parsed = parser.parse_args(others)
    except ArgumentError as error:
        raise UserError(brief(error), _remedy_for_flags(parser, others)) from None
    experiment = checked_copy(parsed)  # the command's defaults
    apply_arguments(experiment, arguments)
    if parsed.get("print_config"):
        print(dump_experiment(experiment), end="")
        raise SystemExit(0)
    return experiment, parsed


def apply_arguments(experiment: Experiment, arguments: Sequence[str]) -> None:
    """The experiment files and the keys among a command's arguments, in their order."""
    for name, text in _split(arguments)[0]:
        if name == "config":
            apply_file(experiment, text)
        else:
            apply_flag(experiment, name, text)


def without_local_rank(arguments: Sequence[str]) -> list[str]:
    """Launchers add that flag, and also give the rank in the environment."""
    flags = ("--local_rank", "--local-rank")
    pairs = zip(["", *arguments], arguments, strict=False)
    return [word for before, word in pairs if word.partition("=")[0] not in flags and before not in flags]


def _split(arguments: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """The experiment's flags with their values, and all other words."""
    layers, others, words = [], [], without_local_rank(arguments)
    while words and words[0] != "--":
        word = words.pop(0)
        name, equals, text = word.removeprefix("--").partition("=")
        is_switch = name == "deepspeed"
        name = "deepspeed" if name.replace("-", "_") == DEEPSPEED_FLAG else name
        found = find_key(name)
        if not word.startswith("--") or not (found or name == "config"):
            others.append(word)
        elif equals or (words and not words[0].startswith("--")):
            layers.append((name, text if equals else words.pop(0)))
        elif found and takes(FIELDS[found[0]].type, bool):
            layers.append((name, "true"))
        elif not is_switch:
            raise UserError(f"{word} has no value.", f"Write `{word} VALUE`.")
    return layers, others + words


def _remedy_for_flags(parser: ArgumentParser, arguments: Sequence[str]) -> str:
    known = {action.dest for action in parser._actions}
    for word in arguments:
        key = word.removeprefix("--").partition("=")[0].removesuffix("+")
        if word.startswith("--") and key not in known:
            return suggest_key(key, Experiment)
    return f"`{parser.prog} --help` lists the settings."
