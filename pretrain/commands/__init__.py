"""The subcommands, one short module each, with a `parser()` and a `run(arguments)`."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from pretrain.errors import UserError, suggest

COMMANDS = {
    "train": "Train a model, or resume its run. The default.",
    "prepare": "Tokenize an experiment's data ahead of its run.",
    "plan": "Estimate what a run will cost, without starting it.",
    "sweep": "Train a run for each combination of some settings, and rank the runs.",
    "report": "Compare runs, in a table and on an HTML page.",
    "tokenizer": "Train a tokenizer on an experiment's text.",
    "evaluate": "Score a run, a checkpoint or a model on validation text.",
    "finetune": "Fine-tune a model on a labelled file, over several seeds.",
    "predict": "Write a model's prediction for each record of a file.",
    "scorecard": "Score models on a suite of tasks, beside random weights.",
    "convert": "Convert a checkpoint, ours or another program's.",
    "launch": "Start a run on all local devices, or on the hosts of a hostfile.",
    "doctor": "Check that hosts are ready for a run.",
    "migrate": "Print the experiment for another program's command line.",
    "completion": "Print the completion script for bash.",
}


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: pretrain [COMMAND] [--config FILE]... [--KEY VALUE]...\n\ncommands:")
        print(*(f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items()), sep="\n", end="\n\n")
        arguments = ["--help"]
    name, *rest = ["train", *arguments] if arguments[0].startswith("-") else arguments
    if name not in COMMANDS:
        is_file = name.endswith((".yaml", ".yml"))
        raise UserError(f"{name} is not a command.", f"Write --config {name}." if is_file else suggest(name, COMMANDS))
    return command_module(name).run(rest)
