"""surface.txt lists what programs and scripts may rely on: the flags, keys and Python names that the manual shows."""

import re
from pathlib import Path

import pretrain
from pretrain.commands import COMMANDS, command_module
from tests.support.workspace import ROOT

LISTED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
PAGES = [page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))]


def flags_of(command):
    """Without what the parser adds by itself: help, a flag for each section, and KEY+ for each list."""
    flags = {flag for action in command_module(command).parser()._actions for flag in action.option_strings}
    sections = {flag.rpartition(".")[0] for flag in flags}
    return {flag for flag in flags - sections - {"-h", "--help"} if not flag.endswith("+")}


def command_line():
    experiment = flags_of("train")
    lines = {f"EXPERIMENT {flag}" for flag in experiment} | {f"pretrain {command}" for command in COMMANDS}
    for command in COMMANDS:
        flags = flags_of(command)
        flags = (flags - experiment) | {"EXPERIMENT"} if experiment <= flags else flags
        lines |= {f"pretrain {command} {flag}" for flag in flags}
    return lines


def python_names():
    hooks = [f"Callback.{name}" for name in dir(pretrain.Callback) if not name.startswith("_")]
    return {f"pretrain.{name}" for name in [*pretrain.__all__, *hooks]}


def is_shown(line):
    """Whether one page has every part of it."""
    match line.removesuffix(" EXPERIMENT").split():
        case ["EXPERIMENT", flag]:
            patterns = [rf"`{re.escape(flag[2:])}`|{re.escape(flag)}\b"]
        case ["pretrain", command, *flags]:
            patterns = [rf"pretrain {command}\b", *(rf"{flag}\b" for flag in flags)]
        case [name]:
            _, first, *members = name.split(".")
            # In bare backticks, a lower-case name is more likely a command.
            before = r"pretrain\.|from pretrain import .*" + "|`" * first[0].isupper()
            patterns = [rf"({before})\b{first}\b", *(rf"\b{member}\b" for member in members)]
    return any(all(re.search(pattern, page) for pattern in patterns) for page in PAGES)


def test_the_manual_shows_every_command_flag_and_key():
    assert sorted(line for line in command_line() if not is_shown(line)) == []


def test_the_list_is_exactly_what_exists_and_the_manual_shows():
    assert set(filter(is_shown, command_line() | python_names())) == LISTED
